"""The MPI library that mpi4py uses, loaded but not initialised."""

import ctypes
import functools
import importlib
import importlib.util
import os
import sys
from typing import NamedTuple

from hcrt.errors import Refused

_MPICH_NAME, _DEBIAN_MPICH_NAME = "libmpi.so.12", "libmpich.so.12"
_ABSENT = "cannot open shared object file: No such file or directory"


class MpiLibrary(NamedTuple):
    path: str
    description: str  # From MPI_Get_library_version.

    @property
    def name(self) -> str:
        """The maker and the version, such as "Open MPI v5.0.11"."""
        return " ".join(self.description.partition("\n")[0].partition(",")[0].replace("Version:", "").split())

    @property
    def is_open_mpi(self) -> bool:
        return self.description.startswith("Open MPI")

    @property
    def has_loopback_network(self) -> bool:
        """Whether it is built like the `mpich` package, which has libfabric beside UCX."""
        return "ch4:ucx ofi" in self.description


@functools.cache
def mpi_library() -> MpiLibrary:
    """Load the library, or raise Refused with the reason and the cure."""
    if importlib.import_module("mpi4py._mpiabi")._registry:  # A wheel, which looks for a library as it loads.
        _load_for_wheel()
    spec = importlib.util.find_spec("mpi4py.MPI")
    if spec is None:
        raise Refused("mpi4py has no module for this MPI library: `pip install --no-binary mpi4py -I mpi4py`")
    try:
        get_version = ctypes.CDLL(spec.origin, os.RTLD_LAZY).MPI_Get_library_version
    except OSError as error:
        raise Refused(f"mpi4py cannot load the MPI library that it was built with: {error}") from None
    text, length = ctypes.create_string_buffer(1 << 15), ctypes.c_int()
    get_version(text, ctypes.byref(length))
    return MpiLibrary(_file_of(get_version), text.value.decode(errors="replace"))


def _load_for_wheel() -> None:
    load = importlib.import_module("mpi4py._mpiabi")._dlopen_libmpi
    named = os.environ.get("MPI4PY_LIBMPI")
    try:
        library = load(named)
    except RuntimeError as error:
        # Each line is one file that was tried. That most of them do not exist is not the cause.
        causes = [line for line in str(error).splitlines()[1:] if not _is_about_an_absent_mpi(line)]
        if named:
            cause = causes[0] if causes else "there is no such library"
            raise Refused(f"cannot load {named}: {cause}: mend or unset MPI4PY_LIBMPI") from None
        if causes:
            raise Refused(f"cannot load the MPI library: {causes[0]}") from None
        try:
            library = load(_DEBIAN_MPICH_NAME)
        except RuntimeError:
            raise Refused(f"no MPI library is installed: {sys.executable} -m pip install mpich") from None
    if os.path.basename(_file_of(library.MPI_Get_version)).startswith(_DEBIAN_MPICH_NAME):
        # The wheel asks the loader for MPICH by its usual name, which Debian does not give it. A handle is a
        # `struct link_map`, and the loader first compares what is asked for with its second field, the name.
        duplicate = ctypes.CDLL(None).strdup
        duplicate.restype = ctypes.c_void_p
        (ctypes.c_void_p * 2).from_address(library._handle)[1] = duplicate(_MPICH_NAME.encode())


def _is_about_an_absent_mpi(line: str) -> bool:
    return line.endswith(_ABSENT) and os.path.basename(line.partition(": ")[0]).startswith("libmpi")


def _file_of(function: object) -> str:
    address = ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            start, end = (int(word, 16) for word in line.partition(" ")[0].split("-"))
            if start <= address < end:
                return line[line.index("/") : -1]
    raise LookupError(address)
