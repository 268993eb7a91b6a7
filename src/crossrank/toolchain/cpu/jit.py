"""Numba compilation with a disk cache that follows imports and that ranks can fill at the same time.

Numba's own cache looks at the defining file alone, so it misses an edit to an imported intrinsic, and two processes
that save different signatures at once can leave its index pointing at the wrong code.
"""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from crossrank.toolchain.cache import cache_folder, compile_lock, digest
from crossrank.toolchain.numba_private import StoredCode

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
    files = _Files(function)
    StoredCode(files.name, files.read, files.write).serve(dispatcher)
    compile_unlocked = dispatcher.compile

    def compile_once(signature: Any) -> Any:
        with compile_lock(files.name):
            return compile_unlocked(signature)

    dispatcher.compile = compile_once
    return dispatcher


class _Files:
    """One file for each function, source version, signature and processor. Without a writable folder there are none."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = f"{function.__module__}.{function.__qualname__}".replace("<locals>.", "")
        self._source = Path(function.__code__.co_filename).resolve()

    def read(self, key: str) -> bytes:
        """Damaged machine code would load and then crash, so it counts as absent."""
        checksum, _, code = self._file(key).read_bytes().partition(b"\n")
        if checksum != digest(code).encode():
            raise FileNotFoundError(self._file(key))
        return code

    def write(self, key: str, code: bytes) -> None:
        file = self._file(key)
        partial = file.with_name(f"{file.name}.{os.getpid()}")
        with contextlib.suppress(OSError):
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            partial.write_bytes(digest(code).encode() + b"\n" + code)
            partial.replace(file)

    def _file(self, key: str) -> Path:
        folder = cache_folder() / f"numba-{numba.__version__}-{sys.implementation.cache_tag}"
        return folder / f"{self.name}-{digest((_source_digest(self._source) + key).encode())}"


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
