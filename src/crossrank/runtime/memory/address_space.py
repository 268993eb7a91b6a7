"""Ranges of this process's addresses, and files mapped into them.

A range is normally reserved with an inaccessible mapping. That counts against `ulimit -v` as memory does, so under
such a limit a range is only *claimed*: it is noted here, and costs nothing but for the parts that are mapped.

Claims lie in the middle of the widest gap between the process's mappings. The kernel fills a gap from its ends, and
the limit stops it terabytes short of the middle. If a library asks for an address there by number, a later `place`
over it fails, and replaces nothing.
"""

import ctypes
import errno
import itertools
import mmap
import os
import threading
from pathlib import Path

from crossrank.runtime.resources import limits

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
_MAP_FIXED, _MAP_NORESERVE, _MAP_FIXED_NOREPLACE = 0x10, 0x4000, 0x100000
_RESERVATION = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

_AMPLE = 1 << 44  # a limit that has room for whole reservations, and would let the kernel come near the claims
_ALIGNMENT = 1 << 30

_claims: dict[int, int] = {}  # their ends, by their starts
_claiming = threading.Lock()


def reserve(nbytes: int) -> int:
    limit = limits.address_limit()
    if limit is None or limit >= _AMPLE:
        return _map(0, nbytes, 0, _RESERVATION, -1)
    with _claiming:
        start = _find_unused(nbytes, limit)
        _claims[start] = start + nbytes
    return start


def release(address: int, nbytes: int) -> None:
    if _claims.pop(address, None) is None:
        unmap(address, nbytes)


def place(descriptor: int, address: int, nbytes: int) -> None:
    """Map a shared file within a range."""
    flags = mmap.MAP_SHARED | (_MAP_FIXED_NOREPLACE if _is_claimed(address) else _MAP_FIXED)
    mapped = _map(address, nbytes, _READ_WRITE, flags, descriptor)
    if mapped != address:  # before Linux 4.17 the address is only a hint
        unmap(mapped, nbytes)
        raise OSError(errno.EEXIST, f"something else is mapped at {address:#x}")


def vacate(address: int, nbytes: int) -> None:
    """Undo `place`."""
    if _is_claimed(address):
        unmap(address, nbytes)
    else:
        _map(address, nbytes, 0, _RESERVATION | _MAP_FIXED, -1)


def map_anywhere(descriptor: int, nbytes: int, *, shared: bool, offset: int = 0) -> int:
    flags = mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE | _MAP_NORESERVE
    return _map(0, nbytes, _READ_WRITE, flags, descriptor, offset)


def unmap(address: int, nbytes: int) -> None:
    _libc.munmap(address, nbytes)


def _is_claimed(address: int) -> bool:
    return any(start <= address < end for start, end in _claims.copy().items())


def _find_unused(nbytes: int, limit: int) -> int:
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    bounds = [[int(bound, 16) for bound in line.split()[0].split(b"-")] for line in lines]
    # The kernel's own page, [vsyscall], lies beyond what a process can map.
    others = [(0, 0), *((start, end) for start, end in bounds if start < 1 << 56 and not _is_claimed(start))]
    gaps = [(below[1], above[0]) for below, above in itertools.pairwise(others)]
    low, high = max(gaps, key=lambda gap: gap[1] - gap[0])
    address = -(-(low + high) // 2 // _ALIGNMENT) * _ALIGNMENT
    for start, end in sorted(_claims.copy().items()):
        if address < end and start < address + nbytes:
            address = -(-end // _ALIGNMENT) * _ALIGNMENT
    if address + nbytes > high - limit:
        raise OSError(errno.ENOMEM, f"no range of {nbytes:,} addresses is unused{limits.address_note()}")
    return address


def _map(address: int, nbytes: int, protection: int, flags: int, descriptor: int, offset: int = 0) -> int:
    mapped: int = _libc.mmap(address, nbytes, protection, flags, descriptor, offset)
    if mapped == -1:
        code = ctypes.get_errno()
        note = limits.address_note() if code == errno.ENOMEM else ""
        raise OSError(code, f"mmap of {nbytes:,} bytes: {os.strerror(code)}{note}")
    return mapped
