"""Checks on a collective's tensors, and dense stand-ins for strided ones. A refused call has sent nothing."""

import torch

from crossrank.checks import check_memory
from crossrank.collectives.calls import Plan
from crossrank.runtime.group import Group
from crossrank.toolchain.operators import warn_of_gradient


def check_group(group: Group) -> None:
    if not isinstance(group, Group):
        raise TypeError(f"group must be a crossrank Group, not {type(group).__name__}")


def check_tensor(name: str, tensor: torch.Tensor | None, group: Group) -> torch.Tensor:
    check_group(group)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.device != group.device:
        raise ValueError(f"{name} is on {tensor.device}, but the group is on {group.device}")
    check_memory(name, tensor)
    if tensor.requires_grad and torch.is_grad_enabled():
        warn_of_gradient(name)
    return tensor


def output(out: torch.Tensor | None, shape: tuple[int, ...], like: torch.Tensor, group: Group) -> torch.Tensor:
    """A new output, or the caller's if it fits."""
    if out is None:
        return like.new_empty(shape)
    check_tensor("out", out, group)
    if out.dtype != like.dtype:
        raise TypeError(f"out must be {like.dtype}, not {out.dtype}")
    if out.shape != shape:
        raise ValueError(f"out must have shape {list(shape)}, not {list(out.shape)}")
    return out


def rows_each(name: str, tensor: torch.Tensor, group: Group) -> int:
    if tensor.dim() == 0 or tensor.shape[0] % group.size:
        raise ValueError(f"{name}'s shape {list(tensor.shape)} can't be split by rows among {group.size} ranks")
    return tensor.shape[0] // group.size


def describe(tensor: torch.Tensor, shape: object = None) -> str:
    return f"{type_name(tensor.dtype)}{list(tensor.shape) if shape is None else shape}"


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def run(plan: Plan, x: torch.Tensor, out: torch.Tensor, in_place_at: int | None = None) -> bool:
    """Run a plan on tensors of any strides that may overlap in any way. Returns whether it needed no copy of them.

    The kernels themselves can take one overlap: `out` starting `in_place_at` bytes after `x`.
    """
    src = x if _is_plain(x) else _dense_copy(x)
    if _is_plain(out):
        distance = out.data_ptr() - src.data_ptr()
        overlaps = distance != in_place_at and -out.nbytes < distance < src.nbytes
        plan(_dense_copy(src) if overlaps else src, out)
        return src is x and not overlaps
    if out.numel() and _overlaps_itself(out):
        raise ValueError(f"the output, with strides {list(out.stride())}, holds an element in more than one place")
    dst = src if x is out and in_place_at == 0 else torch.empty(out.shape, dtype=out.dtype, device=out.device)
    plan(src, dst)
    with torch.inference_mode(out.is_inference()):
        out.detach().copy_(dst)
    return False


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    """Nearly every view's strides are nested. Only for the others must the places be counted."""
    steps = sorted((stride, size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
    span, nested = 1, True
    for stride, size in steps:
        nested &= stride >= span
        span += stride * (size - 1)
    if nested or span < tensor.numel():
        return not nested
    places = torch.arange(span, device="cpu").as_strided(tensor.shape, tensor.stride())
    return len(places.unique()) < tensor.numel()
