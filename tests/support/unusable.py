"""Tensors that look like a given one, but whose values a kernel can't read at their address."""

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only


class Wrapper(torch.Tensor):
    """Like a DTensor: a subclass around another tensor."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(Wrapper, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return function(*args, **kwargs)


def _with_storage(x, offset, num_bytes):
    base = x.new_zeros(offset + x.numel())
    view = base[offset:].view(x.shape)
    base.untyped_storage().resize_(num_bytes)
    return view


def _escaped_from_vmap(x):
    leaked = []
    torch.vmap(lambda row: leaked.append(row) or row)(x[None])
    return leaked[0]


KINDS = {
    "meta": lambda x: x.to("meta"),
    "freed": lambda x: _with_storage(x, 0, 0),
    "a view of a freed one": lambda x: _with_storage(x, 4096, 0),
    "shrunk": lambda x: _with_storage(x, 1 << 16, 64),
    "wrapper": Wrapper,
    "fake": lambda x: FakeTensorMode().from_tensor(x),
    "sparse": lambda x: x.to_sparse(),
    "compressed": lambda x: x.reshape(1, -1).to_sparse_csr(),
    "nested": lambda x: torch.nested.as_nested_tensor(x[None]),
    "batched": _escaped_from_vmap,
    "zero": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device),
    "a list": lambda x: x.tolist(),
}


def negated(x):
    """The same values, which PyTorch negates as it reads them."""
    return torch._neg_view(-x)
