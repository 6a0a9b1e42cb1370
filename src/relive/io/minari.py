"""Minari datasets, through Minari's own API."""

import os
import shutil
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from relive._util.casting import Array, to_array
from relive._util.nests import Nest, leaves, map_leaves
from relive._util.progress import progress
from relive.batch import Batch
from relive.buffer import Buffer
from relive.errors import NotEnoughData, SchemaError, needs
from relive.io.report import Report, overflow, report
from relive.schema import Field, Schema


def from_minari(
    dataset: Any, *, extras: Iterable[str] = (), **buffer_options: Any
) -> tuple[Buffer, Report]:
    """Reads a Minari dataset into a new buffer, and reports what was left out.

    Args:
        dataset: A `MinariDataset`, the id of a local one, or its folder as a `Path`. Nothing is
            downloaded.
        extras: Keys of the episodes' `infos` to keep, each as the step itself gave it.
        **buffer_options: For the `Buffer`. The capacity defaults to the number of steps.
    """
    with needs("minari", "minari"):
        import minari
    if isinstance(dataset, os.PathLike):
        folder = Path(dataset)
        dataset = minari.MinariDataset(folder / "data" if (folder / "data").is_dir() else folder)
    elif isinstance(dataset, str):
        try:
            dataset = minari.load_dataset(dataset)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"the Minari dataset {dataset!r} was not found. `minari list local` shows those on "
                "this machine, and `minari download` fetches one"
            ) from None
    Schema.from_spaces(dataset.observation_space, dataset.action_space)  # refuses a space by name
    extras = (extras,) if isinstance(extras, str) else tuple(extras)
    total = int(dataset.total_steps)
    ignored: set[str] = set()

    buffer = Buffer(**{"capacity": max(total, 1), **buffer_options})
    with progress("importing", total) as advance:
        for episode in dataset.iterate_episodes():
            steps, infos = len(episode.rewards), episode.infos or {}
            for name in set(extras) - infos.keys():
                raise SchemaError(f"{name}: missing from the infos of episode {episode.id}")
            ignored |= infos.keys() - set(extras)
            buffer.extend(
                map_leaves(lambda rows: rows[:-1], episode.observations),
                episode.actions,
                episode.rewards,
                map_leaves(lambda rows: rows[1:], episode.observations),
                episode.terminations,
                episode.truncations,
                **{name: _step_infos(infos[name], steps) for name in extras},
            )
            buffer.end_episode()
            advance(steps)

    fields = leaves(buffer.schema.fields["obs"] if buffer.schema else ())
    lossy = dataset.storage.metadata.get("jpeg_encoding") and any(map(_is_picture, fields))
    notes = {
        f"infos not imported: {', '.join(map(repr, sorted(ignored)))}": ignored,
        "the dataset keeps its images as JPEG, so they differ a little from the env's": lossy,
    }
    dropped = overflow(total, buffer.capacity)
    return buffer, report(len(buffer), buffer.stats().episodes, dropped, notes)


def _step_infos(nest: Nest, steps: int) -> Nest:
    """Minari's collector puts the reset's info first."""
    return map_leaves(lambda rows: rows[1:] if len(rows) == steps + 1 else rows, nest)


def _is_picture(field: Field) -> bool:
    return field.dtype == np.uint8 and len(field.shape) in (2, 3) and min(field.shape[:2]) >= 32


