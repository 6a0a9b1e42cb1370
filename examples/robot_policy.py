"""The whole job of robot learning, from a LeRobot folder to practice online. See docs/robots.md.

A hand must reach a cup that only the camera shows. A policy learns chunks of actions from
demonstrations, in a job that is stopped in mid-epoch and resumed. It then practises, and takes half
of each batch from its own successes. This needs the `video`, `tables` and `gymnasium` extras.

python examples/robot_policy.py [--seeds 3] [--demonstrations 200] [--epochs 20] [--rounds 5]
python examples/robot_policy.py --only-write FOLDER
"""

import argparse
import json
import tempfile
from pathlib import Path

import av
import gymnasium as gym
import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet
from torch import nn

import relive
from relive.integrations.gymnasium import record
from relive.io import read

SPEED, REACH, TIME_LIMIT = 20, 15, 30  # in millimetres, on a table of 300 x 300, and in steps
CAMERA, FILMED, SEEN, FPS = "observation.images.top", 16, 8, 10
CHUNK, BATCH = 4, 64
OFFSETS = {"action": range(CHUNK)}


class Table(gym.Env):
    """Its observations have the names that `read` gives to the dataset's columns."""

    def __init__(self) -> None:
        self.action_space = gym.spaces.Box(-SPEED, SPEED, (2,))
        picture = gym.spaces.Box(0, 255, (SEEN, SEEN, 3), np.uint8)
        state = gym.spaces.Box(0, 300, (2,))
        self.observation_space = gym.spaces.Dict({"images.top": picture, "state": state})

    def film(self, side: int) -> np.ndarray:
        pixels = (np.arange(side) + 0.5) * 300 / side
        rows, columns = np.exp(-(((pixels - self.cup[:, None]) / 50) ** 2))
        return (np.outer(rows, columns)[..., None] * [255, 160, 60]).astype(np.uint8)

    def observe(self) -> dict[str, np.ndarray]:
        return {"images.top": self.film(SEEN), "state": self.hand.astype(np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hand, self.cup = self.np_random.uniform(30, 270, (2, 2))
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.hand = (self.hand + action.clip(-SPEED, SPEED)).clip(0, 300)
        self.steps += 1
        success = bool(np.linalg.norm(self.cup - self.hand) < REACH)
        return self.observe(), float(success), success, self.steps == TIME_LIMIT, {}


def write_demonstrations(folder: Path, count: int, seed: int) -> None:
    """Writes the parts of LeRobot's version 3 that `read` needs, with all episodes in one video."""
    env, rng = Table(), np.random.default_rng(seed)
    rows, frames, episodes = [], [], []
    for episode in range(count):
        place = {"chunk_index": 0, "file_index": 0, "from_timestamp": len(rows) / FPS}
        place = {f"videos/{CAMERA}/{name}": value for name, value in place.items()}
        episodes.append(place | {"episode_index": episode})
        obs, _ = env.reset(seed=int(rng.integers(2**31)))
        for step in range(TIME_LIMIT):
            way = env.cup - env.hand
            action = np.float32(SPEED * way / max(np.linalg.norm(way), SPEED) + rng.normal(0, 3, 2))
            frames.append(env.film(FILMED))
            row = {"episode_index": episode, "frame_index": step, "timestamp": step / FPS}
            row |= {"observation.state": obs["state"], "action": action}
            obs, reward, success, _, _ = env.step(action)
            rows.append(row | {"next.reward": reward, "next.success": success})
            if success:
                break

    for name, table in {"data": rows, "meta/episodes": episodes}.items():
        (folder / name / "chunk-000").mkdir(parents=True)
        parquet.write_table(
            pa.Table.from_pylist(table), folder / name / "chunk-000/file-000.parquet"
        )
    pattern = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    info = {"codebase_version": "v3.0", "fps": FPS, "video_path": pattern}
    info["features"] = {CAMERA: {"dtype": "video"}}
    (folder / "meta/info.json").write_text(json.dumps(info))
    video = folder / pattern.format(video_key=CAMERA, chunk_index=0, file_index=0)
    video.parent.mkdir(parents=True)
    with av.open(str(video), "w") as file:
        stream = file.add_stream("libx264", FPS, {"g": "2", "crf": "18", "threads": "1"})
        stream.height = stream.width = FILMED
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        file.mux(stream.encode())


class Scale(nn.Module):
    """Maps the 1% and 99% quantiles to -1 and 1. They are saved with the weights."""

    def __init__(self, values: np.ndarray) -> None:
        super().__init__()
        low, high = torch.tensor(np.quantile(values, [0.01, 0.99], axis=0), dtype=torch.float32)
        self.register_buffer("middle", (low + high) / 2)
        self.register_buffer("radius", (high - low) / 2 + 1e-6)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return (values - self.middle) / self.radius

    def undo(self, values: torch.Tensor) -> torch.Tensor:
        return values * self.radius + self.middle


class Policy(nn.Module):
    def __init__(self, training: relive.Selection) -> None:
        super().__init__()
        self.state_scale = Scale(training.column("obs/state"))
        self.action_scale = Scale(training.column("action"))
        self.eye = nn.Sequential(nn.Flatten(), nn.Linear(3 * SEEN**2, 8))
        self.head = nn.Sequential(
            nn.Linear(8 + 2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2 * CHUNK)
        )

    def forward(self, obs: dict[str, torch.Tensor]) -> torch.Tensor:
        seen = self.eye(obs["images.top"] / 255), self.state_scale(obs["state"])
        return self.head(torch.cat(seen, 1)).unflatten(1, (CHUNK, 2))

    def errors(self, batch: relive.Batch) -> torch.Tensor:
        """Returns the absolute errors of the actions that lie within their episodes."""
        batch = batch.to_torch()
        return (self(batch.obs) - self.action_scale(batch.action)).abs()[~batch.is_pad["action"]]

    @torch.no_grad()
    def plan(self, obs: dict[str, np.ndarray]) -> list[np.ndarray]:
        chunk = self({name: torch.from_numpy(value)[None] for name, value in obs.items()})[0]
        return list(self.action_scale.undo(chunk).numpy())


def split(demos: relive.Buffer, seed: int) -> tuple[relive.Selection, relive.Selection]:
    """Holds out a tenth of the episodes. Steps wouldn't do, since neighbours are nearly alike."""
    episodes = np.random.default_rng(seed).permutation(demos.episodes().first_id)
    held_out = len(episodes) // 10
    training = demos.select(episodes=episodes[held_out:], seed=seed)
    return training, demos.select(episodes=episodes[:held_out])


def learn(policy: Policy, optimizer: torch.optim.Optimizer, batch: relive.Batch) -> None:
    optimizer.zero_grad()
    policy.errors(batch).mean().backward()
    optimizer.step()


@torch.no_grad()
def validation_loss(policy: Policy, validation: relive.Selection) -> float:
    batches = validation.epoch(256, seed=0, offsets=OFFSETS)
    return float(torch.cat([policy.errors(batch) for batch in batches]).mean())


def imitate(folder: Path, seed: int, epochs: int, stop_at: tuple[int, int] | None = None):
    """One run of the job, which takes all that it knows from the folder.

    At the epoch and batch `stop_at`, it saves and returns None. The next run goes on from there.
    """
    demos = relive.Buffer.load(folder / "demos.relive", in_place=True)
    training, validation = split(demos, seed)
    torch.manual_seed(seed)
    policy = Policy(training)
    optimizer = torch.optim.Adam(policy.parameters(), fused=True)
    first_epoch, start = 0, 0
    if (path := folder / "policy.pt").exists():
        weights, moments, (first_epoch, start) = torch.load(path)
        policy.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        print(f"  resumes at batch {start} of epoch {first_epoch}")

    for epoch in range(first_epoch, epochs):
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - epoch / epochs)
        batches = training.epoch(BATCH, seed=epoch, start=start, offsets=OFFSETS)
        for number, batch in enumerate(batches, start):
            if (epoch, number) == stop_at:
                torch.save((policy.state_dict(), optimizer.state_dict(), stop_at), path)
                return None
            learn(policy, optimizer, batch)
        start = 0
        if epoch % 5 == 0 or epoch == epochs - 1:
            print(f"  epoch {epoch}: validation loss {validation_loss(policy, validation):.3f}")
    return policy, training


def play(policy: Policy, env: gym.Env, episodes: int, seed: int) -> float:
    """Plays each chunk to its end before it asks for another, and returns the success rate."""
    successes = 0
    for episode in range(episodes):
        obs, _ = env.reset(seed=None if episode else seed)
        plan, success, timeout = [], False, False
        while not (success or timeout):
            plan = plan or policy.plan(obs)
            obs, _, success, timeout, _ = env.step(plan.pop(0))
        successes += success
    return successes / episodes


def practise(policy: Policy, training: relive.Selection, schema: relive.Schema, rounds: int) -> int:
    """Plays 20 episodes and makes 40 updates in each round. Returns the number of steps played."""
    online = relive.Buffer(10_000, schema=schema)
    env = record(Table(), online)
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-4, fused=True)
    for number in range(rounds):
        play(policy, env, 20, seed=number)
        episodes = online.episodes()
        successes = online.select(
            episodes=episodes.first_id[episodes.total_reward > 0], seed=number
        )
        sources = {"demos": (training, 0.5), "online": (successes, 0.5)}
        mixture = relive.Mixture(sources, skip_empty=True, seed=number)
        for _ in range(40):
            learn(policy, optimizer, mixture.sample(BATCH, offsets=OFFSETS))
    return len(online)


