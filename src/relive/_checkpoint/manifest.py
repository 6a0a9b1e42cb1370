"""The manifest: a checkpoint's options, schema and counters, which settle what columns it has."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from relive import _kernel, samplers
from relive._checkpoint.members import MARKS, PRIORITIES, Log, column_name, log_name
from relive._core.lineage import Lineage, Stretch
from relive._core.row_format import FrameField, ItemField, item_fields_of
from relive._core.settings import Settings
from relive._core.stacks import MAX_FRAMES, FrameStack, StackShape, choose_stacks
from relive._schema.fields import names_of, with_names
from relive._schema.items import TEXT
from relive._util import arguments
from relive._util.nests import Nest, Path, leaves
from relive.errors import CheckpointError
from relive.pacing import RateLimit
from relive.samplers import Sampler
from relive.schema import FLAG_KEYS, Field, Schema, with_ragged

NAME = "manifest.json"
FORMAT, VERSION = "relive checkpoint", 3
MAX_BYTES = 16 << 20

COUNTERS = ("first_id", "first_slot", "steps", "sampled", "breaks", "episodes", "stale_updates")
SAVED_OPTIONS = ("capacity", "seed", "check_continuity", "stack_axis", "compress")
# Older checkpoints lack these, and were written by buffers that behaved as these values say.
LATER_COUNTERS = {"completed": 0, "copies": 0}
LATER_OPTIONS: dict[str, Any] = {
    "ragged": (),
    "shared": False,
    "check_collection": True,
    "when_full": "evict",
    "timeout": 60.0,
    "max_uses": None,
}
DTYPES = {
    np.dtype(code).name: np.dtype(code)
    for code in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8")
}
_PARSING_ERRORS = KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError


class NewerFormat(CheckpointError):
    """A later release wrote the checkpoint. A save may replace a damaged one, but not this."""


@dataclass
class Manifest:
    options: dict[str, Any]  # of the constructor, but for the schema, device and scratch_dir
    schema: Schema | None
    frame_fields: list[FrameField]
    state: _kernel.ResumeState
    lineage: Lineage = ()
    has_cut_column: bool = True  # false in the oldest files
    has_marks: bool = False  # whether any step may be retired, counted or without `next_obs`
    is_archive: bool = False
    version: int = VERSION

    @property
    def compressed(self) -> bool:
        return bool(self.options["compress"] and self.frame_fields)

    @property
    def plain_fields(self) -> list[Field]:
        """The fields that are columns of their own values."""
        framed = {field for framed in self.frame_fields for field in (framed.obs, framed.next_obs)}
        fields = leaves(self.schema.fields if self.schema else ())
        return [f for f in fields if not (f in framed or f.ragged or f.path[0] in FLAG_KEYS)]

    @property
    def rewritable_fields(self) -> list[Field]:
        """The plain fields that `update` can change."""
        fixed = ("obs", "next_obs") if self.version >= 3 else ("obs", "next_obs", "action")
        return [field for field in self.plain_fields if field.path[0] not in fixed]

    @property
    def item_fields(self) -> list[ItemField]:
        return item_fields_of(self.schema) if self.schema else []

    @property
    def logs(self) -> list[Log]:
        return [
            Log(log_name(f), f.stack.frames, None if self.compressed else f.stack.frame_bytes)
            for f in self.frame_fields
        ] + [Log(log_name(items), 1, None) for items in self.item_fields]

    @property
    def has_priorities(self) -> bool:
        return bool(self.options["sampler"]._has_priorities)

    @property
    def state_columns(self) -> dict[str, np.dtype[Any]]:
        """The columns that change with no rewrite of a step, as a priority does."""
        return (PRIORITIES if self.has_priorities else {}) | (MARKS if self.has_marks else {})

    def to_document(self) -> dict[str, Any]:
        sampler, limit, state = self.options["sampler"], self.options["limit"], self.state
        fields = self.schema.fields if self.schema else {}
        names = ("obs", "action", "reward", *self.schema.extras) if self.schema else ()
        return {
            "format": FORMAT,
            "version": VERSION,
            **{name: self.options[name] for name in (*SAVED_OPTIONS, *LATER_OPTIONS)},
            "limit": limit and asdict(limit),
            "sampler": {"name": type(sampler).__name__, **asdict(sampler)},
            "frame_stack": _pairs(self.options["frame_stack"]),
            "schema": {name: _encode(fields[name], 1) for name in names} or None,
            "stacks": {column_name(framed.obs): framed.stack for framed in self.frame_fields},
            **{name: getattr(state, name) for name in (*COUNTERS, *LATER_COUNTERS)},
            **{name: getattr(state, name) for name in ("given_before", "random", "sampler_state")},
            "has_cut_column": self.has_cut_column,
            "has_marks": self.has_marks,
            "is_archive": self.is_archive,
            "lineage": self.lineage,
        }

    @classmethod
    def from_document(cls, document: Any) -> "Manifest":
        check_format(document, FORMAT, VERSION)
        with naming_inconsistencies():
            return _parse(document)


def parse_json(text: bytes) -> Any:
    """The parsed text, or None if it isn't JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def check_format(document: Any, name: str, newest: int) -> None:
    if not isinstance(document, dict) or document.get("format") != name:
        raise CheckpointError("this is not a relive checkpoint")
    if type(version := document.get("version")) is int and version > newest:
        raise NewerFormat(
            f"the file has format version {version}, and this relive reads up to {newest}: "
            "install a newer one"
        )


