"""GRPO teaches a tiny transformer to write numbers backwards, with and without reuse.

python examples/grpo.py [--uses 1 4] [--seeds 3]

A group of completions of one prompt is an episode. `max_uses` bounds how often a group is trained
on, and `retire` drops the groups of old policies. The model starts from random weights.
"""

import argparse
import itertools

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import relive

DIGITS, END, TOKENS = 4, 10, 11  # the tokens are the ten digits, and END
GROUP, PROMPTS = 8, 16  # completions in a group, and groups in a round
MAX_AGE, CLIP, WIDTH, GOAL = 8, 0.2, 32, 0.95


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(TOKENS, WIDTH)
        self.positions = nn.Parameter(torch.randn(2 * DIGITS + 1, WIDTH))
        self.layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True, norm_first=True
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, TOKENS))

    def forward(self, prompts: torch.Tensor, written: torch.Tensor) -> torch.Tensor:
        """The log-probabilities of the next token, after the prompt and after each written one."""
        text = torch.cat([prompts, written], 1)
        length = text.shape[1]
        causal = nn.Transformer.generate_square_subsequent_mask(length)
        hidden = self.layer(self.tokens(text) + self.positions[:length], causal, is_causal=True)
        return self.head(hidden[:, DIGITS:]).log_softmax(-1)


def new_prompts(count: int, rng: np.random.Generator) -> torch.Tensor:
    """Numbers of 1 to `DIGITS` digits. END pads each on the left, and follows it."""
    columns = np.arange(DIGITS + 1)
    is_digit = (columns >= rng.integers(DIGITS, size=(count, 1))) & (columns < DIGITS)
    return torch.as_tensor(np.where(is_digit, rng.integers(10, size=is_digit.shape), END))


def up_to_end(tokens: torch.Tensor) -> torch.Tensor:
    """The mask of each row's tokens up to its first END, which is included."""
    is_end = (tokens == END).long()
    return is_end.cumsum(1) == is_end


def check(prompts: torch.Tensor, completions: torch.Tensor) -> torch.Tensor:
    """The share of each answer's tokens that the completion has in their places."""
    answers = prompts.flip(1).roll(-1, 1)
    is_right = (completions == answers) & up_to_end(answers) & up_to_end(completions)
    return is_right.sum(1) / up_to_end(answers).sum(1)


@torch.no_grad()
def generate(model: Transformer, prompts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens of a completion of each prompt, and their log-probabilities."""
    tokens, log_probs = prompts[:, :0], []
    for _ in range(DIGITS + 1):
        choices = model(prompts, tokens)[:, -1]
        chosen = torch.multinomial(choices.exp(), 1)
        tokens = torch.cat([tokens, chosen], 1)
        log_probs.append(choices.gather(1, chosen))
    return tokens, torch.cat(log_probs, 1)


def collect(
    model: Transformer, version: int, buffer: relive.Buffer, rng: np.random.Generator
) -> float:
    """Adds the groups that aren't tied. Returns the share of all completions that are exact."""
    prompts = new_prompts(PROMPTS, rng).repeat_interleave(GROUP, 0)
    tokens, log_probs = generate(model, prompts)
    rewards, lengths = check(prompts, tokens), up_to_end(tokens).sum(1).tolist()
    is_last = np.arange(GROUP) == GROUP - 1
    for rows in np.arange(len(prompts)).reshape(PROMPTS, GROUP):
        if rewards[rows].std() > 1e-6:
            buffer.extend(
                obs=prompts[rows],
                action=[tokens[row, : lengths[row]] for row in rows],
                reward=rewards[rows],
                next_obs=None,
                terminated=is_last,
                truncated=np.zeros_like(is_last),
                log_probs=[log_probs[row, : lengths[row]] for row in rows],
                version=version,
            )
    return (rewards == 1).float().mean().item()


def grpo_loss(model: Transformer, batch: relive.Batch) -> torch.Tensor:
    """The clipped objective, averaged over tokens. The batch's axes are groups and completions."""
    rewards = batch.reward
    advantages = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
    tokens, is_token = batch.action.reshape([-1]).padded()
    choices = model(batch.obs.flatten(0, 1), tokens[:, :-1])
    log_probs = choices.gather(2, tokens[..., None])[is_token, 0]
    ratios = (log_probs - batch.log_probs.values).exp()
    advantages = advantages.flatten()[batch.action.row_index]
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()


def train(uses: int, seed: int, options: argparse.Namespace) -> tuple[int, int] | None:
    """The completions and updates until `GOAL` of five rounds' completions are exact."""
    torch.manual_seed(seed)
    rng, model = np.random.default_rng(seed), Transformer()
    optimizer = torch.optim.Adam(model.parameters(), options.learning_rate, fused=True)
    buffer = relive.Buffer(4096, ragged=["action", "log_probs"], max_uses=uses, seed=seed)
    version, exact = 0, []
    for _ in range(options.rounds):
        exact.append(collect(model, version, buffer, rng))
        if sum(exact[-5:]) / 5 >= GOAL:
            return len(exact) * PROMPTS * GROUP, version
        while buffer.stats().drawable >= options.groups * GROUP:
            batch = buffer.sample_padded_episodes(options.groups).to_torch()
            optimizer.zero_grad()
            grpo_loss(model, batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            version += 1
            buffer.retire(buffer.ids()[buffer.column("version") < version - MAX_AGE])
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare GRPO with and without reuse.")
    parser.add_argument("--uses", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--groups", type=int, default=8, help="in each update")
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--rounds", type=int, default=300, help="the most, for each run")
    options = parser.parse_args()
    torch.set_num_threads(1)

    for uses, seed in tqdm([*itertools.product(options.uses, range(options.seeds))], disable=None):
        needed = train(uses, seed, options)
        result = "{:,} completions, {:,} updates".format(*needed) if needed else "not reached"
        tqdm.write(f"max_uses={uses}, seed {seed}: {result}")
    most = options.rounds * PROMPTS * GROUP
    print(f"Until {GOAL:.0%} of completions are exact. A run gives up after {most:,}.")


if __name__ == "__main__":
    main()
