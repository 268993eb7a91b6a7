"""An address at which one store reaches every rank's scratch, through an NVSwitch (NVLS). It has never been run."""

import os
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver

from crossrank.runtime.cuda.memory import DESCRIPTOR_HANDLE, DeviceMemory
from crossrank.runtime.memory.heap import Heap
from crossrank.toolchain.cuda.context import call, drained

_SET_UP = "the set-up of nvls_packet"


def is_supported(device: torch.device) -> bool:
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED
    return bool(call(driver.cuDeviceGetAttribute, attribute, call(driver.cuDeviceGet, device.index)))


class Multicast:
    """Binds at least the first `nbytes` of each rank's heap, of which `mapped_bytes` are one allocation.

    Collective; if it fails, every rank raises the same ValueError.
    """

    def __init__(self, heap: Heap, device: torch.device, size: int, nbytes: int, mapped_bytes: int) -> None:
        assert isinstance(heap.memory, DeviceMemory)
        self._heap, self._memory, self._device = heap, heap.memory, device
        self._undo: list[tuple[Any, ...]] = []
        self._handle: Any = None
        self._properties = driver.CUmulticastObjectProp()
        self._properties.numDevices, self._properties.handleTypes = size, DESCRIPTOR_HANDLE
        self._together(lambda: self._measure(nbytes, mapped_bytes))
        descriptor = self._together(self._create)
        descriptor = heap.from_first_rank(descriptor, _SET_UP)
        try:
            self._together(lambda: self._join(descriptor))  # binding blocks until every device has been added
        finally:
            os.close(descriptor)
        self.address: int = self._together(self._bind)

    def close(self) -> None:
        with drained(self._device):
            while self._undo:
                call(*self._undo.pop())

    def _together(self, action: Callable[[], Any]) -> Any:
        result, problem = None, None
        try:
            with drained(self._device):
                result = action()
        except OSError as error:
            problem = str(error)
        if problem := next(filter(None, self._heap.gather(problem, _SET_UP)), None):
            self.close()
            raise ValueError(f"nvls_packet can't set up multicast: {problem}")
        return result

    def _measure(self, nbytes: int, mapped_bytes: int) -> None:
        """Multicast has a granularity of its own, which the size and both addresses must be multiples of."""
        if not is_supported(self._device):
            raise OSError(f"{torch.cuda.get_device_name(self._device)} doesn't support it here")
        self._properties.size = nbytes
        least = driver.CUmulticastGranularity_flags.CU_MULTICAST_GRANULARITY_MINIMUM
        self._granularity = int(call(driver.cuMulticastGetGranularity, self._properties, least))
        self._granularity = max(self._granularity, self._memory.granularity)
        self._properties.size = self._nbytes = -(-nbytes // self._granularity) * self._granularity
        self._scratch = self._heap.base + self._heap.rank * self._heap.stride
        if self._nbytes > mapped_bytes or self._scratch % self._granularity:
            raise OSError(f"its granularity of {self._granularity:,} bytes is too coarse for the scratch")

    def _create(self) -> int | None:
        if self._heap.rank:
            return None
        self._handle = call(driver.cuMulticastCreate, self._properties)
        self._undo.append((driver.cuMemRelease, self._handle))
        return int(call(driver.cuMemExportToShareableHandle, self._handle, DESCRIPTOR_HANDLE, 0))

    def _join(self, descriptor: int) -> None:
        if self._handle is None:
            self._handle = call(driver.cuMemImportFromShareableHandle, descriptor, DESCRIPTOR_HANDLE)
            self._undo.append((driver.cuMemRelease, self._handle))
        call(driver.cuMulticastAddDevice, self._handle, call(driver.cuDeviceGet, self._device.index))

    def _bind(self) -> int:
        nbytes = self._nbytes
        call(driver.cuMulticastBindAddr, self._handle, 0, self._scratch, nbytes, 0)
        self._undo.append(
            (driver.cuMulticastUnbind, self._handle, call(driver.cuDeviceGet, self._device.index), 0, nbytes)
        )
        address = int(call(driver.cuMemAddressReserve, nbytes, self._granularity, 0, 0))
        self._undo.append((driver.cuMemAddressFree, address, nbytes))
        self._memory.map_handle(self._handle, address, nbytes)
        self._undo.append((driver.cuMemUnmap, address, nbytes))
        return address
