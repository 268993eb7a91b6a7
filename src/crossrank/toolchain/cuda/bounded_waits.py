"""A deadline for every wait of a Gluon kernel on a barrier in shared memory.

Such a wait depends only on its own program, so only a fault of the kernel or the compiler can leave it unsatisfied. It
then traps after 9 to 13 seconds, and the caller gets a CUDA error. Gluon has no such wait, so the PTX is edited.
"""

import re
import threading
from collections.abc import Callable
from typing import Any

from triton import knobs

from crossrank.toolchain.gluon_private import GluonJITFunction

_GAP = r"(?:\s*\.loc.*)*\s*"  # which may name source lines
_WAIT = re.compile(rf"waitLoop:{_GAP}(mbarrier\.try_wait\S* complete, [^;]*;){_GAP}@!complete bra\.uni waitLoop;")
# The timer's upper half counts units of 4.3 s, and isn't read if the first try succeeds.
_BOUNDED = r""".reg .u32 began, waited;
    \1
    @complete bra.uni waitEnd;
    mov.u32 began, %globaltimer_hi;
    waitLoop:
    \1
    @complete bra.uni waitEnd;
    mov.u32 waited, %globaltimer_hi;
    sub.u32 waited, waited, began;
    setp.lt.u32 complete, waited, 3;
    @complete bra.uni waitLoop;
    trap;
    waitEnd:"""
_compiling = threading.Lock()


def bounded_jit(**options: Any) -> Callable[[Callable[..., None]], Any]:
    """In place of `gluon.jit`, on the function that is launched."""
    return lambda function: _Kernel(function, **options)


def _bound_waits(ptx: str) -> str:
    bounded, count = _WAIT.subn(_BOUNDED, ptx)
    if count != ptx.count("mbarrier.try_wait"):
        raise RuntimeError("this version of Triton waits on barriers in a way that crossrank can't put a limit on")
    return bounded


class _Kernel(GluonJITFunction):
    compile: Callable[..., Any]

    def create_binder(self) -> Any:
        result, compile = super().create_binder(), self.compile
        self.compile = lambda *args, **options: _with_hook(lambda: compile(*args, **options))
        return result


def _with_hook(compile: Callable[[], Any]) -> Any:
    with _compiling:
        before, knobs.runtime.add_stages_inspection_hook = knobs.runtime.add_stages_inspection_hook, _edit_stages
        try:
            return compile()
        finally:
            knobs.runtime.add_stages_inspection_hook = before


def _edit_stages(backend: Any = None, stages: Any = None, *_: Any) -> tuple[str, str]:
    """Triton also calls this without arguments, for the keys of its caches."""
    if stages is not None:
        make_ptx = stages["ptx"]
        stages["ptx"] = lambda *args: _bound_waits(make_ptx(*args))
    return _BOUNDED, "bounded"
