"""Plans for a group of several islands: steps over the network, and our kernels within an island in between."""

import collections
import dataclasses
import functools
from collections.abc import Iterator

from torch import Tensor

from crossrank.collectives.calls import AllReduce, Exchange, Plan, Transfer, balance
from crossrank.collectives.network import messages, moves, reductions
from crossrank.collectives.network.shuffle import Builder, Program
from crossrank.runtime.group import Group
from crossrank.runtime.network.steps import Mark
from crossrank.toolchain import target
from crossrank.toolchain.cpu import tape

_MOVES = {"all_gather": moves.all_gather, "broadcast": moves.broadcast}
_CHUNK_BYTES = {"cpu": 2 << 20, "cuda": 8 << 20}


def prepare(group: Group, call: AllReduce | Exchange | Transfer) -> Plan:
    plan = messages.transfer(group, call) if isinstance(call, Transfer) else _collective(group, call)
    return functools.partial(tape.call, plan)


def _collective(group: Group, call: AllReduce | Exchange) -> Plan:
    network, island, text = group.internals.network, group.internals.island, call.text
    assert network is not None
    network.check_capture(text)
    mark = Mark(island.sign(text))
    if is_uneven := isinstance(call, Exchange) and call.longest is None:
        mark = Mark(mark.signature, balance(call, group.rank), island.sign(call.detail))
    chunks = _chunks(group, call)
    builder = Builder(group, text, beside=len(chunks) > 1)
    programs = {chunk: _program(builder, chunk) for chunk in {chunk for _, chunk in chunks}}
    runs = [(offset, programs[chunk]) for offset, chunk in chunks]
    # Only two ranks see that their counts differ, and a last step keeps the others from finishing.
    confirms = not builder.crosses or is_uneven and group.size > 2
    spoil = target.implementation(__name__, group.device).prepare_spoiling(island, call)
    agree = functools.partial(island.link.barrier, mark.signature) if island.size > 1 else lambda: None
    clones = isinstance(call, Exchange) and call.name == "all_to_all"

    def run(x: Tensor, out: Tensor) -> None:
        network.check_capture(text)
        if clones and x.data_ptr() == out.data_ptr():
            island.link.catch_up()
            x = x.detach().clone()
        src, dst = x.data_ptr(), out.data_ptr()
        try:
            network.mark(mark)
            agree()
            _interleave(program(src + offset, dst + offset) for offset, program in runs)
            if confirms:
                agree()
                network.no_pieces.start(0, 0)()
            spoil(dst, out.nbytes)
        except BaseException as error:
            network.fail(error, text)

    return run


def _program(builder: Builder, call: AllReduce | Exchange) -> Program:
    if isinstance(call, AllReduce):
        if call.algorithm == "nvls_packet":
            raise ValueError("nvls_packet needs GPUs joined by an NVSwitch, and some of this group's ranks use NET")
        return reductions.all_reduce(builder, call)
    if call.rule:
        return reductions.reduce_or_scatter(builder, call)
    return _MOVES.get(call.name, moves.direct)(builder, call)


def _chunks(group: Group, call: AllReduce | Exchange) -> list[tuple[int, AllReduce | Exchange]]:
    """Where all ranks hold one whole tensor, its parts with their offsets. A lone GPU has nothing to do meanwhile."""
    size = _CHUNK_BYTES[group.device.type]
    if group.device.type == "cuda" and len(group.internals.topology.islands) == group.size:
        return [(0, call)]
    if isinstance(call, AllReduce):
        starts = range(0, max(call.nbytes, 1), size)
        return [(start, dataclasses.replace(call, nbytes=min(size, call.nbytes - start))) for start in starts]
    if call.name not in ("broadcast", "reduce") or not call.longest:
        return [(0, call)]

    def part(nbytes: int) -> Exchange:
        sends, receives = (
            tuple(piece._replace(nbytes=piece.nbytes and nbytes) for piece in side)
            for side in (call.sends, call.receives)
        )
        return dataclasses.replace(call, sends=sends, receives=receives, longest=nbytes)

    return [(start, part(min(size, call.longest - start))) for start in range(0, call.longest, size)]


def _interleave(runs: Iterator[Iterator[None]]) -> None:
    """Two at a time, so that one works within the island while the other's pieces are on the network."""
    active: collections.deque[Iterator[None]] = collections.deque()
    for run in runs:
        active.appendleft(run)
        _advance(active)
        while len(active) > 1:
            _advance(active)
    while active:
        _advance(active)


def _advance(active: "collections.deque[Iterator[None]]") -> None:
    for _ in (run := active.popleft()):
        return active.append(run)
