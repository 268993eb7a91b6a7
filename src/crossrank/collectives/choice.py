"""Which algorithm serves a message of a given size. The answer depends only on what all ranks agree on.

The thresholds for cores, and for ranks on one GPU, are measured by `crossrank bench collectives --only algorithms`.
Those between GPUs are derived below, and `crossrank doctor --tune` measures better ones for a machine.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from crossrank.runtime.connect.interconnect import Interconnect
from crossrank.runtime.cuda import layout

if TYPE_CHECKING:
    from crossrank.runtime.cuda.link import CudaLink

ALGORITHMS = ("allpair_packet", "nvls_packet", "packet", "fullmesh", "rsag_zero_copy")
NEVER = 1 << 40

# What a link could have carried while one store crosses it: 1.5 us at 300 GB/s, and 2 us at 20 GB/s.
_HOP_BYTES = {Interconnect.NVLINK: 450_000, Interconnect.PCIE: 40_000}


@dataclass(frozen=True)
class Thresholds:
    """Sizes in bytes above which a call changes its method. The setting CROSSRANK_<FIELD>_BYTES replaces each."""

    one_shot: int  # all-reduce leaves `allpair_packet`
    packet: int  # all-reduce leaves packets altogether
    fused_packet: int  # the same for a fused product or norm
    ring: int  # of one rank's rows: `all_gather_matmul` passes them round a ring
    relay: int  # broadcast and reduce take two steps


def on_cpu(nbytes: int, size: int, is_fp8: bool) -> str:
    """Between cores a signal costs no more than a packet, so the one shot, `allpair`, stages raw data.

    In one shot every rank reduces everything, which for FP8 soon costs more than the second shot.
    """
    return "allpair" if nbytes * (size - 1) <= (4 << 10 if is_fp8 else 32 << 10) else "rsag_zero_copy"


def on_cuda(nbytes: int, link: "CudaLink") -> str:
    limits = thresholds(link)
    if nbytes <= limits.one_shot:
        return "allpair_packet"
    if nbytes <= limits.packet:
        return "packet"
    return "fullmesh" if link.interconnect is Interconnect.PCIE else "rsag_zero_copy"  # reads over PCIe are slow


def thresholds(link: "CudaLink") -> Thresholds:
    chosen = {name.removesuffix("_BYTES").lower(): value for name, value in link.threshold_settings.items()}
    return replace(default_thresholds(link.interconnect, link.size), **chosen)


def default_thresholds(interconnect: Interconnect, size: int) -> Thresholds:
    """Each lies where two methods cost the same: their hops, plus the bytes on the busiest link.

    For n bytes on p ranks, with packets twice their payload, and three hops for a signal behind data:

        allpair_packet  1 hop   2n (p - 1)              one step to or from a root   3 hops  n (p - 1)
        packet          2 hops  4n (p - 1) / p          relayed, in two launches     8 hops  n + n (p - 2) / (p - 1)
        staged          6 hops  2n (p - 1) / p

    A ring hides the crossing of a rank's rows, but takes a launch and a signal, 4 hops, for each.
    """
    if interconnect is Interconnect.SAME_GPU:
        one_shot = int((384 << 10) / max(size - 1, 1.5))
        return Thresholds(one_shot, 512 << 10 if size <= 4 else 256 << 10, NEVER, NEVER, NEVER)
    hop, peers = _HOP_BYTES[interconnect], size - 1
    beats_staged = 5 * hop * size // (2 * peers**2)
    beats_packet = hop * size // (2 * peers * (size - 2)) if size > 2 else NEVER
    # A message that overflows the packets' scratch takes several launches, which the hops don't count.
    one_shot = min(beats_packet, beats_staged, layout.PACKET_BYTES // 2 // size)
    packet = min(2 * hop * size // peers, layout.PACKET_BYTES // 4)
    relay = 5 * hop * peers // (size - 2) ** 2 if size > 2 else NEVER
    return Thresholds(one_shot, packet, beats_staged, 4 * hop, relay)
