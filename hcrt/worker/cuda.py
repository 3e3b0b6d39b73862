"""Checks, through NVIDIA's driver, that a job has left its GPUs fit for the next job of a warm worker."""

import contextlib
import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from ctypes import byref

_NOT_INITIALIZED = 3
_LEFT_SHARE = (
    8  # Jobs may leave one part in so many of a GPU's memory in use. Contexts and kernels need some.
)


class _DriverError(Exception):
    pass


class GpuCheck:
    def __init__(self, has_them_alone: bool) -> None:
        self._has_them_alone = has_them_alone
        self._driver: ctypes.CDLL | None = None
        self._lasting: dict[int, int] = {}  # By device.

    def keep(self) -> None:
        """Let what is on the GPUs now stay there: an initializer has loaded it for every job."""
        with contextlib.suppress(_DriverError):
            self._lasting = {device: used for device, used, _ in self._survey()}

    def is_fit(self) -> bool:
        """Whether every context still works and, once the libraries' caches are emptied, holds little."""
        try:
            if not self._is_crowded():
                return True
            _empty_caches()
            # On a shared GPU there is no telling whose memory it is.
            if not (self._has_them_alone and self._is_crowded()):
                return True
            gc.collect()
            _empty_caches()
            return not self._is_crowded()
        except Exception:  # The driver's, or a library's own for the same fault.
            return False

    def _is_crowded(self) -> bool:
        left = [(used - self._lasting.get(device, 0), total) for device, used, total in self._survey()]
        return any(used > total // _LEFT_SHARE for used, total in left)

    def _survey(self) -> Iterator[tuple[int, int, int]]:
        """Yield each device that this process has used, with its used and total bytes. Start no context."""
        try:
            self._driver = self._driver or ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY)
        except OSError:
            return
        count, device, flags, active = (ctypes.c_int() for _ in range(4))
        context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
        if self._driver.cuDeviceGetCount(byref(count)) == _NOT_INITIALIZED:
            return
        for ordinal in range(count.value):
            self._call("cuDeviceGet", byref(device), ordinal)
            self._call("cuDevicePrimaryCtxGetState", device, byref(flags), byref(active))
            if not active:
                continue
            # After an error the worker is replaced, so nothing needs undoing then.
            self._call("cuDevicePrimaryCtxRetain", byref(context), device)
            self._call("cuCtxPushCurrent_v2", context)
            self._call(
                "cuCtxSynchronize"
            )  # A failed kernel makes this fail for as long as the process lives.
            self._call("cuMemGetInfo_v2", byref(free), byref(total))
            self._call("cuCtxPopCurrent_v2", byref(context))
            self._call("cuDevicePrimaryCtxRelease", device)
            yield ordinal, total.value - free.value, total.value

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._driver, name)(*arguments):
            raise _DriverError(name, code)


def _empty_caches() -> None:
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
