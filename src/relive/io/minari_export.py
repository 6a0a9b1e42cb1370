"""Writes a buffer as a Minari dataset, through Minari's own API."""

from __future__ import annotations

import os
import shutil
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import reduce
from itertools import pairwise
from operator import getitem
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import numpy as np

from relive._schema.items import TEXT
from relive._util.casting import Array, is_tensor
from relive._util.nests import Nest, leaves, map_leaves
from relive._util.progress import progress
from relive.batch import Batch
from relive.buffer import Buffer
from relive.errors import NotEnoughData, SchemaError, needs
from relive.io.layouts.minari import PAIRS_KEY, jpeg_notes
from relive.io.report import Report
from relive.io.steps import equal_rows
from relive.ragged import spread
from relive.schema import Schema

if TYPE_CHECKING:
    from typing_extensions import Unpack


class MinariOptions(TypedDict, total=False):
    """The keywords that `to_minari` passes to `minari.create_dataset_from_buffers`."""

    env: Any
    eval_env: Any
    observation_space: Any
    action_space: Any
    algorithm_name: str | None
    author: str | set[str] | None
    author_email: str | set[str] | None
    code_permalink: str | None
    description: str | None
    requirements: list[str] | None
    ref_min_score: float | None
    ref_max_score: float | None
    expert_policy: Callable[[Any], Any] | None
    num_episodes_average_score: int
    data_format: Literal["hdf5", "arrow", "parquet"] | None
    jpeg_encoding: bool


def to_minari(buffer: Buffer, dataset_id: str, **dataset_options: Unpack[MinariOptions]) -> Report:
    """Writes every stored step to a new local Minari dataset. A failure leaves none of it behind.

    Extras become `infos`, with a row for each observation. A pair such as `mask` and `next_mask`
    becomes one, and any other extra starts with a row of zeros. An episode with no flag at its end
    is marked as truncated, as Minari's collector does. Nothing may be evicted meanwhile.

    Args:
        buffer: What to write.
        dataset_id: Such as `"robot/pick-v0"`.
        **dataset_options: For `minari.create_dataset_from_buffers`, such as `env` or `author`.
            Without `env` or the spaces, each array gets a Box as wide as its dtype. Images
            stay lossless, unless `jpeg_encoding=True`.
    """
    with needs("minari", "minari"):
        import minari
        from minari.data_collector import EpisodeBuffer
    schema = buffer.schema
    if schema is None or not len(buffer):
        raise NotEnoughData("the buffer is empty")
    free_folder(dataset_id)
    _check_keys(schema.fields)
    if ragged := [f.name for f in leaves(schema.fields) if f.ragged and f.dtype != TEXT]:
        raise SchemaError(f"{ragged[0]}: Minari can store text, but no other field of varying size")
    options = {"jpeg_encoding": False, **dataset_options}
    for key, name in (("observation_space", "obs"), ("action_space", "action")):
        if options.get("env") is None and key not in options:
            options[key] = _space(schema.fields[name], buffer)
    pairs, unflagged = _chained_pairs(buffer, schema), 0

    def episodes() -> Iterator[Any]:
        nonlocal unflagged
        for steps in _unbroken_episodes(buffer):
            if not (steps.terminated[-1] or steps.truncated[-1]):
                steps.truncated[-1], unflagged = True, unflagged + 1
            yield EpisodeBuffer(
                observations=_with_lists(_joined(steps, "obs")),
                actions=_with_lists(steps.action),
                rewards=steps.reward.astype(np.float64),
                terminations=steps.terminated,
                truncations=steps.truncated,
                infos=_with_lists(_infos(steps, schema.extras, pairs)),
            )

    folder = free_folder(dataset_id)  # again, since the checks above may take long
    try:
        with warnings.catch_warnings():
            # Minari warns of each optional keyword that is left out.
            warnings.filterwarnings("ignore", ".* is (set to )?None", UserWarning)
            dataset = minari.create_dataset_from_buffers(dataset_id, [], **options)
        if pairs:
            dataset.storage.update_metadata({PAIRS_KEY: pairs})
        dataset.storage.update_episodes(episodes())
    except BaseException:
        # Minari makes the folder before it checks its arguments. Half a dataset would look whole.
        shutil.rmtree(folder, ignore_errors=True)
        raise
    wrappers = dataset.env_spec.additional_wrappers if dataset.env_spec else ()
    notes = []
    if unflagged:
        notes.append(f"{unflagged:,} episodes had no flag at their end, and are marked truncated")
    if lost := ", ".join(wrapper.name for wrapper in wrappers if wrapper.kwargs is None):
        notes.append(
            f"Minari can't recover the env: these wrappers don't record their arguments: {lost}"
        )
    counts = int(dataset.storage.total_steps), int(dataset.storage.total_episodes)
    left_out = len(buffer) - counts[0]
    dropped = {"last rows with no next observation": left_out} if left_out > 0 else {}
    return Report(*counts, dropped, (*notes, *jpeg_notes(dataset)))


