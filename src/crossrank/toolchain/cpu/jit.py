"""Numba compilation with a disk cache that follows imports and that ranks can fill at the same time.

Numba's own cache looks at the defining file alone, so it misses an edit to an imported intrinsic, and two processes
that save different signatures at once can leave its index pointing at the wrong code.
"""

import contextlib
import functools
import os
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from crossrank.toolchain.cache import cache_folder, compile_lock, digest

_PACKAGE = Path(__file__).resolve().parents[2]
_IMPORT = re.compile(r"^from crossrank([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def jit(function: Callable[..., Any] | None = None, /, *, variant: object = None, **options: Any) -> Any:
    """`numba.njit` without the GIL or division checks, cached on disk.

    A function made by a factory passes `variant`, a value whose repr tells it from its siblings.
    """
    if function is None:
        return functools.partial(jit, variant=variant, **options)
    if variant is not None:
        # Siblings compiled in different processes would otherwise share one symbol name.
        function.__qualname__ += "_" + digest(repr(variant).encode())
    dispatcher = numba.njit(function, **{"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, **options})
    cache = dispatcher._cache = _DiskCache(function)
    compile_unlocked = dispatcher.compile

    def compile_once(signature: Any) -> Any:
        with compile_lock(cache.name):
            return compile_unlocked(signature)

    dispatcher.compile = compile_once
    return dispatcher


class _DiskCache:
    """One file for each function, source version, signature and processor. Without a writable folder it is empty."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = f"{function.__module__}.{function.__qualname__}".replace("<locals>.", "")
        self._source = Path(function.__code__.co_filename).resolve()

    @property
    def cache_path(self) -> Path:
        return cache_folder() / f"numba-{numba.__version__}-{sys.implementation.cache_tag}"

    def _file(self, signature: Any, codegen: Any) -> Path:
        key = repr((_source_digest(self._source), str(signature), codegen.magic_tuple()))
        return self.cache_path / f"{self.name}-{digest(key.encode())}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        try:
            payload = pickle.loads(self._file(signature, context.codegen()).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        return CompileResult._rebuild(context, *payload)

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            raise TypeError(f"{self.name} holds an address of this process, so it can't be cached")
        file = self._file(signature, result.codegen)
        partial = file.with_name(f"{file.name}.{os.getpid()}")
        with contextlib.suppress(OSError):
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            partial.write_bytes(dumps(result._reduce()))
            partial.replace(file)


@functools.cache
def _source_digest(source: Path) -> str:
    """A digest of a file and of all that it imports from this package, directly or not."""
    files, pending = set(), [source]
    while pending:
        if (file := pending.pop()) not in files:
            files.add(file)
            pending.extend(_imported_files(file))
    return digest(b"".join(sorted(file.read_bytes() for file in files)))


@functools.cache
def _imported_files(file: Path) -> list[Path]:
    found = []
    for module, names in _IMPORT.findall(file.read_text()):
        base = _PACKAGE.joinpath(*module.split("."))
        for name in re.findall(r"\w+", re.sub(r"#.*| as \w+", "", names)):
            choices = base / f"{name}.py", base / name / "__init__.py", base.with_suffix(".py"), base / "__init__.py"
            found.append(next(choice for choice in choices if choice.is_file()))
    return found
