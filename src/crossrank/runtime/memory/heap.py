"""The symmetric heap: every rank of an island finds rank r's copy of a region at `base + r * stride + offset`.

One address range covers all ranks, so a kernel reaches a peer by arithmetic, with no table to load.
"""

import os
import weakref
from typing import Protocol

import torch

from crossrank.runtime.connect.control import Control
from crossrank.runtime.resources import limits

_MOST_ADDRESSES = 1 << 40  # for one group, so that a process has room for a hundred
_SET_UP_BYTES = 32 << 20  # for the watchdog's stacks, and Python's own needs until the scratch is mapped


class Memory(Protocol):
    granularity: int

    def capacity(self) -> int: ...
    def most_addresses(self) -> int: ...  # that one heap may reserve
    def shared_limits(self) -> dict[str, limits.MemoryLimit]: ...  # of the cgroups that are charged for it
    def reserve(self, nbytes: int) -> int: ...
    def release(self, address: int, nbytes: int) -> None: ...
    def create(self, nbytes: int) -> int: ...
    def map(self, descriptor: int, address: int, nbytes: int) -> None: ...
    def clear(self, address: int, nbytes: int) -> None: ...
    def unmap(self, address: int, nbytes: int) -> None: ...
    def tensor(self, address: int, nbytes: int, owner: object) -> torch.Tensor: ...


class NoRoomError(ValueError, MemoryError):
    """Raised on every rank alike. The group stays usable."""


def check_addresses(control: Control, nbytes: int, call: str) -> None:
    """Collective over the whole group: refuse alike if a rank can't map what it needs before it has a heap."""
    needed, free = nbytes + _SET_UP_BYTES, limits.free_addresses()
    mine = f"{needed:,} more bytes of address space, and has {free:,}{limits.address_note()}" if needed > free else None
    for rank, problem in enumerate(control.gather(mine, call)):
        if problem:
            raise NoRoomError(f"{call}: rank {rank} needs at least {problem}")


class Region:
    """Zeroed memory of one size on every rank. It is given back once every rank has dropped it and its tensors."""

    def __init__(self, heap: "Heap", offset: int, nbytes: int) -> None:
        self.offset, self.nbytes = offset, nbytes
        self._heap = heap

    def address(self, peer: int | None = None) -> int:
        heap = self._heap
        return heap.base + (heap.rank if peer is None else peer) * heap.stride + self.offset

    def tensor(self) -> torch.Tensor:
        """This rank's copy, as bytes. It stays valid after the group has closed."""
        return self._heap.memory.tensor(self.address(), self.nbytes, self)


