"""Reads a dataset into a buffer: opens the source, and hands it to its layout."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from relive._util import arguments
from relive.buffer import Buffer
from relive.io.detection import layout_of, layout_of_folder, require_no_dataset
from relive.io.files import kind_of, opened
from relive.io.layouts import d3rlpy, episode_files, flat, groups
from relive.io.layouts.aloha import aloha
from relive.io.layouts.diffusion_policy import diffusion_policy
from relive.io.layouts.episodes import episodes
from relive.io.layouts.imitation import imitation
from relive.io.layouts.lerobot import lerobot
from relive.io.layouts.minari import minari
from relive.io.layouts.ogbench import ogbench
from relive.io.messages import within
from relive.io.options import LAYOUTS, Keys, LastRows, Layout, Options
from relive.io.report import Report
from relive.io.rows import Dataset
from relive.io.spool import spooled
from relive.io.steps import fill, keeping_steps
from relive.io.tables import of_frame
from relive.io.zarr_arrays import is_zarr
from relive.options import LoadOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

MINARI = "minari:"
# The layouts that take an opened file or a dict of arrays, and those that open their own files.
OF_COLUMNS: dict[Layout, Callable[[Any, Options], Dataset]] = {
    "d4rl": flat.d4rl,
    "table": flat.d4rl,
    "stable-baselines": flat.stable_baselines,
    "d3rlpy-1.0": d3rlpy.version_1_0,
    "d3rlpy-1.1": d3rlpy.version_1_1,
    "d3rlpy-2": d3rlpy.version_2,
    "ogbench": ogbench,
    "robomimic": groups.robomimic,
    "libero": groups.libero,
    "robocasa": groups.robocasa,
    "maniskill": groups.maniskill,
    "imitation": imitation,
    "zarr": diffusion_policy,
}
# The layouts of one episode, which take a file or a dict, a folder of files, or a list of dicts.
OF_EPISODES: dict[Layout, Callable[[Any, Options], Dataset]] = {
    "episodes": episodes,
    "aloha": aloha,
    "drq": episode_files.drq,
    "dreamer": episode_files.dreamer,
    "dreamer-unshifted": episode_files.dreamer_unshifted,
}
OF_PATHS: dict[Layout, Callable[[Path, Options], Dataset]] = {
    "zarr": diffusion_policy,
    "lerobot": lerobot,
    "minari": minari,
}


def read(
    source: Any,
    *,
    layout: Layout | None = None,
    keys: Keys | None = None,
    max_episode_steps: float | None = None,
    extras: Iterable[str] = (),
    last_rows: LastRows | None = None,
    image_size: tuple[int, int] | None = None,
    **buffer_options: Unpack[LoadOptions],
) -> tuple[Buffer, Report]:
    """Reads a dataset into a new buffer, and reports how it was understood.

    Where the data could mean two things, it raises, and names the option that settles it. Nothing
    is unpickled.

    Args:
        source: A file, a folder, `"minari:ID"`, a `MinariDataset`, a dict of arrays, a frame,
            or a list or iterator of episodes, each a dict of arrays.
        layout: One of those in the manual's table. By default the keys tell.
        keys: For each role, the column that has it, as in `{"obs": "state", "terminated": "done"}`.
            A list of names makes a dict observation, as does a dict from new names to columns.
            None says that there is no such column.
        max_episode_steps: The env's time limit, or `math.inf`, for data that doesn't tell its
            timeouts from its terminations.
        extras: Other columns or groups to keep, such as `"infos/qpos"`.
        last_rows: For an episode's last row that has no next observation and didn't terminate.
            `"keep"` stores it for the draws that return no `next_obs`, and is the default for
            robots' demonstrations. `"drop"` is the default elsewhere. `"terminate"` keeps it,
            as a termination if it has a reward.
        image_size: The height and width to which every picture is resized as it is read.
        **buffer_options: For the `Buffer`. Without a `capacity`, it has room for just these steps
            and `when_full="raise"`, so that no add evicts them.

    Raises:
        ValueError: The data is ambiguous, damaged or of no known layout, or it can't fit.
    """
    if layout is not None:
        arguments.choice("layout", layout, LAYOUTS)
    options = Options.of(keys, max_episode_steps, extras, last_rows, image_size)
    if hasattr(source, "iterate_episodes"):
        return fill("minari", minari(source, options), buffer_options)
    if isinstance(source, str) and source.startswith(MINARI):
        return fill("minari", minari(source.removeprefix(MINARI), options), buffer_options)
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path and path.exists() and (layout or kind_of(path)) == "checkpoint":
        if layout is None and path.is_dir():
            require_no_dataset(path)
        return _read_checkpoint(path, options, buffer_options)

    with within(path), ExitStack() as files:
        if path and path.is_dir():
            source, layout = path, layout or layout_of_folder(path)
        elif path and layout in (None, "zarr") and is_zarr(path):
            source, layout = path, "zarr"
        elif path:
            source = files.enter_context(opened(path, as_table=layout == "table"))
        elif hasattr(source, "columns"):
            source = of_frame(source)
        elif isinstance(source, list | tuple):
            layout = layout or "episodes"
        elif isinstance(source, Iterator):
            source = files.enter_context(spooled(source, buffer_options.get("scratch_dir")))
            layout = layout or "episodes"
        elif not isinstance(source, Mapping):
            raise TypeError(
                "expected a path, a dict of arrays, a data frame, or a list or iterator of "
                f"episodes, got {type(source).__name__}"
            )
        layout = layout or layout_of(source, options)
        if layout in OF_EPISODES:
            return fill(layout, OF_EPISODES[layout](path or source, options), buffer_options)
        if layout in OF_PATHS and path and (layout != "zarr" or source is path):
            return fill(layout, OF_PATHS[layout](path, options), buffer_options)
        # Of the layouts that take columns, only imitation's also comes as a folder.
        if layout in OF_COLUMNS and (isinstance(source, Mapping) or layout == "imitation"):
            return fill(layout, OF_COLUMNS[layout](source, options), buffer_options)
        wanted = "the path of a folder" if layout in OF_PATHS else "a file or arrays"
        wanted = "a path" if layout in ("minari", "checkpoint") else wanted
        raise ValueError(f"the layout {layout!r} doesn't come as such a source: give {wanted}")


from_d4rl = read
"""Another name for `read`."""


def from_minari(
    dataset: Any, *, extras: Iterable[str] = (), **buffer_options: Unpack[LoadOptions]
) -> tuple[Buffer, Report]:
    """Reads a Minari dataset into a new buffer, and reports what was left out.

    Args:
        dataset: A `MinariDataset`, the id of a local one, or its folder. Nothing is
            downloaded.
        extras: Keys of the episodes' `infos` to keep, each as the step itself gave it. With
            `["mask", "next_mask"]`, the info `mask` gives one for `obs` and one for `next_obs`.
            What `to_minari` wrote comes back as it was.
        **buffer_options: For the `Buffer`, as in `read`.
    """
    return fill("minari", minari(dataset, Options.of(None, None, extras)), buffer_options)


def _read_checkpoint(path: Path, options: Options, settings: LoadOptions) -> tuple[Buffer, Report]:
    options.refuse_keys("checkpoint")
    options.refuse_limit("a checkpoint says where each episode ends")
    if options.extras:
        raise ValueError("extras is for datasets: a checkpoint keeps all of its own")
    if options.last_rows:
        raise ValueError("last_rows is for datasets: a checkpoint keeps all of its rows")
    if options.image_size:
        raise ValueError("image_size is for datasets: a checkpoint keeps its pictures as they are")
    # A saved rate limit would make draws wait for actors that a dataset doesn't have.
    overrides: LoadOptions = {"limit": None, **keeping_steps(settings)}
    buffer = Buffer.load(path, **overrides)
    ends = "as they were saved"
    return buffer, Report(len(buffer), buffer.num_episodes, {}, (), "checkpoint", ends=ends)
