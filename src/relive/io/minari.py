"""Minari datasets, through Minari's own API."""

import os
import shutil
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np

from relive._schema.items import TEXT
from relive._util.casting import is_tensor
from relive._util.nests import Nest, leaves, map_leaves
from relive._util.progress import progress
from relive.batch import Batch
from relive.buffer import Buffer
from relive.errors import NotEnoughData, SchemaError, needs
from relive.io.files import within
from relive.io.minari_infos import (
    PAIRS_KEY,
    joined,
    jumps,
    possible_pairs,
    source_of,
    to_extras,
    to_infos,
    with_lists,
)
from relive.io.report import Report, episodes_in, overflow, report
from relive.schema import Schema

COLUMNS = (
    ("obs", "observations"),
    ("action", "actions"),
    ("reward", "rewards"),
    ("terminated", "terminations"),
    ("truncated", "truncations"),
)
JPEG_NOTE = "the dataset keeps its images as JPEG, so they differ a little from the env's"


def from_minari(
    dataset: Any, *, extras: Iterable[str] = (), **buffer_options: Any
) -> tuple[Buffer, Report]:
    """Reads a Minari dataset into a new buffer, and reports what was left out.

    Args:
        dataset: A `MinariDataset`, the id of a local one, or its folder. Nothing is
            downloaded.
        extras: Keys of the episodes' `infos` to keep, each as the step itself gave it. With
            `["mask", "next_mask"]`, the info `mask` gives one for `obs` and one for `next_obs`.
            What `to_minari` wrote comes back as it was.
        **buffer_options: For the `Buffer`. The capacity defaults to the number of steps.
    """
    with needs("minari", "minari"):
        import minari
        from minari.storage import get_dataset_path
    is_text = isinstance(dataset, str)
    if isinstance(dataset, os.PathLike) or (
        is_text and os.path.isdir(dataset) and not get_dataset_path(dataset).exists()
    ):
        folder = Path(dataset)
        try:
            dataset = minari.MinariDataset(
                folder / "data" if (folder / "data").is_dir() else folder
            )
        except KeyError as error:
            raise ValueError(
                f"{folder}: Minari needs {error} in the dataset's metadata.json"
            ) from None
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
    pairs = dataset.storage.metadata.get(PAIRS_KEY, ())
    ignored: set[str] = set()
    late: set[str] = set()

    buffer = Buffer(**{"capacity": max(total, 1), **buffer_options})
    with progress("importing", total) as advance:
        for episode in dataset.iterate_episodes():
            steps, infos = len(episode.rewards), episode.infos or {}
            ignored |= infos.keys() - {source_of(name, infos) for name in extras}
            late |= {
                n for n in extras if n in infos and n not in pairs and f"next_{n}" not in extras
            }
            kept = to_extras(infos, extras, pairs, steps, episode.id)
            with within(f"episode {episode.id}"):
                if any(len(rows) != steps + 1 for rows in leaves(episode.observations)):
                    raise SchemaError(f"observations: expected one more than its {steps:,} steps")
                buffer.extend(
                    map_leaves(lambda rows: rows[:-1], episode.observations),
                    episode.actions,
                    episode.rewards,
                    map_leaves(lambda rows: rows[1:], episode.observations),
                    episode.terminations,
                    episode.truncations,
                    **kept,
                )
            buffer.end_episode()
            advance(steps)

    notes = {
        f"infos not imported: {', '.join(map(repr, sorted(ignored)))}": ignored,
        JPEG_NOTE: _has_jpeg(dataset),
        **{
            f"{name} is as each step returned it, and so goes with next_obs. For that of obs, pass "
            f"extras=[{name!r}, 'next_{name}']": "mask" in name
            for name in sorted(late)
        },
    }
    dropped = overflow(total, buffer.capacity)
    found = report(len(buffer), episodes_in(buffer), dropped, notes)
    return buffer, replace(found, layout="minari", columns=COLUMNS, ends="as its flags say")


def _has_jpeg(dataset: Any) -> bool:
    from gymnasium import spaces
    from minari.dataset.minari_storage import is_image_space

    def has_images(space: Any) -> bool:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            return any(map(has_images, space.values() if isinstance(space, spaces.Dict) else space))
        return bool(is_image_space(space))

    # The storage knows the default, which holds when the metadata doesn't say.
    both = dataset.observation_space, dataset.action_space
    return bool(dataset.storage.jpeg_encoding) and any(map(has_images, both))


