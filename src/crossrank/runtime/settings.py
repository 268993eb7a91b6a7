"""Settings from the environment. Each is CROSSRANK_X; if NCCL has it too, NCCL_X counts where ours is unset."""

import contextlib
import os
from collections.abc import Iterator

_ALSO_NCCL = {
    "P2P_DISABLE",
    "P2P_LEVEL",
    "SHM_DISABLE",
    "NET_DISABLE_INTRA",
    "SOCKET_IFNAME",
    "DEBUG",
    "DEBUG_SUBSYS",
    "DEBUG_FILE",
}
_FLAGS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def lookup(name: str) -> tuple[str, str]:
    """The variable that decides a setting, and its value, which is empty if it is unset."""
    for prefix in ("CROSSRANK_", "NCCL_") if name in _ALSO_NCCL else ("CROSSRANK_",):
        if value := os.environ.get(prefix + name, "").strip():
            return prefix + name, value
    return f"CROSSRANK_{name}", ""


def flag(name: str) -> str | None:
    """`VARIABLE=value` if the setting is on, else None."""
    variable, value = lookup(name)
    if value and value.lower() not in _FLAGS:
        raise ValueError(f"{variable} must be 0 or 1, not {value!r}")
    return f"{variable}={value}" if _FLAGS.get(value.lower()) else None


def integer(name: str, default: int, most: int) -> int:
    variable, value = lookup(name)
    if value and not (value.isdecimal() and 1 <= int(value) <= most):
        raise ValueError(f"{variable} must be a whole number from 1 to {most}, not {value!r}")
    return int(value or default)


def in_force() -> list[tuple[str, str]]:
    """The variables that decide a setting, with their values."""
    return [found for found in map(lookup, [*sorted(_ALSO_NCCL), "HOSTID", "MAX_BLOCKS"]) if found[1]]


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
