"""The picture of `relive inspect --plot`."""

import errno
import re
from pathlib import Path
from typing import Any

import numpy as np

from relive._checkpoint.summary import Distribution, Summary
from relive.errors import needs

with needs("matplotlib", "plot"):
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

# How the files of matplotlib's formats begin: PNG, PDF, PostScript, PGF, SVG, gzipped SVG, JPEG,
# TIFF, GIF, WebP and AVIF.
PICTURE = re.compile(
    rb"(?s)\x89PNG|%PDF|%!PS|%% Creator|<\?xml|<svg|\x1f\x8b|\xff\xd8|II\*\0|MM\0\*|GIF8"
    rb"|RIFF....WEBP|....ftypavi"
)


def checked_path(name: str) -> Path:
    """The file to draw in. Raises if that would replace anything but a picture."""
    path = Path(name).expanduser()
    path = path if path.suffix else path.with_name(f"{path.name.rstrip('.')}.png")
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(16)
        if start and not PICTURE.match(start):
            reason = "--plot would destroy a file that isn't a picture. Choose another path"
            raise FileExistsError(errno.EEXIST, reason, str(path))
    return path


def draw(summary: Summary, title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    returns, lengths, rewards, priorities = figure.subplots(2, 2).flat
    no_episode = "no whole episode"

    if _begin_panel(returns, summary.returns, "Returns over time", no_episode):
        _, ids, values = summary.returns.sample[np.argsort(summary.returns.sample[:, 1])].T
        returns.plot(ids, values, ".", markersize=4, alpha=0.4, label="episode")
        if (window := len(values) // 20) > 1:
            means = (np.convolve(v, np.ones(window) / window, "valid") for v in (ids, values))
            returns.plot(*means, label=f"mean of {window}")
            returns.legend()
        returns.set(xlabel="id of the episode's last step", ylabel="return")
        returns.xaxis.set_major_formatter(EngFormatter())
    if _begin_panel(lengths, summary.lengths, "Episode lengths", no_episode):
        values = summary.lengths.sample[:, 2]
        step = np.ceil((np.ptp(values) + 1) / 40)  # so each bin spans equally many lengths
        lengths.hist(values, np.arange(values.min(), values.max() + step + 1, step) - 0.5)
        lengths.set(xlabel="steps", ylabel="episodes")
    if _begin_panel(rewards, summary.rewards, "Rewards", "no step"):
        rewards.hist(summary.rewards.sample[:, 2], 41, log=True)
        rewards.set(xlabel="reward", ylabel="steps")
        rewards.set_ylim(bottom=0.5)
    if _begin_panel(priorities, summary.priorities, "Priorities", "no priorities"):
        values = summary.priorities.sample[:, 2]
        priorities.hist(np.log10(values[values > 0]), 41, log=bool(values.any()))
        priorities.set(xlabel="log10 of the priority", ylabel="steps")
        priorities.set_ylim(bottom=0.5)
    figure.savefig(path, dpi=110)


def _begin_panel(axes: Any, series: Distribution, title: str, if_empty: str) -> bool:
    """Gives a panel its title, and tells whether the panel has anything to draw."""
    if len(series.sample) < series.count:
        title += f" (a random {len(series.sample):,} of {series.count:,})"
    axes.set_title(title)
    if not series.count:
        axes.text(0.5, 0.5, if_empty, ha="center", color="gray", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
    return series.count > 0
