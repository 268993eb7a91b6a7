"""Send and receive. Messages between two ranks arrive in order, whatever collectives are called meanwhile."""

from torch import Tensor
from torch.compiler import is_compiling

from crossrank.collectives import plans, repeats, tensors
from crossrank.collectives.calls import Message, Transfer
from crossrank.runtime.group import Group, open_groups
from crossrank.toolchain.operators import operator


def send(x: Tensor, group: Group, dst: int) -> Tensor:
    """Send `x` to a rank that receives the same dtype and shape. A large message waits for its receiver."""
    if repeats.ran(group, ("send", dst), x, None):
        return x
    tensors.check_tensor("x", x, group)
    _transfer(x, None, group, _another_rank("dst", dst, group), None)
    return x


def recv(x: Tensor, group: Group, src: int) -> Tensor:
    """Fill `x` with the next message from a rank."""
    if repeats.ran(group, ("recv", src), None, x):
        return x
    tensors.check_tensor("x", x, group)
    _transfer(None, x, group, None, _another_rank("src", src, group))
    return x


def sendrecv(x: Tensor, out: Tensor, group: Group, dst: int, src: int) -> Tensor:
    """Send `x` and receive `out` at once, so that a ring can't deadlock. `dst` and `src` may both be this rank."""
    if repeats.ran(group, ("sendrecv", dst, src), x, out):
        return out
    tensors.check_tensor("x", x, group)
    tensors.check_tensor("out", out, group)
    dst, src = group.internals.check_rank("dst", dst), group.internals.check_rank("src", src)
    if dst == src == group.rank:
        tensors.output(out, x.shape, x, group)
    else:
        dst, src = _another_rank("dst", dst, group), _another_rank("src", src, group)
    _transfer(x, out, group, dst, src)
    return out


def _another_rank(name: str, rank: int, group: Group) -> int:
    if (rank := group.internals.check_rank(name, rank)) == group.rank:
        raise ValueError(f"{name} is this rank, {rank}, which can only sendrecv to and from itself at once")
    return rank


def _transfer(x: Tensor | None, out: Tensor | None, group: Group, dst: int | None, src: int | None) -> None:
    if is_compiling():
        return _transfer_op(x, out, group.internals.order, group.internals.handle, dst, src)
    sent, got = group.internals.nothing if x is None else x, group.internals.nothing if out is None else out
    if (
        plan := group.internals.plans.get(key := ("transfer", sent.shape, sent.dtype, dst, got.shape, got.dtype, src))
    ) is None:
        plan = plans.prepare(group, key, Transfer(got.dtype, _message(sent, dst), _message(got, src)))
    options = ("send", dst) if src is None else ("recv", src) if dst is None else ("sendrecv", dst, src)
    repeats.run(group, options, plan, x, out)


def _message(tensor: Tensor, peer: int | None) -> Message | None:
    return None if peer is None else Message(peer, f"send/recv({tensors.describe(tensor)})", tensor.nbytes)


def _compiled_transfer(
    x: Tensor | None, out: Tensor | None, order: Tensor, group: int, dst: int | None, src: int | None
) -> None:
    _transfer(x, out, open_groups[group], dst, src)


_transfer_op = operator(_compiled_transfer, ("out", "order"))