def to_minari(buffer: Buffer, dataset_id: str, **dataset_options: Any) -> Report:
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
        from minari.dataset.minari_dataset import parse_dataset_id
        from minari.storage import get_dataset_path
    schema = buffer.schema
    if schema is None or not len(buffer):
        raise NotEnoughData("the buffer is empty")
    parse_dataset_id(dataset_id)  # Minari would make the folder first
    _check_keys(schema.fields)
    for field in (f for f in leaves(schema.fields) if f.ragged and f.dtype != TEXT):
        raise SchemaError(
            f"{field.name}: Minari can store text, but no other field of varying size"
        )
    if dataset_options.get("env") is None:
        spaces = {"observation_space": "obs", "action_space": "action"}
        missing = {k: v for k, v in spaces.items() if k not in dataset_options}
        dataset_options |= {k: _space(schema.fields[v], buffer) for k, v in missing.items()}
    pairs, unflagged = _chained_pairs(buffer, schema), 0

    def episodes() -> Iterator[Any]:
        nonlocal unflagged
        for steps in _unbroken_runs(buffer):
            if not (steps.terminated[-1] or steps.truncated[-1]):
                steps.truncated[-1], unflagged = True, unflagged + 1
            yield EpisodeBuffer(
                observations=with_lists(joined(steps.obs, steps.next_obs)),
                actions=with_lists(steps.action),
                rewards=steps.reward.astype(np.float64),
                terminations=steps.terminated,
                truncations=steps.truncated,
                infos=with_lists(to_infos(steps, schema.extras, pairs)),
            )

    folder = get_dataset_path(dataset_id)
    was_free = not os.path.lexists(folder)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is (set to )?None", UserWarning)  # optional keys
            dataset = minari.create_dataset_from_buffers(
                dataset_id, [], **{"jpeg_encoding": False, **dataset_options}
            )
        if pairs:
            dataset.storage.update_metadata({PAIRS_KEY: pairs})
        dataset.storage.update_episodes(episodes())
    except BaseException:
        # Minari makes the folder before it checks its arguments. Half a dataset would look whole.
        if was_free:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    wrappers = dataset.env_spec.additional_wrappers if dataset.env_spec else ()
    lost = ", ".join(wrapper.name for wrapper in wrappers if wrapper.kwargs is None)
    notes = {
        f"{unflagged:,} episodes had no flag at their end, and are marked truncated": unflagged,
        f"Minari can't recover the env: these wrappers don't record their arguments: {lost}": lost,
        JPEG_NOTE: _has_jpeg(dataset),
    }
    return report(int(dataset.storage.total_steps), int(dataset.storage.total_episodes), {}, notes)


def _chained_pairs(buffer: Buffer, schema: Schema) -> list[str]:
    """The pairs of extras that fit one column: each step's `next_*` is the following step's own."""
    pairs = possible_pairs(schema)
    if pairs:
        for steps in _episodes(buffer, "checking", fields=[*pairs, *(f"next_{x}" for x in pairs)]):
            pairs = [x for x in pairs if not jumps(steps[x], steps[f"next_{x}"]).any()]
    return pairs


def _unbroken_runs(buffer: Buffer) -> Iterator[Batch]:
    """What is stored of each episode, split wherever `obs` isn't the last `next_obs`.

    Minari keeps T + 1 observations, so it can't hold such a jump within an episode.
    """
    for steps in _episodes(buffer, "exporting"):
        cuts = np.flatnonzero(jumps(steps.obs, steps.next_obs)) + 1
        for start, end in pairwise([0, *cuts, steps.size]):
            yield steps[start:end]


def _episodes(buffer: Buffer, task: str, **options: Any) -> Iterator[Batch]:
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
    for key in nest if isinstance(nest, dict) else ():
        if not isinstance(key, str) or "/" in key:
            raise SchemaError(
                f"Minari can't store the key {key!r}: it needs a string with no slash"
            )
    for child in nest.values() if isinstance(nest, dict) else nest if type(nest) is tuple else ():
        _check_keys(child)


def _space(nest: Nest, buffer: Buffer) -> Any:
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
