"""An exception as the cause of a job's failure: one line that follows "rank 3 " in a sentence."""

import signal
import traceback

_LONGEST = 300


def describe(error: BaseException, doing: str = "raised") -> str:
    if isinstance(error, SystemExit):
        text = f"called sys.exit({error.code!r})"
    else:
        lines = traceback.format_exception_only(error)
        text = f"{doing} {next(line for line in lines if not line.startswith(' '))}"
    return " ".join(text.split())[:_LONGEST].encode(errors="backslashreplace").decode()


def exit_code(error: BaseException) -> int:
    """Return what Python would exit with."""
    if not isinstance(error, SystemExit):
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)
