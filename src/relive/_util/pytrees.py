"""Makes a class of mappings a pytree for JAX and torch, whenever those are imported."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from relive._util.imports import when_imported


def register_mapping(kind: Callable[[dict[str, Any]], Mapping[str, Any]]) -> None:
    def flatten(mapping: Mapping[str, Any]) -> tuple[list[Any], tuple[str, ...]]:
        keys = tuple(sorted(mapping))  # so that their order is no part of the structure
        return [mapping[key] for key in keys], keys

    def with_paths(path: Callable[[str], Any]) -> Callable[[Any], Any]:
        def flatten_with_paths(mapping: Mapping[str, Any]) -> tuple[list[Any], tuple[str, ...]]:
            keys = tuple(sorted(mapping))
            return [(path(key), mapping[key]) for key in keys], keys

        return flatten_with_paths

    def unflatten(keys: Iterable[str], values: Iterable[Any]) -> Mapping[str, Any]:
        return kind(dict(zip(keys, values, strict=True)))

    def for_jax(trees: Any) -> None:
        trees.register_pytree_with_keys(kind, with_paths(trees.DictKey), unflatten, flatten)

    def for_torch(trees: Any) -> None:
        trees.register_pytree_node(
            kind,
            flatten,
            lambda values, keys: unflatten(keys, values),
            serialized_type_name=f"relive.{kind.__name__}",
            to_dumpable_context=list,
            from_dumpable_context=tuple,
            flatten_with_keys_fn=with_paths(trees.MappingKey),
        )

    when_imported("jax.tree_util", for_jax)
    when_imported("torch.utils._pytree", for_torch)
