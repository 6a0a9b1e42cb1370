"""Tells a dataset's layout, and reads it."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from relive._util import arguments
from relive.buffer import Buffer
from relive.io.columns import Columns
from relive.io.files import kind_of, opened, within
from relive.io.layouts import d3rlpy, episode_files, flat, groups
from relive.io.layouts.imitation import imitation
from relive.io.layouts.lerobot import lerobot
from relive.io.layouts.ogbench import is_ogbench, ogbench
from relive.io.minari import from_minari
from relive.io.options import Options
from relive.io.report import Report, listed
from relive.io.steps import Dataset, fill
from relive.io.tables import Table, of_frame

MINARI = "minari:"
Layout = Callable[[Any, Options], Dataset]

OF_COLUMNS: dict[str, Layout] = {
    "d4rl": flat.d4rl,
    "table": flat.table,
    "stable-baselines": flat.stable_baselines,
    "d3rlpy-1.0": d3rlpy.version_1_0,
    "d3rlpy-1.1": d3rlpy.version_1_1,
    "d3rlpy-2": d3rlpy.version_2,
    "ogbench": ogbench,
    "robomimic": groups.robomimic,
    "maniskill": groups.maniskill,
    "imitation": imitation,
}
OF_FOLDERS: dict[str, Layout] = {
    "drq": episode_files.drq,
    "dreamer": episode_files.dreamer,
    "lerobot": lerobot,
}
LAYOUTS = (*OF_COLUMNS, *OF_FOLDERS, "minari", "checkpoint")


def read(
    source: Any,
    *,
    layout: str | None = None,
    keys: Mapping[str, Any] | None = None,
    max_episode_steps: float | None = None,
    extras: Iterable[str] = (),
    **buffer_options: Any,
) -> tuple[Buffer, Report]:
    """Reads a dataset into a new buffer, and reports how it was understood.

    Where the data could mean two things, it raises, and names the option that settles it. Nothing
    is unpickled.

    Args:
        source: A file, a folder, `"minari:ID"`, a `MinariDataset`, a dict of arrays or a frame.
        layout: One of those in the manual's table. By default the keys tell.
        keys: For each role, the column that has it, as in `{"obs": "state", "terminated": "done"}`.
            A list of names makes a dict observation, as does a dict from new names to columns.
            None says that there is no such column.
        max_episode_steps: The env's time limit, or `math.inf`, for data that doesn't tell its
            timeouts from its terminations.
        extras: Other columns or groups to keep, such as `"infos/qpos"`.
        **buffer_options: For the `Buffer`. The capacity defaults to the number of steps.

    Raises:
        ValueError: The data is ambiguous, damaged or of no known layout.
    """
    if layout is not None:
        arguments.choice("layout", layout, LAYOUTS)
    return read_with(source, layout, Options.of(keys, max_episode_steps, extras), buffer_options)


def from_d4rl(
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    max_episode_steps: float | None = None,
    extras: Iterable[str] = (),
    **buffer_options: Any,
) -> tuple[Buffer, Report]:
    """As `read`, but where data with D4RL's four keys is ambiguous, it warns and goes on."""
    options = replace(Options.of(None, max_episode_steps, extras), lenient=True)
    return read_with(source, None, options, buffer_options)


def read_with(
    source: Any, layout: str | None, options: Options, settings: dict[str, Any]
) -> tuple[Buffer, Report]:
    if hasattr(source, "iterate_episodes"):
        return _read_minari(source, options, settings)
    if isinstance(source, str) and source.startswith(MINARI):
        return _read_minari(source.removeprefix(MINARI), options, settings)
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path and path.exists() and (layout or kind_of(path)) == "checkpoint":
        return _read_checkpoint(path, options, settings)

    with within(path), ExitStack() as files:
        if path and path.is_dir():
            source, layout = path, layout or _layout_of_folder(path)
        elif path:
            source = files.enter_context(opened(path, as_table=layout == "table"))
        elif hasattr(source, "columns"):
            source = of_frame(source)
        elif not isinstance(source, Mapping):
            raise TypeError(
                f"expected a path, a dict of arrays or a data frame, got {type(source).__name__}"
            )
        options = replace(options, lenient=options.lenient and _has_d4rl_keys(source))
        layout = layout or _layout_of(source, options)
        if layout == "minari" and path:
            return _read_minari(path, options, settings)
        if layout in OF_FOLDERS and path:
            return fill(OF_FOLDERS[layout](path, options), options, settings)
        if layout not in OF_COLUMNS or (isinstance(source, Path) and layout != "imitation"):
            wanted = "the path of a folder" if layout in OF_FOLDERS else "a file or arrays"
            wanted = "a path" if layout in ("minari", "checkpoint") else wanted
            raise ValueError(f"the layout {layout!r} doesn't come as such a source: give {wanted}")
        return fill(OF_COLUMNS[layout](source, options), options, settings)


