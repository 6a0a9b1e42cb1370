"""Nests: dicts and tuples, to any depth, with anything else as their leaves."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias
from urllib.parse import quote

Nest: TypeAlias = Any
Path: TypeAlias = tuple[str | int, ...]


def map_leaves(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Calls `function` on each leaf, and on whatever lies at the same path in `others`."""
    if type(nest) is dict:
        return {key: map_leaves(function, nest[key], *[o[key] for o in others]) for key in nest}
    if type(nest) is tuple:
        return tuple(map_leaves(function, *group) for group in zip(nest, *others, strict=True))
    return function(nest, *others)


def leaves(nest: Nest) -> Iterator[Any]:
    if type(nest) is dict or type(nest) is tuple:
        for child in nest.values() if type(nest) is dict else nest:
            yield from leaves(child)
    else:
        yield nest


def at_path(nest: Nest, path: Path) -> Nest:
    for key in path:
        nest = nest[key]
    return nest


def keep_leaves(condition: Callable[[Any], bool], nest: Nest) -> Nest:
    """The nest with only some leaves. A tuple's member that has lost all becomes `()`."""

    def stays(child: Nest) -> bool:
        return any(map(condition, leaves(child))) or next(leaves(child), None) is None

    if type(nest) is dict:
        return {key: keep_leaves(condition, child) for key, child in nest.items() if stays(child)}
    if type(nest) is tuple:
        return tuple(keep_leaves(condition, child) if stays(child) else () for child in nest)
    return nest


def replace_leaves(nest: Nest, values: Iterable[Any]) -> Nest:
    """A nest like this one, with these values in the order of its leaves."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), nest)


def encode_path(path: Path) -> str:
    """As in a checkpoint: `obs/arm/#0`."""
    return "/".join(
        f"#{k}" if isinstance(k, int) else quote(k, "", errors="surrogatepass") for k in path
    )


def spellings_of(path: Path) -> tuple[str, ...]:
    """The ways in which a user may name a leaf, the usual one first."""
    names = encode_path(path), "/".join(map(str, path))
    return *names, *(f"extras/{name}" for name in names)


def format_path(path: Path) -> str:
    """A path as Python would index it: `obs['arm'][0]`."""
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])
