"""PyTorch's tensors as views of a storage, since pickling them one by one would part those that share it."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from hcrt.worker.reentry.arrays import Array

_TENSORS = frozenset({("torch", "Tensor"), ("torch.nn.parameter", "Parameter")})

Layout = tuple[Any, ...]  # The type of its elements, its offset, its shape and its strides.


def is_plain(item: Any) -> bool:
    if (type(item).__module__, type(item).__name__) not in _TENSORS:
        return False
    is_special = item.is_quantized or item.is_nested or item.is_conj() or item.is_neg() or item.is_meta
    return item.layout == _torch().strided and not is_special


def is_storage(item: object) -> bool:
    return (type(item).__module__, type(item).__name__) == ("torch.storage", "UntypedStorage")


def layout_of(tensor: Any) -> Layout:
    return tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def build(found: Any, kind: type, storage: Any, layout: Layout, requires_grad: bool) -> Any:
    """Return a tensor on this storage, which is the one that was `found` if that can be."""
    is_same = found is not None and found.untyped_storage() is storage and layout_of(found) == layout
    if not is_same:
        view = _torch().empty(0, dtype=layout[0], device=storage.device).set_(storage, *layout[1:])
        found = view if kind is _torch().Tensor else kind(view, False)
    if found.is_leaf:
        found.requires_grad_(requires_grad)
    return found


def new_storage(size: int, device: str) -> Any:
    return _torch().UntypedStorage(size, device=device)


def content_of(storage: Any) -> Array:
    """Return a storage's bytes, which are its own memory unless that is a device's."""
    nearby = storage.cpu()  # A tensor's `numpy` would make it a storage that cannot be resized.
    memory = (ctypes.c_char * nearby.nbytes()).from_address(nearby.data_ptr())
    memory.owner = nearby
    return np.frombuffer(memory, np.uint8)


def fill(storage: Any, read: Callable[[Array], object]) -> None:
    if storage.device.type == "cpu" and storage.resizable():
        read(content_of(storage))
        return
    read(content := content_of(staged := new_storage(storage.nbytes(), "cpu")))
    if not np.array_equal(content, content_of(storage)):  # Memory that it has borrowed may be read-only.
        storage.copy_(staged)


def _torch() -> Any:
    return sys.modules["torch"]
