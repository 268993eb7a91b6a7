"""The set-up of multicast, against a fake driver that keeps the real one's rules on granularity."""

import contextlib
import os
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver

from crossrank.runtime.cuda import memory, multicast

MIB = 1 << 20


@pytest.fixture
def set_up(monkeypatch):
    def run(granularity, base=1 << 40):
        calls = {}

        def call(function, *arguments):
            calls[function] = arguments
            if function is driver.cuMemExportToShareableHandle:
                return os.memfd_create("handle")
            return {driver.cuMulticastGetGranularity: granularity, driver.cuMemAddressReserve: 1 << 41}.get(function, 1)

        for module in (memory, multicast):
            monkeypatch.setattr(module, "call", call)
        monkeypatch.setattr(multicast, "drained", lambda device: contextlib.nullcontext())
        device = torch.device("cuda", 0)
        own = memory.DeviceMemory(device)
        own.granularity = 2 * MIB
        heap = SimpleNamespace(memory=own, rank=0, base=base, stride=1 << 36)
        heap.gather, heap.from_first_rank = lambda value, call: [value], lambda descriptor, call: descriptor
        multicast.Multicast(heap, device, 2, 9 * MIB, 40 * MIB)
        return calls

    return run


@pytest.mark.parametrize(("granularity", "nbytes"), [(2 * MIB, 10 * MIB), (32 * MIB, 32 * MIB)])
def test_sizes_and_addresses_are_multiples_of_the_multicast_granularity(set_up, granularity, nbytes):
    calls = set_up(granularity)
    assert calls[driver.cuMulticastCreate][0].size == nbytes
    assert calls[driver.cuMulticastBindAddr][1:] == (0, 1 << 40, nbytes, 0)
    assert calls[driver.cuMemAddressReserve][:2] == (nbytes, granularity)
    assert calls[driver.cuMemMap][:2] == (1 << 41, nbytes)


@pytest.mark.parametrize(("granularity", "base"), [(512 * MIB, 1 << 40), (32 * MIB, (1 << 40) + 2 * MIB)])
def test_a_granularity_that_the_scratch_cannot_meet_is_refused(set_up, granularity, base):
    with pytest.raises(ValueError, match=f"granularity of {granularity:,} bytes is too coarse"):
        set_up(granularity, base)
