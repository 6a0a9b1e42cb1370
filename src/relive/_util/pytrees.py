"""Makes a class a pytree for JAX and torch, whenever those are imported."""

from collections.abc import Callable, Iterable
from typing import Any

from relive._util.imports import when_imported


def register_node(
    kind: type,
    split: Callable[[Any], tuple[dict[str, Any], tuple[Any, ...]]],
    join: Callable[[dict[str, Any], tuple[Any, ...]], Any],
) -> None:
    """`split` gives the named children, and all else that `join` needs to build the node again."""

    def flatten(node: Any) -> tuple[list[Any], Any]:
        children, rest = split(node)
        keys = tuple(sorted(children))  # so that their order is no part of the structure
        return [children[key] for key in keys], (keys, rest)

    def with_paths(path: Callable[[str], Any]) -> Callable[[Any], Any]:
        def flatten_with_paths(node: Any) -> tuple[list[Any], Any]:
            children, (keys, rest) = flatten(node)
            return [(path(keys[at]), child) for at, child in enumerate(children)], (keys, rest)

        return flatten_with_paths

    def unflatten(context: Any, children: Iterable[Any]) -> Any:
        keys, rest = context
        return join(dict(zip(keys, children, strict=True)), rest)

    def for_jax(trees: Any) -> None:
        trees.register_pytree_with_keys(kind, with_paths(trees.DictKey), unflatten, flatten)

    def for_torch(trees: Any) -> None:
        trees.register_pytree_node(
            kind,
            flatten,
            lambda children, context: unflatten(context, children),
            serialized_type_name=f"relive.{kind.__name__}",
            to_dumpable_context=list,
            from_dumpable_context=lambda parts: tuple(map(tuple, parts)),
            flatten_with_keys_fn=with_paths(trees.MappingKey),
        )

    when_imported("jax.tree_util", for_jax)
    when_imported("torch.utils._pytree", for_torch)
