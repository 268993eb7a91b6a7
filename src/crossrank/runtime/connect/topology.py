"""Chooses a transport for each pair of ranks, and from that the islands. Every rank works out the same answer."""

import itertools
import os
import socket
from dataclasses import asdict, dataclass, field

import torch

from crossrank.errors import MismatchError, NoTransportError
from crossrank.runtime import settings
from crossrank.runtime.connect import interconnect
from crossrank.runtime.connect.control import Control
from crossrank.runtime.connect.interconnect import PATHS, Interconnect
from crossrank.runtime.connect.mesh import SET_UP
from crossrank.runtime.resources import limits
from crossrank.toolchain.cuda.cards import limits_of

TRANSPORTS = ("P2P", "SHM", "NET")

# By GPU, the most ranks that a group of this process has had on it. A subgroup still shares it with the rest.
most_sharers: dict[str, int] = {}


@dataclass
class Card:
    """What a rank tells the others about itself."""

    device: str
    disabled: dict[str, str | None]  # by transport, the setting that rules it out
    cores: list[int]
    max_blocks: int
    thresholds: dict[str, int]  # those of settings.THRESHOLDS that are set
    p2p_level: tuple[str, str]  # the longest path on which it uses P2P, and the setting that says so
    gpu: str = ""  # its UUID
    nccl_host: str = ""  # NCCL takes ranks with different NCCL_HOSTIDs for different hosts
    gpu_index: int = 0
    multiprocessors: int = 0
    shared_memory: int = 0
    most_sharers: int = 1
    neighbours: list[int] = field(default_factory=list)  # ranks that it reached by a Unix socket
    quotas: dict[str, float] = field(default_factory=limits.cpu_quotas)

    @classmethod
    def of_this_process(cls, device: torch.device) -> "Card":
        names = {"P2P": "P2P_DISABLE", "SHM": "SHM_DISABLE", "NET": "NET_DISABLE_INTRA"}
        disabled = {transport: settings.flag(name) for transport, name in names.items()}
        level = interconnect.farthest_for_p2p()
        if level[0] == "LOC":  # as in NCCL, it rules out P2P altogether
            disabled["P2P"] = disabled["P2P"] or level[1]
        thresholds = {name: value for name in settings.THRESHOLDS if (value := settings.integer(name, 0, 1 << 40))}
        cores, gpu = sorted(os.sched_getaffinity(0)), limits_of(device)
        card = cls(device.type, disabled, cores, settings.integer("MAX_BLOCKS", 64, 256), thresholds, level)
        card.multiprocessors, card.shared_memory = gpu.multiprocessors, gpu.shared_memory
        if device.type == "cuda":
            card.gpu, card.gpu_index = str(torch.cuda.get_device_properties(device).uuid), device.index
            card.most_sharers = most_sharers.get(card.gpu, 1)
            card.nccl_host = os.environ.get("NCCL_HOSTID", "")
        return card


def host_identity() -> str:
    return settings.lookup("HOSTID")[1].lower() or socket.gethostname()


