"""Copies tensors to host memory without waiting for the device."""

import threading

import torch

_ALIGNMENT = 64
_BLOCK_BYTES = 2**26


class Host:
    """A copy from a GPU is queued on the current stream, and holds its values only after `wait`."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._lock = threading.Lock()  # Backward has a thread for each device.
        self._devices: set[torch.device] = set()

    def reserve(self, size_bytes: int) -> None:
        """Pinning memory can stall a GPU's streams, so do it before the first recorded step."""
        size = max(size_bytes + -size_bytes % _ALIGNMENT, _BLOCK_BYTES)
        self._free = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        if not tensor.is_cuda:
            return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._devices.add(tensor.device)
        size = tensor.numel() * tensor.element_size()
        with self._lock:
            if size > len(self._free):
                self.reserve(size)
            room = self._free[:size].view(tensor.dtype).view(tensor.shape)
            self._free = self._free[size + -size % _ALIGNMENT :]
        return room.copy_(tensor, non_blocking=True)

    def wait(self) -> None:
        for device in self._devices:
            torch.cuda.synchronize(device)
