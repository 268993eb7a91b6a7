"""Chooses a transport for each pair of ranks, and from that the islands. Every rank works out the same answer."""

import itertools
import os
import socket
from dataclasses import asdict, dataclass, field

import torch

from crossrank.errors import MismatchError, NoTransportError
from crossrank.runtime import limits, settings
from crossrank.runtime.control import Control
from crossrank.runtime.mesh import SET_UP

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
    gpu: str = ""  # its UUID
    nccl_host: str = ""  # NCCL takes ranks with different NCCL_HOSTIDs for different hosts
    gpu_index: int = 0
    multiprocessors: int = 0
    most_sharers: int = 1
    neighbours: list[int] = field(default_factory=list)  # ranks that it reached by a Unix socket
    quotas: dict[str, float] = field(default_factory=limits.cpu_quotas)

    @classmethod
    def of_this_process(cls, device: torch.device) -> "Card":
        names = {"P2P": "P2P_DISABLE", "SHM": "SHM_DISABLE", "NET": "NET_DISABLE_INTRA"}
        disabled = {transport: settings.flag(name) for transport, name in names.items()}
        card = cls(device.type, disabled, sorted(os.sched_getaffinity(0)), settings.integer("MAX_BLOCKS", 64, 256))
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            card.gpu, card.gpu_index, card.multiprocessors = str(gpu.uuid), device.index, gpu.multi_processor_count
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
        self.unmappable: str | None = None  # why this rank's island can't use P2P after all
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

    def shares_a_gpu(self) -> bool:
        """Whether any two ranks are on one GPU."""
        gpus = [card.gpu for card in self.cards if card.gpu]
        return len(set(gpus)) < len(gpus)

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
        if self.cards[src].device == "cuda" and (reason := self.why_not_p2p(island)):
            reasons.setdefault("P2P", reason)
            if reason := self._disabled("SHM", island):
                reasons.setdefault("SHM", reason)
            reasons.setdefault("NET", "set CROSSRANK_P2P_DISABLE=1 as well to use the network within a host")
        return reasons

    def why_not_p2p(self, island: list[int]) -> str | None:
        """An island's GPU scratch is all in device memory or all in host memory."""
        return (self._disabled("P2P", island) or self.unmappable) if len(island) > 1 else None

    def _same_host(self, rank: int, peer: int) -> bool:
        return peer in self.cards[rank].neighbours

    def _disabled(self, transport: str, ranks: list[int]) -> str | None:
        setters = ((rank, self.cards[rank].disabled[transport]) for rank in ranks)
        return next((f"{setting} on rank {rank}" for rank, setting in setters if setting), None)

    def _can_share(self, ranks: list[int]) -> bool:
        pairs = [[peer, ranks[-1]] for peer in ranks[:-1]]
        if not all(self._same_host(*pair) for pair in pairs):
            return False
        sets = [ranks] if self.cards[0].device == "cuda" else pairs
        return not any(self._disabled("P2P", some) and self._disabled("SHM", some) for some in sets)
