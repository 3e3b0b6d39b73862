"""Where the `hcrt` program begins. Its imports wait until a Ctrl-C among them can be caught."""

import io
import os
import sys

_INTERRUPTED = 130


def main() -> None:
    try:
        _open_closed_streams()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # A name may hold what the locale cannot show.
        from hcrt.cli.verbs import cli

        cli(prog_name="hcrt")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _open_closed_streams() -> None:
    """After `>&-` the next file to be opened would become stdout, here and in every process of a launch."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(null := os.open(os.devnull, os.O_RDWR), fd)
            os.set_inheritable(fd, True)
            if null != fd:
                os.close(null)
            setattr(sys, name, open(fd, "w" if fd else "r", closefd=False))  # noqa: SIM115
