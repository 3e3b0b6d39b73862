"""Runs in any Python that a parallel job's wrapper script starts, since this folder is on its PYTHONPATH.

A rank that raises would wait in MPI_Finalize for peers that wait for it. This makes it abort instead.
The interpreter may be any, so nothing here needs hcrt or a recent Python.
"""

import os
import sys

_print_traceback = sys.excepthook


def _abort_at_exit(*error):  # type: ignore[no-untyped-def]
    _print_traceback(*error)
    if "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(1)


sys.excepthook = _abort_at_exit

# Make way for the interpreter's own module of this name, if it has one.
sys.path.remove(os.path.dirname(__file__))
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError:
    sys.modules[__name__] = _this
