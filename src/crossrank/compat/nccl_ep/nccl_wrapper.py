"""NCCL EP's ctypes interface of March 2026, over `ExpertParallel`. Failures are crossrank's exceptions, not codes."""

import contextlib
import ctypes
import gc
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from crossrank.compat.nccl_ep import _communicators
from crossrank.compat.nccl_ep._objects import EpGroup, EpHandle, EpTensor, Tagged
from crossrank.compat.nccl_ep._types import (
    DTYPES,
    NCCL_EP_AUTO,
    cudaStream_t,
    ncclComm_t,
    ncclDataTypeEnum,
    ncclEpAlgorithm_t,
    ncclEpAllocFn_t,
    ncclEpDispatchConfig_t,
    ncclEpFreeFn_t,
    ncclEpGroup_t,
    ncclEpGroupConfig_t,
    ncclEpHandle_t,
    ncclEpTensorTag_t,
    ncclNDTensor_t,
    ncclUniqueId,
)
from crossrank.runtime.group import Group

__all__ = [
    "NCCL_EP_AUTO",
    "NCCLLibrary",
    "cudaStream_t",
    "ncclComm_t",
    "ncclDataTypeEnum",
    "ncclEpAlgorithm_t",
    "ncclEpAllocFn_t",
    "ncclEpDispatchConfig_t",
    "ncclEpFreeFn_t",
    "ncclEpGroupConfig_t",
    "ncclEpGroup_t",
    "ncclEpHandle_t",
    "ncclEpTensorTag_t",
    "ncclNDTensor_t",
    "ncclUniqueId",
]

Kind = TypeVar("Kind")
_objects: dict[int, Any] = {}  # by the value of their opaque pointers
_pointers = itertools.count(1)


class NCCLLibrary:
    """Without a GPU, addresses are the host's and streams are ignored."""

    _nccl_base_lib = None

    def __init__(self, so_file: str | None = None) -> None:
        self.lib = self
        self._funcs = {
            "ncclEpTensorCreate": _create_tensor,
            "ncclEpTensorDestroy": _destroy_tensor,
            "ncclEpTensorGetData": _get_data,
        }

    def NCCL_CHECK(self, result: int) -> None:
        if result:
            raise RuntimeError(f"NCCL error {result}")

    def ncclGetUniqueId(self) -> ncclUniqueId:
        return _communicators.new_id()

    def ncclCommInitRank(self, world_size: int, unique_id: ncclUniqueId, rank: int) -> ctypes.c_void_p:
        return _register(_communicators.join(world_size, unique_id, rank))

    def ncclCommDestroy(self, comm: Any) -> int:
        """Also forgets what was made on the communicator, so that nothing touches the device afterwards."""
        group = _take(comm, Group)
        for pointer, each in list(_objects.items()):
            if getattr(getattr(each, "owner", each), "group", None) is group:
                del _objects[pointer]
        group.close()
        del group
        gc.collect()
        return 0

    def ncclEpCreateGroup(
        self, comm: Any, config: ncclEpGroupConfig_t, stream: Any, alloc_fn: Any = None, free_fn: Any = None
    ) -> ctypes.c_void_p:
        return _register(EpGroup(_look_up(comm, Group), config, alloc_fn, free_fn))

    def ncclEpGroupDestroy(self, ep_group: Any, stream: Any) -> None:
        with _on(stream, owner := _take(ep_group, EpGroup)):
            owner.close()

    def ncclEpCreateHandle(
        self, ep_group: Any, topk_idx: Any, config: Any, stream: Any, local_tensors: Sequence[Any] | None = None
    ) -> ctypes.c_void_p:
        local = _by_tag(local_tensors, len(local_tensors or ()))
        with _on(stream, owner := _look_up(ep_group, EpGroup)):
            return _register(EpHandle(owner, _look_up(topk_idx, EpTensor).data, local))

    def ncclEpHandleGetNumRecvTokens(self, handle: Any) -> int:
        found = _look_up(handle, EpHandle)
        found.owner.group.synchronize()
        return found.num_received()

    def ncclEpHandleDestroy(self, handle: Any) -> None:
        _take(handle, EpHandle).complete()

    def ncclEpDispatch(
        self, handle: Any, inputs: Any, num_in: int, outputs: Any, num_out: int, local_tensors: Any, num_local: int,
        send_only: int, config: ncclEpDispatchConfig_t | None, stream: Any,
    ) -> None:  # fmt: skip
        found = _look_up(handle, EpHandle)
        tensors = _by_tag(inputs, num_in), _by_tag(outputs, num_out), _by_tag(local_tensors, num_local)
        with _on(stream, found.owner):
            found.dispatch(*tensors, round_scales=bool(config and config.round_scales), wait=not send_only)

    def ncclEpCombine(
        self, handle: Any, inputs: Any, num_in: int, outputs: Any, num_out: int, local_tensors: Any, num_local: int,
        send_only: int, config: Any, stream: Any,
    ) -> None:  # fmt: skip
        found = _look_up(handle, EpHandle)
        tensors = _by_tag(inputs, num_in), _by_tag(outputs, num_out), _by_tag(local_tensors, num_local)
        with _on(stream, found.owner):
            found.combine(*tensors, wait=not send_only)

    def ncclEpComplete(self, handle: Any, config: Any, stream: Any) -> None:
        found = _look_up(handle, EpHandle)
        with _on(stream, found.owner):
            found.complete()


def _create_tensor(ep_group: Any, result: Any, ndim: Any, datatype: Any, tag: Any, data: Any, *sizes: Any) -> int:
    if _number(datatype) not in DTYPES:
        raise ValueError(f"{_number(datatype)} is not one of the data types {sorted(DTYPES)}")
    if not 1 <= _number(ndim) <= len(sizes):
        raise ValueError(f"a tensor has from 1 to {len(sizes)} dimensions, not {_number(ndim)}")
    shape, dtype = [_number(size) for size in sizes[: _number(ndim)]], DTYPES[_number(datatype)]
    _store(result, _register(EpTensor(_look_up(ep_group, EpGroup), shape, dtype, _number(tag), _number(data))).value)
    return 0


def _destroy_tensor(ep_group: Any, tensor: Any) -> int:
    _take(tensor, EpTensor).destroy()
    return 0


def _get_data(tensor: Any, result: Any) -> int:
    _store(result, _look_up(tensor, EpTensor).data.data_ptr())
    return 0


def _number(value: Any) -> int:
    return getattr(value, "value", value) or 0


def _store(reference: Any, address: int | None) -> None:
    ctypes.cast(reference, ctypes.POINTER(ctypes.c_void_p))[0] = address


def _register(value: object) -> ctypes.c_void_p:
    _objects[pointer := next(_pointers)] = value
    return ctypes.c_void_p(pointer)


def _look_up(pointer: Any, kind: type[Kind]) -> Kind:
    found = _objects.get(_number(pointer))
    if not isinstance(found, kind):
        raise ValueError(f"{_number(pointer):#x} is no {kind.__name__}, or one that has been destroyed")
    return found


def _take(pointer: Any, kind: type[Kind]) -> Kind:
    found = _look_up(pointer, kind)
    del _objects[_number(pointer)]
    return found


def _by_tag(pointers: Any, count: int) -> Tagged:
    """Of several tensors with one tag, the first counts."""
    tensors = [_look_up(pointers[index], EpTensor) for index in reversed(range(count))]
    return {tensor.tag: tensor.data for tensor in tensors}


def _on(stream: Any, owner: EpGroup) -> contextlib.AbstractContextManager[Any]:
    return owner.group.internals.on_stream(_number(stream))
