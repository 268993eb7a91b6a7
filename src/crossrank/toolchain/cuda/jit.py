"""What Triton kernels are written with: device functions that the interpreter runs too, and records of arguments."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from crossrank.toolchain import target, triton_private
from crossrank.toolchain.cuda import cache

cache.install()
INTERPRETED = tl.constexpr(target.INTERPRETED)
if target.INTERPRETED:
    triton_private.mend_interpreter()


def device_function(function):
    """`triton.jit` for a function that only kernels call. The interpreter is slow to enter a jitted one."""
    return function if target.INTERPRETED else triton.jit(function)


class Constants:
    """The base of a frozen dataclass, with `repr=False`, that a kernel takes as one `tl.constexpr`, named F.

    In a kernel its fields are plain Python values, which `tl.static_range` and a shape for `tl.zeros` can't hold.
    """

    def __repr__(self) -> str:
        """Triton keys its disk cache by this text, so the derived constants are part of it."""
        return "_".join(str(getattr(self, name)) for name in dir(self) if not name.startswith("_"))


class Strided(NamedTuple):
    """A tensor, which a kernel sees as a pointer, with its strides. Both are None for one that is absent.

    Triton specialises every number in a record, so arguments under `do_not_specialize` stay outside records.
    """

    ptr: Any
    strides: Any

    @staticmethod
    def of(tensor: Any) -> "Strided":
        return Strided(tensor, None if tensor is None else tensor.stride())
