"""Plans for the Numba kernels. Each takes `(link, plan, src, dst)`, so it compiles once for all types and sizes."""

import ctypes
import functools
from typing import Any

import torch

from crossrank.collectives import choice
from crossrank.collectives.calls import AllReduce, Exchange, Message, Piece, Plan, Transfer, balance
from crossrank.collectives.cpu import exchange, fullmesh, packets, rsag, transfer
from crossrank.numerics.cpu import fold_address
from crossrank.runtime.cpu.link import CpuLink
from crossrank.runtime.island import Island
from crossrank.toolchain.cpu import native, tape

_ALL_REDUCES = {
    "allpair": exchange.allpair,
    "allpair_packet": packets.allpair_packet,
    "packet": packets.packet,
    "fullmesh": fullmesh.fullmesh,
    "rsag_zero_copy": rsag.rsag_zero_copy,
}


def prepare_all_reduce(island: Island, call: AllReduce) -> Plan:
    if call.algorithm == "nvls_packet":
        raise ValueError("nvls_packet needs GPUs joined by an NVSwitch with multicast, and this group is on the CPU")
    whole = (Piece(0, call.nbytes),) * island.size
    as_exchange = Exchange("all_reduce", call.text, call.dtype, whole, whole, call.nbytes, call.rule)
    kernel = _ALL_REDUCES[call.algorithm or choice.on_cpu(call.nbytes, island.size, call.rule.src.is_fp8)]
    return _bind(kernel, island, _describe(island, as_exchange))


def prepare_exchange(island: Island, call: Exchange) -> Plan:
    return _bind(exchange.exchange, island, _describe(island, call))


def prepare_transfer(island: Island, call: Transfer) -> Plan:
    def describe(message: Message | None) -> list[int]:
        if message is None:
            return [-1, 0, 0, 0]
        return [message.peer, island.sign(message.text), message.nbytes, island.direct[message.peer]]

    return _bind(transfer.transfer, island, describe(call.send) + describe(call.receive))


def _describe(island: Island, call: Exchange) -> list[int]:
    rule, even = call.rule, call.longest is not None
    words = [
        island.sign(call.text),
        max(piece.nbytes for piece in call.sends) if call.longest is None else call.longest,
        fold_address(rule) if rule else 0,
        call.dtype.itemsize,
        island.all_direct,
        call.one_source,
        0 if even else island.sign(call.detail),
        0 if even else balance(call, island.rank),
    ]
    for send, receive in zip(call.sends, call.receives, strict=True):
        words += [*send, *receive]
    return words


def _bind(kernel: Any, island: Island, numbers: list[int]) -> Plan:
    words = (ctypes.c_int64 * len(numbers))(*numbers)
    link, address, recording = _link(island).address, ctypes.addressof(words), tape.recording
    start = kernel.compile("int64, int64, int64, int64")  # the entry point, without Numba's choice of overload

    def run(x: torch.Tensor, out: torch.Tensor) -> None:
        if recording():
            tape.keep((words, island))
            tape.run(kernel, link, address, tape.address(x), tape.address(out))
        else:
            start(link, address, x.data_ptr(), out.data_ptr())

    # For `repeats`, which keeps `run`, and so the words, alive.
    vars(run)["at_addresses"] = functools.partial(start, link, address)
    if native.can_call(kernel, (link, address, 0, 0)):
        vars(run)["bind"] = functools.partial(native.bound, kernel, link, address)
    return run


def _link(island: Island) -> CpuLink:
    assert isinstance(island.link, CpuLink)
    return island.link
