"""Show what a checkpoint holds, and flag what looks like a collection bug."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from relive.checkpoint.survey import Survey, survey_file
from relive.cli.text import byte_size, printable
from relive.nests import leaves


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument(
        "--plot", metavar="FILE.png", help="draw returns, lengths, rewards and priorities"
    )


def run(options: argparse.Namespace) -> None:
    survey = survey_file(options.file)
    if options.plot:
        from relive.cli.plot import draw

        draw(survey, printable(options.file), options.plot)
    facts = describe(survey)
    print(json.dumps(facts, indent=2) if options.json else "\n".join(map(printable, _lines(facts))))


def describe(survey: Survey) -> dict[str, Any]:
    checkpoint = survey.checkpoint
    manifest, progress = checkpoint.manifest, checkpoint.manifest.progress
    fields = leaves(manifest.schema.fields if manifest.schema else ())
    return {
        "file_bytes": checkpoint.archive.size,
        "capacity": manifest.options["capacity"],
        "steps": progress.steps,
        "added": progress.first_id + progress.steps,
        "streams": checkpoint.stream_count,
        "sampler": repr(manifest.options["sampler"]),
        "compressed": manifest.compressed,
        "schema": {f.name: {"dtype": f.dtype.name, "shape": list(f.shape)} for f in fields},
        "whole_episodes": survey.returns.count,
        "terminations": survey.terminations,
        "truncations": survey.truncations,
        "unflagged_ends": survey.unflagged_ends,
        "breaks": progress.breaks,
        "returns": survey.returns.summary(),
        "lengths": survey.lengths.summary(),
        "rewards": survey.rewards.summary(),
        "priorities": survey.priorities.summary(),
        "warnings": [{"kind": kind, "message": message} for kind, message in _suspicions(survey)],
    }


def _suspicions(survey: Survey) -> Iterator[tuple[str, str]]:
    progress = survey.checkpoint.manifest.progress
    added = progress.first_id + progress.steps
    if 2 * progress.breaks > added:
        yield (
            "mostly_breaks",
            (
                f"{progress.breaks / added:.0%} of all steps had an obs that wasn't the last "
                "next_obs. "
                "Do several envs share a stream, or does the env overwrite its arrays?"
            ),
        )
    if progress.steps and not survey.terminations + survey.truncations:
        yield "no_episode_ends", "no stored step is terminated or truncated. Are the flags passed?"
    for name, count in survey.nans.items():
        yield "nan", f"{name} has {count:,} NaN values"
    if progress.steps >= 100 and survey.heaviest_share > 0.5:
        yield (
            "concentrated_priorities",
            (
                f"{survey.heaviest_count:,} of {progress.steps:,} steps hold "
                f"{survey.heaviest_share:.0%} of the priority. Did the TD errors blow up?"
            ),
        )


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    rows = {
        "steps": f"{facts['steps']:,} of {facts['capacity']:,} ({facts['added']:,} ever added)",
        "streams": f"{facts['streams']:,}",
        "file": byte_size(facts["file_bytes"]) + ", frames compressed" * facts["compressed"],
        "sampler": facts["sampler"],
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
        yield f"  {name:<{width}}  {field['dtype']}{field['shape'] or ''}"
    yield from (f"warning: {warning['message']}" for warning in facts["warnings"])
