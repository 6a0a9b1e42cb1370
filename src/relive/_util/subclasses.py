"""Lets the copy of a user's subclass keep the attributes that the subclass has added."""

from collections.abc import Collection
from types import MemberDescriptorType
from typing import Any


def added_attributes(instance: object, own: Collection[str]) -> dict[str, Any]:
    """The attributes in the instance's dict or slots, except the library's `own`."""
    members = (pair for kind in type(instance).__mro__ for pair in vars(kind).items())
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    names = (name for name in (*vars(instance), *slots) if name not in own)
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)}


def set_attributes(instance: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
