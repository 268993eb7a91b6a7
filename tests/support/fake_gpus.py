"""Makes ranks believe that each has a GPU of its own. On a real GPU they share it; in the interpreter, host memory."""

import contextlib
import os
from unittest import mock

from crossrank.runtime.connect import interconnect
from crossrank.runtime.connect.topology import Card
from crossrank.runtime.cuda import memory, multicast
from crossrank.runtime.memory.host_memory import HostMemory
from support.ranks import fresh_group


@contextlib.contextmanager
def on_own_gpus(world, path, *, lossy=(), env=None):
    """In a rank: a new group whose GPUs are joined by `path`, a name or `path(src, dst)`.

    For each (rank, peer) in `lossy`, the rank maps the peer's device memory without an error, but reaches other memory.
    """
    real_card, path_of = Card.of_this_process, path if callable(path) else lambda src, dst: path

    def card(device):
        fake = real_card(device)
        fake.device, fake.gpu, fake.most_sharers = "cuda", str(world.rank), world.size
        return fake

    def paths_from(gpu, others):
        return [path_of(int(gpu), int(other)) for other in others]

    on_gpu = world.device.type == "cuda"

    class DeviceMemory(memory.DeviceMemory if on_gpu else HostMemory):
        def __init__(self, device):
            super().__init__(device if on_gpu else world.size)

        def reserve(self, nbytes):
            self.base, self.stride = super().reserve(nbytes), nbytes // world.size
            return self.base

        def map(self, descriptor, address, nbytes):
            if (world.rank, (address - self.base) // self.stride) not in lossy:
                return super().map(descriptor, address, nbytes)
            other = self.create(nbytes)
            super().map(other, address, nbytes)
            os.close(other)

    fakes = [(Card, "of_this_process", card), (interconnect, "paths_from", paths_from)]
    fakes += [(module, "DeviceMemory", DeviceMemory) for module in (memory, multicast)]
    if not on_gpu:
        fakes += [(memory, name, lambda *arguments: None) for name in ("register", "unregister")]
        fakes += [(memory, "RegisteredHostMemory", lambda size, device: HostMemory(size))]
    with contextlib.ExitStack() as patches:
        for fake in fakes:
            patches.enter_context(mock.patch.object(*fake))
        yield patches.enter_context(fresh_group(world, env=env))
