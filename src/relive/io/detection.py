"""Tells a dataset's layout from its keys, or from the files in its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from relive.io.columns import Columns
from relive.io.files import opened
from relive.io.layouts.aloha import is_aloha
from relive.io.layouts.diffusion_policy import has_episode_ends
from relive.io.layouts.episode_files import files_in, require_empty_first_row
from relive.io.layouts.episodes import SUFFIXES
from relive.io.layouts.groups import writer_of_demos
from relive.io.layouts.ogbench import is_ogbench
from relive.io.messages import WAY_IN, listed, within
from relive.io.options import Layout, Options
from relive.io.other_formats import refuse_other_folder, refuse_other_groups
from relive.io.tables import Table
from relive.io.zarr_arrays import is_zarr

SAMPLED_FILES = 16  # of a folder, to tell how its rows are aligned


def layout_of_folder(folder: Path) -> Layout:
    if (folder / "meta/info.json").exists():
        return "lerobot"
    if is_zarr(folder):
        return "zarr"
    if (folder / "data/metadata.json").exists() or (folder / "metadata.json").exists():
        return "minari"
    if any(folder.glob("[!.]*.arrow")):
        return "imitation"
    if files := files_in(folder):
        with within(files[0].name), opened(files[0]) as tree:
            if not (layout := _layout_of_an_episode(tree)):
                raise ValueError(
                    f"expected an episode of DrQ-v2, ExORL or Dreamer, got {listed(tree)}. {WAY_IN}"
                )
        for sampled in files[:SAMPLED_FILES] if layout == "dreamer" else ():
            with within(sampled.name), opened(sampled) as tree:
                require_empty_first_row(tree)
        return layout
    if first := min(folder.glob("episode_*.h*5"), default=None):
        with within(first.name), opened(first) as tree:
            if is_aloha(tree):
                return "aloha"
    refuse_other_folder(folder)
    held = sorted(entry.name for entry in folder.iterdir())
    advice = WAY_IN
    if readable := [name for name in held if name.endswith(SUFFIXES) and name[0] != "."]:
        advice = (
            f"If {readable[0]!r} is a dataset, pass that file. If each such file is one episode, "
            "pass layout='episodes'"
        )
    raise ValueError(
        f"this folder has no layout that relive knows: it holds {listed(held)}. {advice}"
    )


def require_no_dataset(folder: Path) -> None:
    """Refuses a checkpoint's folder that holds a dataset too, as after a save to the wrong path."""
    try:
        layout = layout_of_folder(folder)
    except (ValueError, OSError):
        return
    if layout != "minari" or (folder / "data/metadata.json").exists():  # anyone has a metadata.json
        raise ValueError(
            f"{folder}: this folder holds both a checkpoint and a dataset. Pass "
            f"layout='checkpoint' or layout={layout!r}"
        )


def layout_of(tree: Mapping[str, Any], options: Options) -> Layout:
    """Tells a file's layout. Several layouts have all of D4RL's keys, so D4RL comes last."""
    if isinstance(tree, Table):
        return "table"
    data = tree.get("data")
    if isinstance(data, Mapping) and any(str(name).startswith("demo_") for name in data):
        return writer_of_demos(data)
    refuse_other_groups(tree)
    if has_episode_ends(tree):
        return "zarr"
    if is_aloha(tree):
        return "aloha"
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
    has_d4rl_columns = bool(columns.usual("truncated") or columns.usual("next_obs"))
    if ("episode_terminals" in tree or "discrete_action" in tree) and not has_d4rl_columns:
        is_old = "version" not in tree and ("discrete_action" in tree or "create_mask" in tree)
        return "d3rlpy-1.0" if is_old else "d3rlpy-1.1"
    if "episode_starts" in tree and "obs" in tree:
        return "stable-baselines"
    if not columns.usual("truncated") and is_ogbench(tree, options):
        return "ogbench"
    if "action" in tree and (shifted := _layout_of_an_episode(tree)):
        has_flags = "is_first" not in tree and any(map(columns.usual, ("truncated", "terminated")))
        if not columns.candidates("next_obs") and (shifted == "drq" or not has_flags):
            raise ValueError(
                "this may be one episode of Dreamer or DrQ-v2, whose rows hold the action that led "
                f"to their observation: pass layout={shifted!r}. If each row holds the action "
                "that was taken in it, pass layout='d4rl'"
            )
    return "d4rl"


def _layout_of_an_episode(tree: Mapping[str, Any]) -> Layout | None:
    if "stepid" in tree or "is_first" in tree:
        return "dreamer"
    if "observation" in tree and "discount" in tree:
        return "drq"
    is_early_dreamer = all(name in tree for name in ("action", "reward", "discount"))
    return "dreamer" if is_early_dreamer else None
