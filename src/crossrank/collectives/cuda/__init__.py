"""Plans for the Triton kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from crossrank.collectives import choice, relay
from crossrank.collectives.calls import AllReduce, Exchange, Message, Plan, Transfer, balance, on_addresses
from crossrank.collectives.cuda import grids
from crossrank.collectives.cuda.allpair_packet import allpair_packet
from crossrank.collectives.cuda.exchange import exchange
from crossrank.collectives.cuda.fullmesh import fullmesh
from crossrank.collectives.cuda.nvls_packet import nvls_packet
from crossrank.collectives.cuda.packet import packet
from crossrank.collectives.cuda.rsag_zero_copy import rsag_zero_copy
from crossrank.collectives.cuda.transfer import transfer
from crossrank.kernels.cuda import early_start
from crossrank.numerics.formats import E4M3FNUZ, Rule
from crossrank.runtime.connect.interconnect import Interconnect
from crossrank.runtime.cuda import layout
from crossrank.runtime.cuda.link import CudaLink
from crossrank.runtime.island import Island
from crossrank.toolchain.cuda.launch import Launch

_PACKET_KERNELS = {"allpair_packet": allpair_packet, "nvls_packet": nvls_packet, "packet": packet}


def prepare_all_reduce(island: Island, call: AllReduce) -> Plan:
    algorithm = call.algorithm or choice.on_cuda(call.nbytes, _link(island))
    if algorithm in _PACKET_KERNELS:
        return _by_packets(island, call, algorithm)
    link, nbytes, signature, blank = _link(island), call.nbytes, island.sign(call.text), blank_of(call.dtype, call.rule)
    grid = grids.for_stages(-(-nbytes // island.size), island.size, link.num_blocks)
    like = torch.empty(0, device=link.device)
    constants = {"PULL": call.algorithm == "rsag_zero_copy", "SIZE": island.size, "RULE": call.rule.code}
    staged = _launches(fullmesh, grid, **constants, **early_start(like))
    over_links = link.interconnect is not Interconnect.SAME_GPU
    in_place = _launches(rsag_zero_copy, grid, OVER_LINKS=over_links, **constants, **early_start(like))(0)
    offset_of, direct = island.heap.offset_of, algorithm == "rsag_zero_copy" and island.all_direct

    def run(src: int, dst: int) -> None:
        low_bits = (src | dst | nbytes) & 15
        if direct and not low_bits and (src_offset := offset_of(src)) and (dst_offset := offset_of(dst)):
            link.run(in_place, signature, src, dst, nbytes, blank, src_offset, dst_offset)
        else:
            link.run(staged(low_bits), signature, src, dst, nbytes, blank)

    return on_addresses(run)


def _by_packets(island: Island, call: AllReduce, algorithm: str) -> Plan:
    """A message too long for the packets' scratch takes several launches."""
    link, nbytes, signature, blank = _link(island), call.nbytes, island.sign(call.text), blank_of(call.dtype, call.rule)
    two_shots = algorithm == "packet"
    grid = grids.for_packets(nbytes, island.size if two_shots else 1, link.num_blocks, link.multiprocessors)
    unit = grid.block * 8 * (island.size if two_shots else 1)
    chunk = layout.PACKET_BYTES // 2 // (2 if two_shots else island.size) // unit * unit
    chunks = [(start, min(chunk, nbytes - start)) for start in range(0, max(nbytes, 1), chunk)]
    options = early_start(torch.empty(0, device=link.device))
    launch = _launches(_PACKET_KERNELS[algorithm], grid, SIZE=island.size, RULE=call.rule.code, **options)
    rest = (blank, link.multicast_address(signature)) if algorithm == "nvls_packet" else (blank,)

    def run(src: int, dst: int) -> None:
        for start, size in chunks:
            link.run(launch((src | dst | nbytes) & 15), signature, src + start, dst + start, size, *rest)

    def guarded(src: int, dst: int) -> None:
        with link.health.guard(call.text):
            run(src, dst)

    def bind(src: int, dst: int) -> Callable[[], None]:
        return link.bound(launch((src | dst | nbytes) & 15), signature, src, dst, nbytes, *rest)

    return on_addresses(run, bind) if len(chunks) == 1 else on_addresses(guarded)


