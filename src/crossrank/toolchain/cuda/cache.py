"""Checksums for this package's kernels in Triton's disk cache, which by itself loads whatever it finds there."""

from pathlib import Path

from crossrank.toolchain import triton_private
from crossrank.toolchain.cache import digest

_PACKAGE = str(Path(__file__).parents[2]).encode()


class _CheckedCache(triton_private.FileCacheManager):
    """Other programs' kernels get no checksum, and are served as before."""

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        contents = _read(group)
        if _PACKAGE in contents:  # as the place of its source
            self.put(digest(contents).encode(), f"{filename}.checksum")
        return str(super().put_group(filename, group))

    def get_group(self, filename: str) -> dict[str, str] | None:
        try:
            group: dict[str, str] | None = super().get_group(filename)
            if group and (checksum := self.get_file(f"{filename}.checksum")):
                return group if Path(checksum).read_bytes() == digest(_read(group)).encode() else None
        except (OSError, ValueError):
            return None
        return group


def _read(group: dict[str, str]) -> bytes:
    return b"".join(Path(group[name]).read_bytes() for name in sorted(group))


def install() -> None:
    triton_private.set_default_cache_manager(_CheckedCache)
