"""Everything that crossrank uses of Numba beyond `numba.extending`. `test_private.py` checks each.

`cpu/native.py` also relies on how Numba's compiled functions take their arguments, which `test_tape.py` checks.
"""

import functools
import pickle
from collections.abc import Callable
from typing import Any

from numba.core import cgutils as cgutils
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher as Dispatcher
from numba.core.registry import cpu_target
from numba.core.serialize import dumps

# For a function that only other machine code calls, through its address.
C_CALLABLE = {"no_cfunc_wrapper": False, "no_cpython_wrapper": True, "_nrt": False}


@functools.cache
def cpu_features() -> frozenset[str]:
    """LLVM's names for what the code is compiled for, such as `+avx2`."""
    return frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))


def address_of(dispatcher: Any, signature: tuple[Any, ...], *, as_c_function: bool = False) -> int:
    """Compiles the function for these argument types, if need be."""
    dispatcher.compile(signature)
    result = dispatcher.overloads[signature]
    name = result.fndesc.llvm_cfunc_wrapper_name if as_c_function else result.fndesc.llvm_func_name
    return int(result.library.get_pointer_to_function(name))


def return_type(dispatcher: Any, signature: tuple[Any, ...]) -> Any:
    """None unless the function has been compiled for these argument types."""
    result = dispatcher.overloads.get(signature)
    return None if result is None else result.signature.return_type


class StoredCode:
    """Stands in for a dispatcher's own cache, and keeps its machine code as bytes, under a key for each signature."""

    cache_path = None  # which a dispatcher's `stats` report

    def __init__(self, name: str, read: Callable[[str], bytes], write: Callable[[str, bytes], None]) -> None:
        self._name, self._read, self._write = name, read, write

    def serve(self, dispatcher: Any) -> None:
        dispatcher._cache = self

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        try:
            payload = pickle.loads(self._read(_key(signature, context.codegen())))
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        return CompileResult._rebuild(context, *payload)

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            raise TypeError(f"{self._name} holds an address of this process, so it can't be cached")
        self._write(_key(signature, result.codegen), dumps(result._reduce()))


def _key(signature: Any, codegen: Any) -> str:
    return repr((str(signature), codegen.magic_tuple()))
