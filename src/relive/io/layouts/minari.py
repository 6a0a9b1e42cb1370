"""Minari's datasets, through Minari's own API. Their flags are trusted, whatever the infos say."""

import os
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from relive._util.casting import Array
from relive._util.nests import Nest, leaves, map_leaves
from relive.errors import SchemaError, needs
from relive.io.columns import Column, Columns, require_rows
from relive.io.messages import within
from relive.io.options import Options
from relive.io.rows import Dataset, Ends, Rows
from relive.schema import Schema

# The key, in a dataset's metadata, of the infos that `to_minari` made from a pair of extras.
PAIRS_KEY = "relive_obs_info"
COLUMNS = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}


def minari(source: Any, options: Options) -> Dataset:
    options.refuse_keys("minari")
    options.refuse_limit("Minari's flags say where each episode ends")
    dataset = _open(source)
    Schema.from_spaces(dataset.observation_space, dataset.action_space)  # refuses a space by name
    pairs = dataset.storage.metadata.get(PAIRS_KEY, ())

    def parts() -> Iterator[Rows]:
        for episode in dataset.iterate_episodes():
            if len(episode.rewards):
                yield _rows(episode, options, pairs)

    return Dataset("as its flags say", parts, jpeg_notes(dataset), int(dataset.total_steps))


def jpeg_notes(dataset: Any) -> list[str]:
    from gymnasium import spaces
    from minari.dataset.minari_storage import is_image_space

    def has_images(space: Any) -> bool:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            return any(map(has_images, space.values() if isinstance(space, spaces.Dict) else space))
        return bool(is_image_space(space))

    # The storage knows the default encoding, which holds when the metadata names none.
    both = dataset.observation_space, dataset.action_space
    if dataset.storage.jpeg_encoding and any(map(has_images, both)):
        return ["the dataset keeps its images as JPEG, so they differ a little from the env's"]
    return []


def _open(source: Any) -> Any:
    """Returns the `MinariDataset` for an id or a folder. A string that is both is an id."""
    with needs("minari", "minari"):
        from minari import MinariDataset, load_dataset
        from minari.storage import get_dataset_path
    if not isinstance(source, str | os.PathLike):
        return source
    if isinstance(source, str) and (not os.path.isdir(source) or get_dataset_path(source).exists()):
        try:
            return load_dataset(source)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"the Minari dataset {source!r} was not found. `minari list local` shows those on "
                "this machine, and `minari download` fetches one"
            ) from None
    folder = Path(source)
    try:
        return MinariDataset(folder / "data" if (folder / "data").is_dir() else folder)
    except KeyError as error:
        raise ValueError(f"{folder}: Minari needs {error} in the dataset's metadata.json") from None


def _rows(episode: Any, options: Options, pairs: Collection[str]) -> Rows:
    count, infos = len(episode.rewards), episode.infos or {}
    found = {role: Column(name, _arrays(getattr(episode, name))) for role, name in COLUMNS.items()}
    with within(place := f"episode {episode.id}"):
        if any(len(leaf) != count + 1 for leaf in leaves(episode.observations)):
            raise SchemaError(f"observations: expected one more than its {count:,} steps")
        terminated, truncated = found["terminated"], found["truncated"]
        require_rows([terminated, truncated], count, "rewards")
        ends = Ends(terminated.as_flags(), truncated.as_flags(), np.zeros(count, bool))

    extras, notes = [], []
    for name in options.extras:
        key = name if name in infos else name.removeprefix("next_")
        if key not in infos:
            raise SchemaError(f"{name}: missing from the infos of {place}")
        if key != name and any(len(leaf) != count + 1 for leaf in leaves(infos[key])):
            raise SchemaError(
                f"{name}: missing from the infos of {place}, and {key!r} doesn't have a row for "
                "every observation"
            )
        # An info's row goes with the `next_obs` of a step, or with its `obs` if the extra has a
        # `next_*` twin that is read from the same info.
        has_twin = f"next_{name}" in options.extras
        of_obs = name in pairs or (has_twin and f"next_{name}" not in infos)
        values = map_leaves(partial(_step_rows, count, of_obs), infos[key])
        extras.append(Column(name, values, [key]))
        if "mask" in name and key == name and name not in pairs and not has_twin:
            notes.append(
                f"{name} is as each step returned it, and so goes with next_obs. For that of obs, "
                f"pass extras=[{name!r}, 'next_{name}']"
            )
    columns = Columns(infos, options)
    return Rows(
        columns, found, extras, ends, place, has_final_obs=True, trusts_ends=True, notes=notes
    )


def _step_rows(steps: int, of_obs: bool, rows: Array) -> Array:
    """Takes each step's row from an info: the row of its `obs`, or else that of its `next_obs`."""
    if len(rows) == steps + 1:  # some datasets have no row for the reset
        rows = rows[:-1] if of_obs else rows[1:]
    if len(rows) and isinstance(rows[0], bytes):  # Minari leaves text as HDF5 gives it
        return np.array([row.decode() for row in rows], object)
    return rows


def _arrays(nest: Nest) -> Nest:
    """Turns each column of text, which Minari gives as a list, into an array."""
    return map_leaves(lambda leaf: np.array(leaf, object) if isinstance(leaf, list) else leaf, nest)
