"""Settings from the environment. Each is CROSSRANK_X; if NCCL has it too, NCCL_X counts where ours is unset.

A bad value of ours raises. NCCL's variables may have been set for NCCL alone, in any version, so theirs never do.
"""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Iterator

_ALSO_NCCL = "DEBUG DEBUG_FILE DEBUG_SUBSYS NET_DISABLE_INTRA P2P_DISABLE P2P_LEVEL SHM_DISABLE SOCKET_IFNAME".split()
THRESHOLDS = ("ONE_SHOT_BYTES", "PACKET_BYTES", "FUSED_PACKET_BYTES", "RING_BYTES", "RELAY_BYTES")
_ONLY_OURS = ["HOSTID", "MAX_BLOCKS", "MAX_SHARED_MEMORY", *THRESHOLDS]
_FLAGS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def lookup(name: str) -> tuple[str, str]:
    """The variable that decides a setting, and its value, which is empty if it is unset."""
    for prefix in ("CROSSRANK_", "NCCL_") if name in _ALSO_NCCL else ("CROSSRANK_",):
        if value := os.environ.get(prefix + name, "").strip():
            return prefix + name, value
    return f"CROSSRANK_{name}", ""


def is_ours(variable: str) -> bool:
    return variable.startswith("CROSSRANK_")


def reject(variable: str, problem: str, instead: str) -> None:
    """Raise for a variable of ours. For one of NCCL's, warn once of what happens `instead`."""
    if is_ours(variable):
        raise ValueError(problem) from None
    _warn_once(f"{problem}; {instead}")


def flag(name: str) -> str | None:
    """`VARIABLE=value` if the setting is on, else None."""
    variable, value = lookup(name)
    if (on := _FLAGS.get(value.lower() or "0")) is None:
        # NCCL reads the value with C's strtol, which takes a prefix in any base, and compares it with 1.
        on = not is_ours(variable) and bool(re.match(r"\+?(0x0*1(?![\da-f])|0+1(?![0-7])|1(?!\d))", value.lower()))
        if not on:
            reject(variable, f"{variable} must be 0 or 1, not {value!r}", "it counts as 0, as in NCCL")
    return f"{variable}={value}" if on else None


def integer(name: str, default: int, most: int) -> int:
    variable, value = lookup(name)
    if value and not (value.isdecimal() and 1 <= int(value) <= most):
        raise ValueError(f"{variable} must be a whole number from 1 to {most}, not {value!r}")
    return int(value or default)


def in_force() -> list[tuple[str, str]]:
    """The variables that decide a setting, with their values."""
    return [found for found in map(lookup, _ALSO_NCCL + _ONLY_OURS) if found[1]]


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


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("crossrank").warning("%s", message)
