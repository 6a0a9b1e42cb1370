"""TD3 on 1,024 Pendulums that are tensor operations. Nothing leaves the device but the score.

python examples/lockstep_td3.py [--seed 0] [--device cuda]
"""

import argparse
import copy
import math
import time

import torch
from torch import Tensor, nn

import relive
from relive.lockstep.torch import LockstepBuffer

ENVS, EPISODE, MAX_TORQUE = 1024, 200, 2.0
WARM_UP = 10  # steps of all envs before learning starts


class Pendulums:
    """Pendulum-v1's physics. An env is reset in the step that ends its episode."""

    def __init__(self, count: int) -> None:
        self.state = self._start(count)
        self.clock = torch.zeros(count, dtype=torch.long)

    def _start(self, count: int) -> Tensor:
        angle, speed = torch.rand(2, count) * 2 - 1
        return torch.stack([angle * math.pi, speed])

    def observe(self) -> Tensor:
        angle, speed = self.state
        return torch.stack([angle.cos(), angle.sin(), speed / 8], 1)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the observation from before any reset, the reward, and whether time is up."""
        (angle, speed), torque = self.state, MAX_TORQUE * action[:, 0]
        from_upright = (angle + math.pi) % math.tau - math.pi
        cost = from_upright**2 + 0.1 * speed**2 + 0.001 * torque**2
        speed = (speed + 0.05 * (15 * angle.sin() + 3 * torque)).clamp(-8, 8)
        self.state = torch.stack([angle + 0.05 * speed, speed])
        final_obs, self.clock = self.observe(), (self.clock + 1) % EPISODE
        truncated = self.clock == 0
        self.state = torch.where(truncated, self._start(len(action)), self.state)
        return final_obs, -cost, truncated


def network(inputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )


class Agent:
    def __init__(self) -> None:
        self.actor = network(3).append(nn.Tanh())
        self.critics = nn.ModuleList([network(4), network(4)])
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.optimizers = [
            torch.optim.Adam(part.parameters(), 3e-3, fused=True)
            for part in (self.actor, self.critics)
        ]

    @torch.no_grad()
    def act(self, obs: Tensor, noise: float) -> Tensor:
        action = self.actor(obs)
        return (action + noise * torch.randn_like(action)).clamp(-1, 1)

    def learn(self, batch: relive.Batch, with_actor: bool) -> None:
        later = torch.cat([batch.next_obs, self.act(batch.next_obs, 0.1)], 1)
        next_value = torch.minimum(*(critic(later)[:, 0] for critic in self.targets))
        target = relive.td_target(batch | {"reward": batch.reward / 10}, next_value)
        taken = torch.cat([batch.obs, batch.action], 1)
        losses = [(critic(taken)[:, 0] - target).square().mean() for critic in self.critics]
        descend(self.optimizers[1], losses[0] + losses[1])
        if with_actor:
            chosen = torch.cat([batch.obs, self.actor(batch.obs)], 1)
            descend(self.optimizers[0], -self.critics[0](chosen).mean())
            for slow, fast in zip(
                self.targets.parameters(), self.critics.parameters(), strict=True
            ):
                slow.lerp_(fast.detach(), 0.05)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(seed: int, steps: int) -> Agent:
    schema = relive.Schema.from_example(obs=torch.zeros(3), action=torch.zeros(1))
    # Each observation is stored once. A million steps hold 5,000 ends, and each env has one open.
    buffer = LockstepBuffer(1_000_000, ENVS, schema, max_episodes=5000 + ENVS, seed=seed)
    envs, agent = Pendulums(ENVS), Agent()
    envs.clock = torch.randint(EPISODE, (ENVS,))  # so that they don't all swing up together
    for step in range(steps):
        obs = envs.observe()
        action = agent.act(obs, noise=0.3)
        final_obs, reward, truncated = envs.step(action)
        buffer.add_batch(obs, action, reward, final_obs, torch.zeros_like(truncated), truncated)
        if step >= WARM_UP:
            agent.learn(buffer.sample(256, n_step=3, gamma=0.98), with_actor=step % 2 == 0)
    buffer.check()
    return agent


def evaluate(agent: Agent) -> float:
    envs = Pendulums(ENVS)
    rewards = [envs.step(agent.act(envs.observe(), noise=0))[1] for _ in range(EPISODE)]
    return torch.stack(rewards).sum(0).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train TD3 on Pendulums, on one device.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=3000, help="of all envs")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    torch.set_num_threads(1)
    torch.set_default_device(options.device)

    start = time.perf_counter()
    score = evaluate(train(options.seed, options.steps))
    print(
        f"Mean return {score:.1f} over {ENVS:,} fresh episodes, after "
        f"{options.steps * ENVS:,} steps and {time.perf_counter() - start:.0f} s."
    )


if __name__ == "__main__":
    main()
