"""Nameless shared memory, mapped at chosen addresses."""

import ctypes
import os

import torch

from crossrank.runtime.memory import address_space
from crossrank.runtime.resources import limits, numa


def create_file(nbytes: int) -> int:
    descriptor = os.memfd_create("crossrank")
    os.ftruncate(descriptor, nbytes)
    return descriptor


class HostMemory:
    """The operations that a heap needs. Each raises OSError when it fails."""

    granularity = 64 << 10

    def __init__(self, num_ranks: int) -> None:
        self._num_ranks = num_ranks

    def capacity(self) -> int:
        return limits.physical_memory()

    def most_addresses(self) -> int:
        """Only what is mapped counts against the limit, so a range may be wider than that."""
        return 4 * (limits.address_limit() or 1 << 60)

    def shared_limits(self) -> dict[str, limits.MemoryLimit]:
        return limits.memory_limits()

    def reserve(self, nbytes: int) -> int:
        return address_space.reserve(nbytes)

    def release(self, address: int, nbytes: int) -> None:
        address_space.release(address, nbytes)

    def create(self, nbytes: int) -> int:
        """A descriptor of new memory. Pages are taken on first use, when it would be too late to refuse."""
        if nbytes * self._num_ranks > self.capacity():
            raise OSError(f"{self._num_ranks} ranks share the host's {self.capacity():,} bytes")
        descriptor = create_file(nbytes)
        try:
            numa.keep_near(descriptor, nbytes)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def map(self, descriptor: int, address: int, nbytes: int) -> None:
        address_space.place(descriptor, address, nbytes)

    def clear(self, address: int, nbytes: int) -> None:
        """New pages are zero already."""

    def unmap(self, address: int, nbytes: int) -> None:
        address_space.vacate(address, nbytes)

    def tensor(self, address: int, nbytes: int, owner: object) -> torch.Tensor:
        """The bytes at an address, as a tensor that keeps `owner` alive."""
        view = (ctypes.c_char * nbytes).from_address(address)
        view.owner = owner  # type: ignore[attr-defined]
        return torch.frombuffer(view, dtype=torch.uint8)
