"""The exceptions that users see."""


class Refused(ValueError):
    """Input that hcrt cannot accept. The message names the cause and the cure, and needs no traceback."""


class JobFailed(RuntimeError):
    """A job died, exited with a code other than 0, was killed, or lost a job that it depends on."""

    def __init__(
        self, message: str, returncode: int | None = None, stdout: str = "", stderr: str = ""
    ) -> None:
        super().__init__(message)
        self.returncode = returncode
        self.stdout = stdout
        self.stderr = stderr


class JobTimeout(JobFailed):
    """A job reached its time limit."""


class CubeLost(RuntimeError):
    """The launch could not start, or ended while it was still needed."""


class Unreachable(ConnectionError):
    """No path leads to the receiver of a message."""