def run(folder: Path, seed: int, options: argparse.Namespace) -> None:
    write_demonstrations(folder / "lerobot", options.demonstrations, seed)
    keys = {"terminated": "next.success"}
    demos, report = read(folder / "lerobot", keys=keys, image_size=(SEEN, SEEN))
    demos.save(folder / "demos.relive")  # so that no later run decodes the video
    print(f"Seed {seed}: {report.steps:,} steps in {report.episodes} demonstrations")

    imitate(folder, seed, options.epochs, stop_at=(options.epochs // 2, 1))
    policy, training = imitate(folder, seed, options.epochs)
    print(f"  succeeds in {play(policy, Table(), options.tests, seed=1000):.0%} after imitation")
    steps = practise(policy, training, demos.schema, options.rounds)
    rate = play(policy, Table(), options.tests, seed=1000)
    print(f"  succeeds in {rate:.0%} after {steps:,} steps online")
    nn.init.zeros_(policy.eye[1].weight)
    print(f"  and in {play(policy, Table(), options.tests, seed=1000):.0%} without its camera")


def main() -> None:
    parser = argparse.ArgumentParser(description="From a LeRobot folder to practice online.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--demonstrations", type=int, default=200)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tests", type=int, default=200)
    parser.add_argument("--only-write", type=Path, help="makes the dataset there, and stops")
    options = parser.parse_args()
    if options.only_write:
        write_demonstrations(options.only_write, options.demonstrations, seed=0)
        return
    torch.set_num_threads(1)
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            run(Path(folder), seed, options)


if __name__ == "__main__":
    main()
