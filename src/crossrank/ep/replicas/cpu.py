"""Choosing replicas on the CPU."""

from torch import Tensor

from crossrank.ep.replicas.reference import LARGEST_ID
from crossrank.numerics.pointers import int32s, int64s
from crossrank.toolchain.cpu import tape
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.tape import address


def choose_replicas(ids: Tensor, starts: Tensor, replicas: Tensor, rank: int, load: Tensor, out: Tensor) -> None:
    tables = address(starts), address(replicas), address(load), tape.scratch("replica turns", 4 * len(load))
    sizes = len(ids), len(load), len(replicas) - len(load)
    tape.run(_choose_replicas, address(ids), ids.itemsize, *tables, address(out), *sizes, rank)


@jit
def _choose_replicas(
    ids_ptr: int, id_bytes: int, starts_ptr: int, replicas_ptr: int, load_ptr: int, turns_ptr: int, out_ptr: int,
    num_slots: int, num_experts: int, num_redundant: int, rank: int,
) -> None:  # fmt: skip
    starts, turns, out = int32s(starts_ptr), int32s(turns_ptr), int64s(out_ptr)
    for expert in range(num_experts):
        turns[expert] = rank
    for slot in range(num_slots):
        expert = int64s(ids_ptr)[slot] if id_bytes == 8 else int32s(ids_ptr)[slot]
        if expert < 0:
            out[slot] = expert
        elif expert >= num_experts:
            out[slot] = min(expert, LARGEST_ID - num_redundant) + num_redundant
        else:
            out[slot] = int32s(replicas_ptr)[starts[expert] + turns[expert] % (starts[expert + 1] - starts[expert])]
            turns[expert] += 1
            int64s(load_ptr)[expert] += 1
