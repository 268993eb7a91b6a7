"""The status block: host memory that every rank of an island, and its GPU, can read and write.

Kernels see the int64 words at its start; ranks there are ranks within the island. The text behind them is for Python.
"""

import ctypes
import hashlib
import mmap

MAX_RANKS = 64

ABORT = 0  # set last, by whoever has recorded a failure
DEPARTED = 8  # a word for each rank, set by the watchdogs
RECORDS = 128  # each rank's record, written by that rank alone
RECORD_WORDS = 128

# Words of a record. Sets of ranks are bit masks.
MISMATCHED = 0  # CALLS holds every rank's signature
MISROUTED = 1  # the signature of a message, in which {} stands for VALUE
VALUE = 2
LOST = 3  # ranks that left before the call in FAILED_CALL
STALLED = 4  # ranks that didn't make it in time
FAILED_CALL = 5
INTERRUPTED = 6  # the signature of a call that an exception ended
REPORTED = 8  # the length of an error in the rank's text
AWAITED = 9  # ranks that a kernel has long been waiting for, in AWAITED_CALL
AWAITED_CALL = 10
POSTED, FINISHED = 16, 17  # the marks and steps between islands so far, and that count at the last step that ended
MARK = 20  # four words of the latest such call: signature, balance, detail and subject, each under the call's tag
CALLS = 64

WORD_BYTES = 128 << 10
SIGNATURE_BITS = 48
CALL_TAGS = 0x7FFF
LONG_WAIT_NS = 10 * 10**9

_REPORT_BYTES, _ENTRY_BYTES, NUM_ENTRIES = 64 << 10, 512, 2048
_TEXT_BYTES = _REPORT_BYTES + 2 * NUM_ENTRIES * _ENTRY_BYTES


def block_bytes(size: int) -> int:
    return WORD_BYTES + size * _TEXT_BYTES


class StatusBlock:
    def __init__(self, descriptor: int, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._memory = mmap.mmap(descriptor, block_bytes(size))
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.words = memoryview(self._memory)[:WORD_BYTES].cast("q")
        self._num_signed = [0, 0]

    def close(self) -> None:
        """From now on the block reads as aborted, and holds no descriptor or shared memory."""
        self._memory = mmap.mmap(-1, block_bytes(self.size), flags=mmap.MAP_PRIVATE)
        self.words = memoryview(self._memory)[:WORD_BYTES].cast("q")
        self.words[ABORT] = 1

    def record(self, rank: int) -> memoryview:
        start = RECORDS + rank * RECORD_WORDS
        return self.words[start : start + RECORD_WORDS]

    def sign(self, call: str, *, for_good: bool = False) -> int:
        """The signature that stands for a call's description, which peers can then look up. It is never 0.

        Descriptions are overwritten in turn. Those that an object keeps `for_good` have a ring of their own.
        """
        text = call.encode()
        signature = int.from_bytes(hashlib.blake2b(text, digest_size=SIGNATURE_BITS // 8).digest()) or 1
        start = self._entry(self.rank, for_good * NUM_ENTRIES + self._num_signed[for_good] % NUM_ENTRIES)
        self._num_signed[for_good] += 1
        entry = (signature.to_bytes(8) + text)[:_ENTRY_BYTES].ljust(_ENTRY_BYTES, b"\0")
        self._memory[start : start + _ENTRY_BYTES] = entry
        return signature

    def describe(self, rank: int, signature: int) -> str:
        start = self._memory.find(signature.to_bytes(8), self._entry(rank, 0), self._entry(rank, 2 * NUM_ENTRIES))
        if start < 0:
            return f"a call with signature {signature:#x}"
        return self._memory[start + 8 : start + _ENTRY_BYTES].rstrip(b"\0").decode(errors="replace")

    def report(self, text: bytes) -> None:
        start = self._text(self.rank)
        self._memory[start : start + len(text)] = text
        self.record(self.rank)[REPORTED] = len(text)
        self.words[ABORT] = 1

    def reported(self, rank: int) -> bytes:
        return self._memory[self._text(rank) : self._text(rank) + self.record(rank)[REPORTED]]

    def _text(self, rank: int) -> int:
        return WORD_BYTES + rank * _TEXT_BYTES

    def _entry(self, rank: int, index: int) -> int:
        return self._text(rank) + _REPORT_BYTES + index * _ENTRY_BYTES
