"""The ranks that this one reaches through shared memory, and all that their kernels work with."""

import contextlib
import os
from typing import TYPE_CHECKING, cast

import torch

from crossrank.runtime import logs
from crossrank.runtime.connect.control import Control
from crossrank.runtime.connect.mesh import SET_UP
from crossrank.runtime.connect.topology import Topology
from crossrank.runtime.health import failures, status
from crossrank.runtime.health.monitor import Health
from crossrank.runtime.memory import host_memory
from crossrank.runtime.memory.heap import Heap, Memory, NoRoomError, check_addresses
from crossrank.runtime.resources import cores
from crossrank.toolchain import target

if TYPE_CHECKING:
    from crossrank.runtime.cpu.link import CpuLink
    from crossrank.runtime.cuda.link import CudaLink

_MOST_NAMED = 4
_NO_P2P = (
    "%s use SHM, which is slower, since P2P failed: %s. Check `nvidia-smi topo -p2p w` and the IOMMU and ACS settings, "
    "or set CROSSRANK_P2P_DISABLE=1"
)


class Island:
    """`rank` and `size` count within the island; `members` gives its ranks' numbers in the group."""

    link: "CpuLink | CudaLink"

    def __init__(self, control: Control, topology: Topology, device: torch.device, undo: contextlib.ExitStack) -> None:
        from crossrank.runtime.health.watchdog import Watchdog

        self.members = topology.island_of(control.rank)
        self.rank, self.size, self.device = self.members.index(control.rank), len(self.members), device
        host = next(host for host in topology.hosts if control.rank in host)
        self.crowding = cores.settle(topology.cards[control.rank], [topology.cards[rank] for rank in host])
        check_addresses(control, status.block_bytes(self.size), SET_UP)
        self.health = Health(self._share_status_block(control), self.members, control)
        undo.callback(Watchdog(self.health, control).close)
        if topology.on_gpus:
            self._link_gpus(control, topology, undo)
        else:
            self._link(host_memory.HostMemory(self.size), control, topology, undo)
        # For each member, whether it and this rank may read each other's own tensors.
        self.direct = [topology.transport(control.rank, member) == "P2P" for member in self.members]
        self.all_direct = topology.why_not_p2p(self.members) is None

    def sign(self, call: str, *, for_good: bool = False) -> int:
        """The signature of a call, from a description that holds just what the ranks must agree on."""
        logs.trace("COLL", "rank %d prepares %s", self.members[self.rank], call)
        return self.health.block.sign(call, for_good=for_good)

    def _share_status_block(self, control: Control) -> status.StatusBlock:
        first, *others = self.members
        if control.rank == first:
            descriptor = host_memory.create_file(status.block_bytes(self.size))
            for peer in others:
                control.send(peer, None, descriptor=descriptor)
        else:
            control.receive([first], SET_UP)
            descriptor = control.take_descriptor(first)
        try:
            return status.StatusBlock(descriptor, self.rank, self.size)
        finally:
            os.close(descriptor)

    def _link_gpus(self, control: Control, topology: Topology, undo: contextlib.ExitStack) -> None:
        from crossrank.runtime.cuda import memory

        memory.register(self.health.block.address, status.WORD_BYTES, self.device)
        undo.callback(memory.unregister, self.health.block.address, self.device)
        fault = None if topology.why_not_p2p(self.members) else self._try_p2p(control, topology, undo)
        topology.p2p_faults = {rank: text for rank, text in enumerate(control.gather(fault, SET_UP)) if text}
        if topology.why_not_p2p(self.members):
            topology.transport(*self.members[:2])  # raises if SHM is ruled out too
            if fault and self.rank == 0:
                logs.warning(_NO_P2P, failures.name_ranks(self.members), fault)
            self._link(memory.RegisteredHostMemory(self.size, self.device), control, topology, undo)

    def _try_p2p(self, control: Control, topology: Topology, undo: contextlib.ExitStack) -> str | None:
        """Link through device memory if every pair can map it and data then arrives. Else say why not."""
        from crossrank.runtime.cuda import memory, probe

        with contextlib.ExitStack() as attempt:
            try:
                self._link(memory.DeviceMemory(self.device), control, topology, attempt)
            except NoRoomError as error:
                if self.size == 1:
                    raise
                return str(error)
            if self.size > 1 and (faults := probe.find_faults(cast("CudaLink", self.link), self.members)):
                more = f", and {len(faults) - _MOST_NAMED} more" if len(faults) > _MOST_NAMED else ""
                return f"the memory maps, but {', '.join(faults[:_MOST_NAMED])}{more}"
            undo.push(attempt.pop_all())
        return None

    def _link(self, memory: Memory, control: Control, topology: Topology, undo: contextlib.ExitStack) -> None:
        self.heap = Heap(memory, control, self.members, SET_UP)
        undo.callback(self.heap.close)
        if target.uses_triton(self.device):
            from crossrank.runtime.cuda.link import CudaLink

            self.link = CudaLink(self.heap, self.health, self.device, topology, self.members)
        else:
            from crossrank.runtime.cpu.link import CpuLink

            self.link = CpuLink(self.heap, self.health, self.crowding)
        undo.callback(self.link.close)