def prepare_exchange(island: Island, call: Exchange) -> Plan:
    prepare_step = functools.partial(_in_one_step, island, blank_of(call.dtype, call.rule))
    if call.name in relay.NAMES and island.size > 2 and (call.longest or 0) > choice.thresholds(_link(island)).relay:
        return relay.prepare(island, call, prepare_step)
    return prepare_step(call)


def _in_one_step(island: Island, blank: int, call: Exchange) -> Plan:
    link, signature = _link(island), island.sign(call.text)
    if call.longest == 0:
        return on_addresses(lambda src, dst: link.barrier(signature))
    if call.longest is None:
        grid = grids.for_stages(1 << 40, island.size, link.num_blocks)
        counts = max(piece.nbytes for piece in call.sends), balance(call, island.rank), island.sign(call.detail)
    else:
        grid, counts = grids.for_stages(call.longest, island.size, link.num_blocks), (call.longest, 0, 0)
    launch = _launches(exchange, grid, RULE=call.rule and call.rule.code, UNEVEN=call.longest is None)
    sends = call.sends[island.rank + 1 :] + call.sends[: island.rank + 1]
    arguments = blank, tuple(map(tuple, sends)), tuple(map(tuple, call.receives)), *counts
    bits = functools.reduce(int.__or__, (number for piece in call.sends + call.receives for number in piece))

    def run(src: int, dst: int) -> None:
        link.run(launch((src | dst | bits) & 15), signature, src, dst, *arguments)

    return on_addresses(run)


def prepare_transfer(island: Island, call: Transfer) -> Plan:
    link, messages = _link(island), [message for message in (call.send, call.receive) if message]
    if messages[0].peer == island.rank:
        return _copy

    def describe(message: Message | None) -> tuple[int, int, int]:
        return (island.rank, 0, -1) if message is None else (message.peer, island.sign(message.text), message.nbytes)

    send, receive = describe(call.send), describe(call.receive)
    grid = grids.for_transfer(max(send[2], receive[2]), island.size, link.num_blocks)
    launch = _launches(transfer, grid, CELL=grids.cell_bytes(island.size))
    for low_bits in (0, 4, 1):  # a receive may be waiting when its send first runs
        link.load(launch(low_bits), 0, 0, 0, 0, send, receive)
    orders = [link.message_order(message.peer, message is call.send) for message in messages]
    bits, blank = messages[0].nbytes | messages[-1].nbytes, blank_of(call.dtype, None)

    def run(src: int, dst: int) -> None:
        stream, *_ = [order.next() for order in orders]
        link.start(stream, launch((src | dst | bits) & 15), receive[1] or send[1], src, dst, blank, send, receive)

    return on_addresses(run)


def _copy(x: Tensor, out: Tensor) -> None:
    out.detach().copy_(x.detach())


def _launches(kernel: Any, grid: grids.Grid, **constants: Any) -> Callable[[int], Launch]:
    """The launch for tensors whose addresses and lengths, or-ed together, have given low four bits."""
    by_grain = {
        grain: Launch(kernel, grid.num_blocks, grid.num_warps, GRAIN=grain, BLOCK=grid.block, **constants)
        for grain in (16, 4, 1)
    }
    return [by_grain[1 if bits % 4 else 4 if bits else 16] for bits in range(16)].__getitem__


def blank_of(dtype: torch.dtype, rule: Rule | None) -> int:
    """The word that a failed call writes: NaN if the type has one, else 0."""
    if dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz) or (rule and rule.src is E4M3FNUZ):
        return int.from_bytes(b"\x80" * 8, signed=True)
    return -1 if dtype.is_floating_point or dtype.is_complex or (rule and rule.src.is_float) else 0


def _link(island: Island) -> CudaLink:
    assert isinstance(island.link, CudaLink)
    return island.link