def free_folder(dataset_id: str) -> Path:
    """The folder that a new dataset of this id gets. Raises if anything is there."""
    with needs("minari", "minari"):
        from minari.dataset.minari_dataset import parse_dataset_id
        from minari.storage import get_dataset_path
    parse_dataset_id(dataset_id)  # Minari itself would make a folder for a bad id
    if os.path.lexists(folder := Path(get_dataset_path(dataset_id))):
        raise ValueError(f"{dataset_id} already exists, at {folder}. Choose another id")
    return folder


def _with_lists(nest: Nest) -> Nest:
    """Turns each column of text into a list, which is how Minari takes it."""
    return map_leaves(lambda rows: rows.tolist() if rows.dtype == TEXT else rows, nest)


def _chained_pairs(buffer: Buffer, schema: Schema) -> list[str]:
    """Finds the extras `x` that can share one info with their `next_x`.

    The two must have one shape and dtype, and each `next_x` must be the following step's `x`, as
    `record(obs_info=...)` gives them.
    """
    forms = map_leaves(lambda field: (field.shape, field.dtype), schema.fields)
    names = [name for name in schema.extras if not name.startswith("next_")]
    if pairs := [x for x in names if forms[x] == forms.get(f"next_{x}")]:
        for steps in _episodes(buffer, "checking", fields=[*pairs, *(f"next_{x}" for x in pairs)]):
            pairs = [x for x in pairs if not _jumps(steps, x).any()]
    return pairs


def _infos(steps: Batch, extras: Iterable[str], pairs: Collection[str]) -> Nest:
    """Makes an episode's infos. An extra that isn't in a pair gets 0 or "" in the reset's row."""
    twins, is_step = {f"next_{name}" for name in pairs}, np.arange(steps.size + 1) > 0
    return {
        name: _joined(steps, name)
        if name in pairs
        else map_leaves(lambda rows: spread(rows, is_step), steps[name])
        for name in extras
        if name not in twins
    }


def _joined(steps: Batch, name: str) -> Nest:
    """Joins the T rows of a field and the last row of its `next_*` into T + 1 rows."""
    return map_leaves(lambda a, b: np.concatenate([a, b[-1:]]), steps[name], steps[f"next_{name}"])


def _jumps(steps: Batch, name: str) -> Array:
    """Tells for each step but the last whether its `next_*` differs from the next step's field."""
    return ~equal_rows(steps[:-1][f"next_{name}"], steps[1:][name])


def _unbroken_episodes(buffer: Buffer) -> Iterator[Batch]:
    """Yields the stored steps of each episode, split wherever `obs` isn't the last `next_obs`.

    Minari keeps T + 1 observations, so it can't hold such a jump within an episode.
    """
    for steps in _episodes(buffer, "exporting"):
        steps = steps if steps.weight[-1] else steps[:-1]  # that last row has no next_obs
        splits = np.flatnonzero(_jumps(steps, "obs")) + 1
        for start, end in pairwise([0, *splits, steps.size] if steps.size else []):
            yield steps[start:end]


def _episodes(buffer: Buffer, task: str, **options: Any) -> Iterator[Batch]:
    """Yields the stored steps of each episode, as NumPy arrays."""
    ids = buffer.ids()
    seen = np.zeros(len(ids), bool)
    with progress(task, len(ids)) as advance:
        for index, id in enumerate(ids):
            if seen[index]:
                continue
            episode = dict(buffer.get_episode(id, **options))
            steps = Batch(map_leaves(lambda x: x.numpy(force=True) if is_tensor(x) else x, episode))
            seen[steps.id[steps.id <= ids[-1]] - ids[0]] = True
            yield steps
            advance(steps.size)


def _check_keys(nest: Nest) -> None:
    if isinstance(nest, dict):
        if bad := [key for key in nest if not isinstance(key, str) or "/" in key]:
            raise SchemaError(
                f"Minari can't store the key {bad[0]!r}: it needs a string with no slash"
            )
        nest = tuple(nest.values())
    if type(nest) is tuple:
        for child in nest:
            _check_keys(child)


def _space(nest: Nest, buffer: Buffer) -> Any:
    """Makes a Gymnasium space that holds every stored value of a nest of fields."""
    from gymnasium import spaces

    if isinstance(nest, dict):
        return spaces.Dict({key: _space(child, buffer) for key, child in nest.items()})
    if isinstance(nest, tuple):
        return spaces.Tuple(_space(child, buffer) for child in nest)
    if nest.dtype == TEXT:
        names = ("obs", "next_obs") if nest.path[0] == "obs" else ("action",)
        longest, characters = 1, {" "}
        for steps in _episodes(buffer, "checking", fields=names):
            for texts in (reduce(getitem, nest.path[1:], steps[name]) for name in names):
                longest, characters = max(longest, *map(len, texts)), characters.union(*texts)
        return spaces.Text(longest, min_length=0, charset="".join(sorted(characters)))
    if nest.dtype.kind in "iu":
        limits = np.iinfo(nest.dtype)
        return spaces.Box(limits.min, limits.max, nest.shape, nest.dtype)
    low, high = (0, 1) if nest.dtype == bool else (-np.inf, np.inf)
    return spaces.Box(low, high, nest.shape, nest.dtype)