class Heap:
    def __init__(self, memory: Memory, control: Control, members: list[int], call: str) -> None:
        self.memory, self.rank = memory, members.index(control.rank)
        self._control, self._members = control, members
        cgroups = memory.shared_limits()
        capacity = min([memory.capacity(), *(found.limit for found in cgroups.values())])
        usual = min(2 * capacity, _MOST_ADDRESSES // len(members))
        wanted = max(memory.granularity, min(usual, memory.most_addresses() // len(members)))
        offers = self.gather([wanted, limits.address_note() if wanted < usual else "", list(cgroups)], call)
        wanted, self._why_narrow, _ = min(offers)
        self.stride: int = 1 << wanted.bit_length() - 1
        # Each memory limit of this rank's, and how many of the island's ranks are under it.
        self._cgroups = [(found, sum(key in keys for *_, keys in offers)) for key, found in cgroups.items()]
        self.base = self._reserve(call)
        self._sizes: dict[int, int] = {}  # by offset
        self._mapped: dict[int, set[int]] = {}  # by offset, the ranks whose copies are mapped here
        self._dropped: set[int] = set()
        self._closed = False

    def allocate(self, nbytes: int, call: str) -> Region:
        """Collective. No kernel may be running that uses a region which this rank has dropped."""
        for offset in set.intersection(*map(set, self.gather(list(self._dropped), call))):
            self._free(offset)
        size = -(-max(nbytes, 1) // self.memory.granularity) * self.memory.granularity
        offset = 0
        for start in sorted(self._sizes):
            if offset + size > start:
                offset = start + self._sizes[start]
        self._sizes[offset], self._mapped[offset] = size, set()
        try:
            problems = self.gather(self._share(offset, size, call), call)
            for rank, problem in zip(self._members, problems, strict=True):
                if problem:
                    needs = f"{call} needs {nbytes:,} bytes of shared memory a rank"
                    raise NoRoomError(f"{needs}; on rank {rank}: {problem}")
        except BaseException:
            self._free(offset)
            raise
        region = Region(self, offset, size)
        weakref.finalize(region, self._drop, offset).atexit = False
        return region

    def offset_of(self, address: int) -> int:
        """Where peers find one of this rank's addresses, or 0, where the scratch lies, if they can't."""
        offset = address - self.base - self.rank * self.stride
        return offset if 0 <= offset < self.stride else 0

    def close(self) -> None:
        """Regions that are still in use keep this rank's copy."""
        for offset in self._sizes:
            self._unmap(offset, self._mapped[offset] - {self.rank})
        if not self._sizes:
            self.memory.release(self.base, self.stride * len(self._members))
        self._closed = True  # from here on the garbage collector may free a region at any point
        while self._dropped:
            self._free(self._dropped.pop())

    def _reserve(self, call: str) -> int:
        """Collective: the start of a range for all ranks' copies."""
        nbytes, base, mine = self.stride * len(self._members), 0, None
        try:
            base = self.memory.reserve(nbytes)
        except OSError as error:
            mine = str(error).removesuffix(limits.address_note()) + limits.address_note()
        try:
            for rank, problem in zip(self._members, self.gather(mine, call), strict=True):
                if problem:
                    raise NoRoomError(f"{call} needs {nbytes:,} bytes of address space; on rank {rank}: {problem}")
        except BaseException:
            if mine is None:
                self.memory.release(base, nbytes)
            raise
        return base

    def _share(self, offset: int, size: int, call: str) -> str | None:
        """Create this rank's copy and map everyone's. Returns what went wrong."""
        control, problem, descriptors = self._control, None, {}
        others = [peer for peer in self._members if peer != control.rank]
        try:
            if offset + size > self.stride:
                raise OSError(f"a group holds at most {self.stride:,} bytes a rank{self._why_narrow}")
            for found, num_sharing in self._cgroups:
                if size * num_sharing > found.limit:
                    raise OSError(f"{found.file} allows {found.limit:,} bytes for {num_sharing} of the ranks")
            descriptors[control.rank] = self.memory.create(size)
        except OSError as error:
            problem = str(error)
        try:
            for peer in others:
                control.send(peer, problem is None, descriptor=descriptors.get(control.rank))
            for peer, created in control.receive(others, call).items():
                if created:
                    descriptors[peer] = control.take_descriptor(peer)
            if len(descriptors) == len(self._members):
                for peer, member in enumerate(self._members):
                    self.memory.map(descriptors[member], self.base + peer * self.stride + offset, size)
                    self._mapped[offset].add(peer)
                self.memory.clear(self.base + self.rank * self.stride + offset, size)
        except OSError as error:
            problem = str(error)
        finally:
            for descriptor in descriptors.values():
                os.close(descriptor)
        return problem

    def gather(self, value: object, call: str) -> list:
        return self._control.gather(value, call, self._members)

    def from_first_rank(self, descriptor: int | None, call: str) -> int:
        """Collective: the first rank's descriptor, on every rank."""
        first, *others = self._members
        if descriptor is None:
            self._control.receive([first], call)
            return self._control.take_descriptor(first)
        for peer in others:
            self._control.send(peer, None, descriptor=descriptor)
        return descriptor

    def _drop(self, offset: int) -> None:
        if self._closed:
            self._free(offset)
        else:
            self._dropped.add(offset)

    def _free(self, offset: int) -> None:
        self._unmap(offset, set(self._mapped[offset]))
        self._dropped.discard(offset)
        del self._sizes[offset], self._mapped[offset]
        if self._closed and not self._sizes:
            self.memory.release(self.base, self.stride * len(self._members))

    def _unmap(self, offset: int, peers: set[int]) -> None:
        for peer in peers:
            self._mapped[offset].remove(peer)
            self.memory.unmap(self.base + peer * self.stride + offset, self._sizes[offset])
