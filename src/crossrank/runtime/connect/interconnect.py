"""What joins two GPUs of one host: the path as NCCL names it, and the kind of interconnect that it amounts to."""

import contextlib
import enum
from typing import Any

from crossrank.runtime import settings

# From near to far. NCCL's other names stand for the nearest path here that they allow.
PATHS = ("LOC", "NVL", "PIX", "PXB", "PHB", "SYS")
_ALIASES = {"NVB": "NVL", "C2C": "NVL", "P2C": "PXB", "PXN": "PXB"}
_BY_NUMBER = ("LOC", "PIX", "PXB", "PHB", "SYS")  # NCCL's old numbering; a larger number means the last


class Interconnect(enum.IntEnum):
    """From fast to slow."""

    SAME_GPU = 0
    NVLINK = 1
    PCIE = 2

    @classmethod
    def of_path(cls, path: str) -> "Interconnect":
        return {"LOC": cls.SAME_GPU, "NVL": cls.NVLINK}.get(path, cls.PCIE)

    def __str__(self) -> str:
        return ("the same GPU", "NVLink", "PCIe")[self]


def farthest_for_p2p() -> tuple[str, str]:
    """The longest path that P2P_LEVEL allows, and the setting as `VARIABLE=value`."""
    variable, value = settings.lookup("P2P_LEVEL")
    name = _BY_NUMBER[min(int(value), len(_BY_NUMBER) - 1)] if value.isdecimal() else value.upper() or PATHS[-1]
    if (path := _ALIASES.get(name, name)) not in PATHS:
        settings.reject(variable, f"{variable} must be one of {', '.join(PATHS)}, not {value!r}", "it is ignored")
        path = PATHS[-1]
    return path, f"{variable}={value}"


def paths_from(gpu: str, others: list[str]) -> list[str | None]:
    """The path to each of some other GPUs, all named by UUID. None where NVML can't tell, as in some containers."""
    import pynvml

    paths: list[str | None] = [None] * len(others)
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for i, other in enumerate(others):
                with contextlib.suppress(pynvml.NVMLError):
                    paths[i] = _path(pynvml, _handle(pynvml, gpu), _handle(pynvml, other))
        finally:
            pynvml.nvmlShutdown()
    return paths


def _handle(nvml: Any, gpu: str) -> Any:
    return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu}")


def _path(nvml: Any, first: Any, second: Any) -> str:
    with contextlib.suppress(nvml.NVMLError):  # a card without NVLink may not know the question
        if nvml.nvmlDeviceGetP2PStatus(first, second, nvml.NVML_P2P_CAPS_INDEX_NVLINK) == nvml.NVML_P2P_STATUS_OK:
            return "NVL"
    ancestor = nvml.nvmlDeviceGetTopologyCommonAncestor(first, second)
    bounds = {"PIX": nvml.NVML_TOPOLOGY_SINGLE, "PXB": nvml.NVML_TOPOLOGY_MULTIPLE, "PHB": nvml.NVML_TOPOLOGY_NODE}
    return next((path for path, bound in bounds.items() if ancestor <= bound), "SYS")
