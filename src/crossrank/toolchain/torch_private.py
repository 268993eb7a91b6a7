"""Everything that crossrank uses of PyTorch beyond its public interface. `test_private.py` checks each."""

import datetime
import inspect
import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._dynamo.guards import TensorGuards
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves

_C: Any = torch._C

# These three are in every eager call, where their public forms cost microseconds. A CPU build lacks the first two.
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
num_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack

# Unlike `torch.compiler.disable`, this imports Dynamo only when the function is called.
outside_dynamo = torch._disable_dynamo


def scaled_product(
    a: torch.Tensor, b: torch.Tensor, scales: tuple[torch.Tensor, torch.Tensor], out: torch.Tensor
) -> None:
    """cuBLAS's product of FP8 matrices. The public `scaled_mm` takes no `out`."""
    torch._scaled_mm(a, b, *scales, out_dtype=out.dtype, out=out)


def called_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True
    return function


def has_context(index: int) -> bool:
    return bool(_C._cuda_hasPrimaryContext(index))


def guard_like(*tensors: torch.Tensor) -> Callable[..., bool]:
    """One native check that tensors have these ones' class, dtype, device, shape, strides, flags and dispatch modes."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def native_library() -> str:
    """The path of a library that is linked to PyTorch's own dependencies."""
    return str(_C.__file__)


class DispatchMode(TorchDispatchMode):
    """Sees each of PyTorch's operations, in `__torch_dispatch__`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports Dynamo, which takes over a second


def writes_an_argument(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def store_of(group: "dist.ProcessGroup") -> dist.Store:
    try:
        return dist.distributed_c10d._get_process_group_store(group)
    except KeyError:
        raise ValueError("torch.distributed doesn't know this group; it may have been destroyed") from None


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def backends_being_created() -> dict[str, str]:
    """By device. PyTorch doesn't tell a backend's creator of the others, so they are read from its caller."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_new_process_group_helper":
            return dict(frame.f_locals["backend_config"].get_device_backend_map())
    return {}


def gloo_options(device: object, timeout: datetime.timedelta) -> Any:
    """For a group with one device and one thread."""
    kind: Any = dist.ProcessGroupGloo
    options = kind._Options()
    options._devices, options._threads, options._timeout = [device], 1, timeout
    return options


def nccl_options(timeout: datetime.timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout, options.config.blocking = timeout, 1
    return options


def nccl_communicator(backend: Any) -> int:
    """NCCL's own handle, for the current device."""
    return int(backend._comm_ptr())


def coalesced(backend: Any, post: Callable[[], None]) -> Any:
    """The one piece of work for all the sends and receives that `post` makes on a backend."""
    backend._start_coalescing()
    post()
    return backend._end_coalescing()


def grouped_mm(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """A peer in the benchmarks."""
    return torch._grouped_mm(a, b, ends)


def symmetric_memory() -> Any:
    """A peer in the benchmarks."""
    from torch.distributed import _symmetric_memory

    return _symmetric_memory


def ddp_being_built() -> Any:
    """The DistributedDataParallel whose constructor is listing its parameters, before it overwrites any; or None."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_qualname == "DistributedDataParallel.__init__" and hasattr(frame.f_locals["self"], "module"):
            return frame.f_locals["self"]
    return None


def hide_from_ddp(model: torch.nn.Module, names: list[str]) -> None:
    hidden = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
    # For a parameter of the model itself, DDP looks in one place for "name" and in another for ".name".
    hidden += [f".{name}" for name in names if "." not in name]
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, hidden)


def is_called_by_load_planner() -> bool:
    """Whether the caller was called by `torch.distributed.checkpoint`, to compare a tensor with the saved one."""
    return _callers_caller() == "create_default_local_load_plan"


def is_called_by_flight_recorder() -> bool:
    """Whether the caller was called by PyTorch 2.16, to see if a new group has a C++ backend that it can record."""
    return _callers_caller() == "_maybe_attach_flight_recorder"


def _callers_caller() -> str:
    frame: Any = inspect.currentframe()
    return str(frame.f_back.f_back.f_back.f_code.co_name)