def _has_d4rl_keys(source: Any) -> bool:
    names = (
        {str(name).partition("/")[0] for name in source} if isinstance(source, Mapping) else set()
    )
    has_flags = bool(names & {"terminals", "terminations"})
    return (
        {"observations", "actions", "rewards"} <= names
        and has_flags
        and not isinstance(source, Table)
    )


def _layout_of_folder(folder: Path) -> str:
    if (folder / "meta/info.json").exists():
        return "lerobot"
    if (folder / "data/metadata.json").exists() or (folder / "metadata.json").exists():
        return "minari"
    if any(folder.glob("[!.]*.arrow")):
        return "imitation"
    for file in episode_files.files_in(folder)[:1]:
        with within(file.name), opened(file) as tree:
            if layout := _layout_of_an_episode(tree):
                return layout
            raise ValueError(f"expected an episode of DrQ-v2, ExORL or Dreamer, got {listed(tree)}")
    held = sorted(entry.name for entry in folder.iterdir())
    raise ValueError(f"this folder has no layout that relive knows: it holds {listed(held)}")


def _layout_of_an_episode(tree: Mapping[str, Any]) -> str | None:
    if "stepid" in tree or "is_first" in tree:
        return "dreamer"
    return "drq" if "observation" in tree and "discount" in tree else None


def _layout_of(tree: Mapping[str, Any], options: Options) -> str:
    """Several have all of D4RL's keys, so that comes last."""
    if isinstance(tree, Table):
        return "table"
    if isinstance(tree.get("data"), Mapping) and any(n.startswith("demo_") for n in tree["data"]):
        return "robomimic"
    if "actions" not in tree and any(
        str(name).startswith("traj_") and isinstance(tree[name], Mapping) for name in tree
    ):
        return "maniskill"
    if "columns" in tree and "num_episodes" in tree:
        return "d3rlpy-2"
    if isinstance(tree.get("episode_0"), Mapping):
        raise ValueError("this is a part of a Minari dataset: pass the folder that holds `data`")
    if "acts" in tree and "indices" in tree:
        return "imitation"
    columns = Columns(tree, options)
    has_d4rl_options = bool(columns.usual("truncated") or columns.usual("next_obs"))
    if ("episode_terminals" in tree or "discrete_action" in tree) and not has_d4rl_options:
        is_old = "version" not in tree and ("discrete_action" in tree or "create_mask" in tree)
        return "d3rlpy-1.0" if is_old else "d3rlpy-1.1"
    if "episode_starts" in tree and "obs" in tree:
        return "stable-baselines"
    if is_ogbench(columns):
        return "ogbench"
    if "action" in tree and _layout_of_an_episode(tree) and not columns.candidates("next_obs"):
        raise ValueError(
            "this may be one episode of Dreamer or DrQ-v2, whose rows hold the action that led to "
            "their observation, or ordinary steps. Pass layout='dreamer', 'drq' or 'd4rl'"
        )
    return "d4rl"


def _read_minari(dataset: Any, options: Options, settings: dict[str, Any]) -> tuple[Buffer, Report]:
    options.refuse_keys("minari")
    replace(options, lenient=False).refuse_limit("Minari's flags say where each episode ends")
    return from_minari(dataset, extras=options.extras, **settings)


def _read_checkpoint(
    path: Path, options: Options, settings: dict[str, Any]
) -> tuple[Buffer, Report]:
    options.refuse_keys("checkpoint")
    replace(options, lenient=False).refuse_limit("a checkpoint says where each episode ends")
    if options.extras:
        raise ValueError("extras is for datasets: a checkpoint keeps all of its own")
    buffer = Buffer.load(path, **settings)
    return buffer, Report(
        len(buffer), buffer.num_episodes, {}, (), "checkpoint", (), "as they were saved"
    )
