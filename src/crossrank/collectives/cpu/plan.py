"""The words that describe a prepared call to a CPU kernel, and what all the kernels do with them."""

from crossrank.runtime.cpu.machine import call_address, load
from crossrank.runtime.cpu.signals import RANK, SIZE, STRIDE, window
from crossrank.toolchain.cpu.jit import jit

# As byte offsets. NBYTES is the message, or the longest piece. FOLD is the address of the reduction, or 0.
# DIRECT says whether peers may read tensors in the heap, instead of staged copies.
SIGNATURE, NBYTES, FOLD, ITEMSIZE, DIRECT, ONE_SOURCE, DETAIL, BALANCE, PEERS = range(0, 72, 8)
# From PEERS on, for each rank:
SEND_OFFSET, SEND_BYTES, RECEIVE_OFFSET, RECEIVE_BYTES, PEER_BYTES = range(0, 40, 8)


@jit
def fold(link: int, plan: int, dst: int, sources: int, nbytes: int) -> None:
    """Reduce the ranks' bytes. `sources` holds an address for each rank."""
    size = load(link + SIZE)
    call_address(load(plan + FOLD), (dst, sources, size, nbytes // load(plan + ITEMSIZE), size))


@jit
def shared_offset(link: int, address: int) -> int:
    """Where peers find an address in this rank's heap, or 0 if it lies elsewhere."""
    offset = address - window(link, load(link + RANK))
    return offset if 0 < offset < load(link + STRIDE) else 0
