"""Allocators. The kernel keeps everything in named flat arrays, and asks where each is to live."""

from typing import Protocol

HEAP = -1


class Memory(Protocol):
    def file_for(self, name: str) -> int:
        """The descriptor of a file for the kernel to map as the named array, or `HEAP`."""


class HeapMemory:
    def file_for(self, name: str) -> int:
        return HEAP
