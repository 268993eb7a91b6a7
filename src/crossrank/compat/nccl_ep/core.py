"""What programs for NCCL EP use of `nccl.core`: communicators and data types."""

import enum
from dataclasses import dataclass

from crossrank.compat.nccl_ep import _communicators
from crossrank.compat.nccl_ep._types import ncclUniqueId
from crossrank.runtime.group import Group

__all__ = [
    "BFLOAT16",
    "FLOAT16",
    "FLOAT32",
    "FLOAT64",
    "FLOAT8E4M3",
    "INT32",
    "INT64",
    "INT8",
    "UINT32",
    "UINT64",
    "UINT8",
    "Communicator",
    "NcclDataType",
    "UniqueId",
    "get_unique_id",
]


class NcclDataType(enum.IntEnum):
    INT8 = 0
    UINT8 = 1
    INT32 = 2
    UINT32 = 3
    INT64 = 4
    UINT64 = 5
    FLOAT16 = 6
    FLOAT32 = 7
    FLOAT64 = 8
    BFLOAT16 = 9
    FLOAT8E4M3 = 10


INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, FLOAT8E4M3 = NcclDataType


@dataclass(frozen=True)
class UniqueId:
    as_bytes: bytes

    @staticmethod
    def from_bytes(data: bytes) -> "UniqueId":
        return UniqueId(bytes(data))

    def __bytes__(self) -> bytes:
        return self.as_bytes


def get_unique_id(empty: bool = False) -> UniqueId:
    return UniqueId(bytes(ncclUniqueId() if empty else _communicators.new_id()))


class Communicator:
    """Made by `init`: on the current GPU, or without one on the CPU."""

    def __init__(self, group: Group) -> None:
        self.group, self.rank, self.nranks = group, group.rank, group.size

    @classmethod
    def init(cls, nranks: int, rank: int, unique_id: UniqueId) -> "Communicator":
        return cls(_communicators.join(nranks, ncclUniqueId.from_buffer_copy(unique_id.as_bytes), rank))

    def destroy(self) -> None:
        self.group.close()