def to_minari(buffer: Buffer, dataset_id: str, **dataset_options: Any) -> Report:
    """Writes every stored step to a new local Minari dataset. Images stay lossless.

    Extras become `infos`, with a row for each step. An episode with no flag at its end is marked
    as truncated, as Minari's collector does. Nothing may be evicted meanwhile.

    Args:
        buffer: What to write.
        dataset_id: Such as `"robot/pick-v0"`.
        **dataset_options: For `minari.create_dataset_from_buffers`, such as `env` or `author`.
            Without `env` or the spaces, each array gets a Box as wide as its dtype.
    """
    with needs("minari", "minari"):
        import minari
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_dataset import parse_dataset_id
    schema = buffer.schema
    if schema is None or not len(buffer):
        raise NotEnoughData("the buffer is empty")
    parse_dataset_id(dataset_id)  # Minari would make the folder first
    _check_keys(schema.fields)
    if dataset_options.get("env") is None:
        spaces = {"observation_space": "obs", "action_space": "action"}
        dataset_options = {k: _space(schema.fields[v]) for k, v in spaces.items()} | dataset_options
    unflagged = 0

    def episodes() -> Iterator[Any]:
        nonlocal unflagged
        for steps in _unbroken_runs(buffer):
            if not (steps.terminated[-1] or steps.truncated[-1]):
                steps.truncated[-1], unflagged = True, unflagged + 1
            yield EpisodeBuffer(
                observations=map_leaves(
                    lambda a, b: np.concatenate([a, b[-1:]]), steps.obs, steps.next_obs
                ),
                actions=steps.action,
                rewards=steps.reward.astype(np.float64),
                terminations=steps.terminated,
                truncations=steps.truncated,
                infos={name: steps[name] for name in schema.extras},
            )

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is (set to )?None", UserWarning)  # optional metadata
        dataset = minari.create_dataset_from_buffers(
            dataset_id, [], jpeg_encoding=False, **dataset_options
        )
    try:
        dataset.storage.update_episodes(episodes())
    except BaseException:
        shutil.rmtree(Path(dataset.storage.data_path).parent)  # half a dataset would look whole
        raise
    notes = {
        f"{unflagged:,} episodes had no flag at their end, and are marked truncated": unflagged
    }
    return report(int(dataset.storage.total_steps), int(dataset.storage.total_episodes), {}, notes)


def _unbroken_runs(buffer: Buffer) -> Iterator[Batch]:
    """What is stored of each episode, split wherever `obs` isn't the last `next_obs`.

    Minari keeps T + 1 observations, so it can't hold such a jump within an episode.
    """
    ids = buffer.ids()
    written = np.zeros(len(ids), bool)
    with progress("exporting", len(ids)) as advance:
        for index, id in enumerate(ids):
            if written[index]:
                continue
            steps = Batch(map_leaves(partial(to_array, "episode"), dict(buffer.get_episode(id))))
            written[steps.id[steps.id <= ids[-1]] - ids[0]] = True
            jumps = np.zeros(steps.size - 1, bool)
            for differ in leaves(map_leaves(_jumps, steps.obs, steps.next_obs)):
                jumps |= differ
            for start, end in pairwise([0, *np.flatnonzero(jumps) + 1, steps.size]):
                yield steps[start:end]
            advance(steps.size)


def _jumps(obs: Array, next_obs: Array) -> Any:
    before, after = (rows.reshape(len(rows), -1).view(np.uint8) for rows in (obs, next_obs))
    return (before[1:] != after[:-1]).any(axis=1)


def _check_keys(nest: Nest) -> None:
    for key in nest if isinstance(nest, dict) else ():
        if not isinstance(key, str) or "/" in key:
            raise SchemaError(
                f"Minari can't store the key {key!r}: it needs a string with no slash"
            )
    for child in nest.values() if isinstance(nest, dict) else nest if type(nest) is tuple else ():
        _check_keys(child)


def _space(nest: Nest) -> Any:
    from gymnasium import spaces

    if isinstance(nest, dict):
        return spaces.Dict({key: _space(child) for key, child in nest.items()})
    if isinstance(nest, tuple):
        return spaces.Tuple(map(_space, nest))
    if nest.dtype.kind in "iu":
        limits = np.iinfo(nest.dtype)
        return spaces.Box(limits.min, limits.max, nest.shape, nest.dtype)
    low, high = (0, 1) if nest.dtype == bool else (-np.inf, np.inf)
    return spaces.Box(low, high, nest.shape, nest.dtype)
