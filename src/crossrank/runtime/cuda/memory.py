"""Memory that the kernels of several ranks can reach: device memory (P2P), or registered host memory (SHM)."""

from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver

from crossrank.runtime.memory.host_memory import HostMemory
from crossrank.runtime.resources import limits
from crossrank.toolchain.cuda.context import call, drained

DESCRIPTOR_HANDLE = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def register(address: int, nbytes: int, device: torch.device) -> None:
    """Let kernels use host memory, at the same address."""
    flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
    with drained(device):
        call(driver.cuMemHostRegister, address, nbytes, flags)
        if int(call(driver.cuMemHostGetDevicePointer, address, 0)) != address:
            call(driver.cuMemHostUnregister, address)
            raise OSError("this GPU can't use host addresses")


def unregister(address: int, device: torch.device) -> None:
    with drained(device):
        call(driver.cuMemHostUnregister, address)


class DeviceMemory:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._properties.location.id = device.index
        self._properties.requestedHandleTypes = DESCRIPTOR_HANDLE
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        self.granularity = int(call(driver.cuMemGetAllocationGranularity, self._properties, recommended))

    def capacity(self) -> int:
        return int(torch.cuda.get_device_properties(self._device).total_memory)

    def most_addresses(self) -> int:
        """The driver's ranges count whole against `ulimit -v`, so leave most of it to tensors and later groups."""
        return limits.free_addresses() // 4

    def shared_limits(self) -> dict[str, limits.MemoryLimit]:
        return {}

    def reserve(self, nbytes: int) -> int:
        return int(call(driver.cuMemAddressReserve, nbytes, self.granularity, 0, 0))

    def release(self, address: int, nbytes: int) -> None:
        call(driver.cuMemAddressFree, address, nbytes)

    def create(self, nbytes: int) -> int:
        with drained(self._device):
            try:
                handle = call(driver.cuMemCreate, nbytes, self._properties, 0)
            except OSError:
                torch.cuda.empty_cache()
                handle = call(driver.cuMemCreate, nbytes, self._properties, 0)
            try:
                return int(call(driver.cuMemExportToShareableHandle, handle, DESCRIPTOR_HANDLE, 0))
            finally:
                call(driver.cuMemRelease, handle)  # the descriptor holds the memory, and then the mappings do

    def map(self, descriptor: int, address: int, nbytes: int) -> None:
        with drained(self._device):
            handle = call(driver.cuMemImportFromShareableHandle, descriptor, DESCRIPTOR_HANDLE)
            try:
                self.map_handle(handle, address, nbytes)
            finally:
                call(driver.cuMemRelease, handle)

    def map_handle(self, handle: Any, address: int, nbytes: int) -> None:
        access = driver.CUmemAccessDesc()
        access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = self._device.index
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        call(driver.cuMemMap, address, nbytes, 0, handle, 0)
        try:
            call(driver.cuMemSetAccess, address, nbytes, [access], 1)
        except OSError:
            call(driver.cuMemUnmap, address, nbytes)
            raise

    def clear(self, address: int, nbytes: int) -> None:
        with drained(self._device):
            call(driver.cuMemsetD8, address, 0, nbytes)
        torch.cuda.synchronize(self._device)

    def unmap(self, address: int, nbytes: int) -> None:
        with drained(self._device):
            call(driver.cuMemUnmap, address, nbytes)

    def tensor(self, address: int, nbytes: int, owner: object) -> torch.Tensor:
        return wrap(address, nbytes, owner, self._device)


class RegisteredHostMemory(HostMemory):
    def __init__(self, num_ranks: int, device: torch.device) -> None:
        super().__init__(num_ranks)
        self._device = device

    def map(self, descriptor: int, address: int, nbytes: int) -> None:
        super().map(descriptor, address, nbytes)
        try:
            register(address, nbytes, self._device)
        except OSError:
            super().unmap(address, nbytes)
            raise

    def unmap(self, address: int, nbytes: int) -> None:
        unregister(address, self._device)
        super().unmap(address, nbytes)

    def tensor(self, address: int, nbytes: int, owner: object) -> torch.Tensor:
        return wrap(address, nbytes, owner, self._device)


def wrap(address: int, nbytes: int, owner: object, device: torch.device) -> torch.Tensor:
    """The bytes at a device address, as a tensor that keeps `owner` alive."""
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=owner), device=device)