@contextmanager
def naming_inconsistencies() -> Iterator[None]:
    """Turns an error that a malformed manifest causes in the block into a `CheckpointError`."""
    try:
        yield
    except CheckpointError:
        raise
    except _PARSING_ERRORS as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CheckpointError(f"the manifest is inconsistent: {reason}") from error


def _parse(document: dict[str, Any]) -> Manifest:
    version = arguments.integer("version", document["version"])
    if document["sampler"] == {"name": "Kept"}:  # the mark of an archive, up to version 2
        document = document | {"sampler": {"name": "Uniform"}, "is_archive": True}
    facts = {name: bool(document.get(name)) for name in ("has_marks", "is_archive")}
    document = LATER_COUNTERS | LATER_OPTIONS | document
    options = {name: document[name] for name in (*SAVED_OPTIONS, *LATER_OPTIONS)}
    options |= {
        "sampler": _sampler(**document["sampler"]),
        "frame_stack": _dicts(document["frame_stack"]),
        "limit": RateLimit(**document["limit"]) if document.get("limit") else None,
        "shared": arguments.boolean("shared", document["shared"]) and _kernel.CAN_SHARE,
    }
    settings = Settings(**options)

    state = _kernel.ResumeState()
    most = {"steps": settings.capacity, "first_slot": settings.capacity - 1}
    for name in (*COUNTERS, *LATER_COUNTERS):
        setattr(state, name, arguments.integer(name, document[name], 0, most.get(name, 2**61)))
    if (given_before := document.get("given_before")) is not None:
        state.given_before = arguments.integer("given_before", given_before, least=0)
    state.random, state.sampler_state = document["random"], document["sampler_state"]
    if document["schema"] is None:
        if state.steps or state.first_id:
            raise ValueError("there are steps, and no schema")
        return Manifest(options, None, [], state, is_archive=facts["is_archive"])
    if not any(state.random):
        raise ValueError("the random state is all zeros")

    schema = Schema({name: _decode((name,), node) for name, node in document["schema"].items()})
    if with_ragged(schema, settings.ragged) != schema:
        raise ValueError("ragged names a field of fixed shape")
    obs, next_obs = schema.fields["obs"], schema.fields["next_obs"]
    # This raises if the options don't fit the observation.
    choose_stacks(obs, settings.frame_stack, settings.stack_axis, settings.compress)
    pairs = {column_name(pair[0]): pair for pair in zip(leaves(obs), leaves(next_obs), strict=True)}
    frame_fields = []
    for name, sizes in document["stacks"].items():
        framed = FrameField(*pairs[name], StackShape(*(arguments.integer(name, n) for n in sizes)))
        frames = arguments.integer(name, framed.stack.frames, most=MAX_FRAMES)
        whole_items = framed.stack.inner % framed.obs.dtype.itemsize == 0
        if frames * framed.stack.frame_bytes != framed.obs.nbytes or not whole_items:
            raise ValueError(f"the stack of {name} doesn't match its shape")
        frame_fields.append(framed)
    lineage = _lineage(document.get("lineage") or [])
    has_cut_column = bool(document.get("has_cut_column"))
    return Manifest(
        options,
        schema,
        frame_fields,
        state,
        lineage,
        has_cut_column,
        facts["has_marks"],
        facts["is_archive"],
        version,
    )


def _lineage(saved: Any) -> Lineage:
    if isinstance(saved, str):  # release 0.1 had one name for all of a buffer's history
        return (Stretch(saved, 0, 0),)
    return tuple(
        Stretch(str(token), *(arguments.integer("lineage", number, 0) for number in numbers))
        for token, *numbers in saved
    )


def _sampler(name: str, **options: Any) -> Sampler:
    kind: type[Sampler] = getattr(samplers, arguments.choice("sampler", name, samplers.__all__))
    return kind(**options)


# JSON's own objects would turn integer keys into strings, so dicts are lists of pairs.
def _pairs(value: FrameStack) -> Any:
    return [[key, _pairs(value[key])] for key in value] if isinstance(value, dict) else value


def _dicts(value: Any) -> FrameStack:
    return {key: _dicts(child) for key, child in value} if isinstance(value, list) else value


def _encode(nest: Nest, depth: int) -> dict[str, Any]:
    if isinstance(nest, Field):
        if nest.dtype == TEXT:
            return {"text": True}
        leaf = {"dtype": nest.dtype.name, "shape": nest.shape}
        return leaf | {"ragged": True} if nest.ragged else leaf
    if isinstance(nest, tuple):
        names = names_of(nest, depth)
        members = {"tuple": [_encode(child, depth + 1) for child in nest]}
        return members | {"names": names} if any(names) else members
    return {"dict": [[key, _encode(child, depth + 1)] for key, child in nest.items()]}


def _decode(path: Path, node: dict[str, Any]) -> Nest:
    if len(path) > _kernel.MAX_DEPTH or type(path[-1]) not in (str, int):
        raise ValueError(f"the nesting of {path[0]} is malformed")
    if "tuple" in node:
        members = (_decode((*path, index), child) for index, child in enumerate(node["tuple"]))
        return with_names(tuple(members), len(path), node.get("names"))
    if "dict" in node:
        return {key: _decode((*path, key), child) for key, child in node["dict"]}
    if "text" in node:
        return Field(path, (), TEXT, ragged=True)
    shape = tuple(arguments.integer("an axis", length, 0, 2**30) for length in node["shape"])
    dtype = DTYPES[arguments.choice("dtype", node["dtype"], DTYPES)]
    return Field(path, shape, dtype, ragged="ragged" in node)