class Topology:
    def __init__(self, control: Control, card: Card) -> None:
        card.neighbours = [peer for peer, link in control.sockets.items() if link.family == socket.AF_UNIX]
        self.cards = [Card(**fields) for fields in control.gather(asdict(card), SET_UP)]
        if len({card.device for card in self.cards}) > 1:
            raise MismatchError({rank: f"init(device={card.device!r})" for rank, card in enumerate(self.cards)})
        self.on_gpus = card.device == "cuda"
        self.p2p_faults: dict[int, str] = {}  # by an island's first rank, why it can't use P2P after all
        self._paths = self._find_paths(control)
        self.hosts: list[list[int]] = []
        self.islands: list[list[int]] = []
        for rank in range(control.size):
            host = next((h for h in self.hosts if all(self._same_host(rank, peer) for peer in h)), None)
            self.hosts.append([rank]) if host is None else host.append(rank)
            island = next((i for i in self.islands if self._can_share([*i, rank])), None)
            self.islands.append([rank]) if island is None else island.append(rank)
        for src, dst in itertools.combinations(range(control.size), 2):
            self.transport(src, dst)

    def island_of(self, rank: int) -> list[int]:
        return next(island for island in self.islands if rank in island)

    def num_gpus(self) -> int:
        return len({card.gpu for card in self.cards if card.gpu})

    def shares_a_gpu(self) -> bool:
        """Whether any two ranks are on one GPU."""
        return self.on_gpus and self.num_gpus() < len(self.cards)

    def path(self, src: int, dst: int) -> str:
        """One of PATHS, between the GPUs of two ranks of one host. One that neither rank could learn counts as SYS."""
        if self.cards[src].gpu == self.cards[dst].gpu:
            return "LOC"
        return self._paths.get((src, dst)) or self._paths.get((dst, src)) or "SYS"

    def interconnect(self, island: list[int]) -> Interconnect:
        """The slowest that an island's kernels cross. They reach host memory over PCIe."""
        if self.on_gpus and self.why_not_p2p(island):
            return Interconnect.PCIE
        return max(Interconnect.of_path(self.path(src, dst)) for src in island for dst in island)

    def has_distinct_gpus(self) -> bool:
        return all(card.gpu for card in self.cards) and len({(c.gpu, c.nccl_host) for c in self.cards}) == len(
            self.cards
        )

    def label(self, rank: int) -> str:
        """A rank and its GPU's index, as log lines show them."""
        return f"{rank}[{self.cards[rank].gpu_index}]"

    def transport(self, src: int, dst: int) -> str:
        ruled_out = self.ruled_out(src, dst)
        for transport in TRANSPORTS:
            if transport not in ruled_out:
                return transport
        reasons = "".join(f"\n  {transport}: {reason}" for transport, reason in ruled_out.items())
        raise NoTransportError(f"No transport found for rank {src} -> rank {dst}{reasons}")

    def ruled_out(self, src: int, dst: int) -> dict[str, str]:
        """Each transport that two ranks can't use, with the reason."""
        if src == dst:
            return {}
        if not self._same_host(src, dst):
            return dict.fromkeys(("P2P", "SHM"), "the ranks are on different hosts")
        reasons = {t: reason for t in TRANSPORTS if (reason := self._disabled(t, [src, dst]))}
        island = self.island_of(src)
        if dst not in island:
            return dict.fromkeys(("P2P", "SHM"), "no kind of memory suits all the ranks of both islands") | reasons
        if self.on_gpus and (reason := self.why_not_p2p(island)):
            reasons.setdefault("P2P", reason)
            if reason := self._disabled("SHM", island):
                reasons.setdefault("SHM", reason)
            reasons.setdefault("NET", "set CROSSRANK_P2P_DISABLE=1 as well to use the network within a host")
        return reasons

    def why_not_p2p(self, island: list[int]) -> str | None:
        """An island's GPU scratch is all in device memory or all in host memory."""
        return (self._disabled("P2P", island) or self.p2p_faults.get(island[0])) if len(island) > 1 else None

    def _find_paths(self, control: Control) -> dict[tuple[int, int], str | None]:
        others = [[peer for peer in card.neighbours if self.cards[peer].gpu != card.gpu] for card in self.cards]
        if not any(others):
            return {}
        gpus = [self.cards[peer].gpu for peer in others[control.rank]]
        rows = control.gather(interconnect.paths_from(self.cards[control.rank].gpu, gpus), SET_UP)
        return {(src, dst): path for src, row in enumerate(rows) for dst, path in zip(others[src], row, strict=True)}

    def _same_host(self, rank: int, peer: int) -> bool:
        return peer in self.cards[rank].neighbours

    def _disabled(self, transport: str, ranks: list[int]) -> str | None:
        setters = ((rank, self.cards[rank].disabled[transport]) for rank in ranks)
        reason = next((f"{setting} on rank {rank}" for rank, setting in setters if setting), None)
        return reason or (self._beyond_p2p_level(ranks) if transport == "P2P" else None)

    def _beyond_p2p_level(self, ranks: list[int]) -> str | None:
        for rank in ranks:
            level, setting = self.cards[rank].p2p_level
            for peer in ranks if level != PATHS[-1] else ():
                if PATHS.index(path := self.path(rank, peer)) > PATHS.index(level):
                    return f"{setting} on rank {rank}, whose path to rank {peer} is {path}"
        return None

    def _can_share(self, ranks: list[int]) -> bool:
        pairs = [[peer, ranks[-1]] for peer in ranks[:-1]]
        if not all(self._same_host(*pair) for pair in pairs):
            return False
        sets = [ranks] if self.on_gpus else pairs
        return not any(self._disabled("P2P", some) and self._disabled("SHM", some) for some in sets)
