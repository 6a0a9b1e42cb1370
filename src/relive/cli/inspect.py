"""Show what a checkpoint or a dataset holds, and flag what looks like a collection bug."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, BinaryIO, cast

from relive._checkpoint.reading import Checkpoint
from relive._checkpoint.saving import write_to
from relive._checkpoint.summary import Summary
from relive._checkpoint.zip_file import ZipReader
from relive._schema.items import TEXT
from relive._util.nests import leaves
from relive.cli.checkpoints import summarize_file
from relive.cli.sources import HELP, declare_reading, is_dataset, read_source
from relive.cli.text import byte_size, printable
from relive.io import Report
from relive.schema import Field

MAX_SHOWN = 60  # characters of a text


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help=HELP)
    declare_reading(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument(
        "--plot", metavar="FILE.png", help="draw returns, lengths, rewards and priorities"
    )


def run(options: argparse.Namespace) -> None:
    if options.plot:
        from relive.cli import plot

        picture = plot.checked_path(options.plot)
    summary, kept, report = _summarize(options)
    if options.plot:
        plot.draw(summary, printable(options.file), picture)
    facts = _describe(summary)
    lines = [*str(report).split("\n"), ""] if report else []
    if report:  # the file's size would be that of the temporary checkpoint
        facts |= {"report": asdict(report) | {"columns": dict(report.columns)}, "file_bytes": None}
    if kept is not None:
        facts["kept_steps"] = kept
        lines += [f"An archive that keeps {kept:,} steps. Its ring also holds evicted ones:", ""]
    lines += _lines(facts)
    print(json.dumps(facts, indent=2) if options.json else "\n".join(map(printable, lines)))


def _summarize(options: argparse.Namespace) -> tuple[Summary, int | None, Report | None]:
    """Returns the summary, an archive's count of kept steps, and a dataset's report."""
    if not is_dataset(options.file, options):
        return *summarize_file(options.file), None
    # The buffer and its checkpoint go to the disk, since a dataset may be larger than memory.
    with cast(BinaryIO, tempfile.TemporaryFile()) as file:
        buffer, report = read_source(options.file, options, scratch_dir=tempfile.gettempdir())
        with buffer:
            write_to(buffer._core, file)
        return Summary(Checkpoint(ZipReader(file))), None, report


def _describe(summary: Summary) -> dict[str, Any]:
    """Collects the facts that `--json` prints, and from which the text is made."""
    checkpoint = summary.checkpoint
    manifest, state = checkpoint.manifest, checkpoint.manifest.state
    fields = leaves(manifest.schema.fields if manifest.schema else ())
    return {
        "file_bytes": checkpoint.container.size,
        "capacity": manifest.options["capacity"],
        "steps": state.steps,
        "added": state.first_id + state.steps,
        "streams": checkpoint.stream_count,
        "sampler": repr(manifest.options["sampler"]),
        "compressed": manifest.compressed,
        "schema": {field.name: _describe_field(field, summary) for field in fields},
        "whole_episodes": summary.returns.count,
        "terminations": summary.terminations,
        "truncations": summary.truncations,
        "unflagged_ends": summary.unflagged_ends,
        "breaks": state.breaks,
        "returns": summary.returns.as_dict(),
        "lengths": summary.lengths.as_dict(),
        "rewards": summary.rewards.as_dict(),
        "priorities": summary.priorities.as_dict(),
        "warnings": [{"kind": kind, "message": message} for kind, message in _warnings(summary)],
    }


def _describe_field(field: Field, summary: Summary) -> dict[str, Any]:
    if field.dtype == TEXT:
        texts = summary.texts.get(field.name, [])
        shown = [text if len(text) <= MAX_SHOWN else f"{text[:MAX_SHOWN]}..." for text in texts]
        return {"dtype": "text", "shape": [], "examples": shown}
    shape = [None, *field.shape] if field.ragged else list(field.shape)
    return {"dtype": field.dtype.name, "shape": shape}


def _warnings(summary: Summary) -> Iterator[tuple[str, str]]:
    """Yields the kind and the message of each sign of a collection bug."""
    state = summary.checkpoint.manifest.state
    added = state.first_id + state.steps
    if 2 * state.breaks > added:
        fact = f"{state.breaks / added:.0%} of all steps had an obs that wasn't the last next_obs"
        question = "Do several envs share a stream, or does the env overwrite its arrays?"
        yield "mostly_breaks", f"{fact}. {question}"
    if state.steps and not summary.terminations + summary.truncations:
        yield "no_episode_ends", "no stored step is terminated or truncated. Are the flags passed?"
    for name, count in summary.nans.items():
        yield "nan", f"{name} has {count:,} NaN values"
    if state.steps >= 100 and summary.top_share > 0.5:
        fact = f"{summary.top_count:,} of {state.steps:,} steps hold {summary.top_share:.0%}"
        yield "concentrated_priorities", f"{fact} of the priority. Did the TD errors blow up?"


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    rows = {}
    if "report" not in facts:
        compressed = ", frames compressed" if facts["compressed"] else ""
        rows = {
            "steps": f"{facts['steps']:,} of {facts['capacity']:,} ({facts['added']:,} ever added)",
            "streams": f"{facts['streams']:,}",
            "file": byte_size(facts["file_bytes"]) + compressed,
            "sampler": facts["sampler"],
        }
    rows |= {
        "episodes": f"{facts['whole_episodes']:,} whole",
        "ends": f"{facts['terminations']:,} terminated, {facts['truncations']:,} truncated, "
        f"{facts['unflagged_ends']:,} with no flag",
        "breaks": f"{facts['breaks']:,} ever",
    }
    for name in ("returns", "lengths", "rewards", "priorities"):
        if facts[name]:
            rows[name] = ", ".join(f"{key} {value:,.5g}" for key, value in facts[name].items())
    yield from (f"{name:<12}{text}" for name, text in rows.items())
    yield "schema" if facts["schema"] else f"{'schema':<12}none yet"
    width = max(map(len, facts["schema"]), default=0)
    for name, field in facts["schema"].items():
        shape = str(field["shape"] or "").replace("None", "*")
        examples = "".join(f"  {text!r}" for text in field.get("examples", ()))
        yield f"  {name:<{width}}  {field['dtype']}{shape}{examples}"
    yield from (f"warning: {warning['message']}" for warning in facts["warnings"])
