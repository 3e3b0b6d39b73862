"""The exceptions that users see."""

from collections.abc import Callable
from functools import cached_property
from typing import Any


class Refused(ValueError):
    """Input that hcrt cannot accept. The message names the cause and the cure, and needs no traceback."""


class JobFailed(RuntimeError):
    """A job died, exited with a code other than 0, was killed, or lost a job that it depends on."""

    def __init__(
        self,
        message: str,
        returncode: int | None = None,
        stdout: str | Callable[[], str] = "",
        stderr: str | Callable[[], str] = "",
    ) -> None:
        """Output can be long, so it may be given as a function that reads it when it is asked for."""
        super().__init__(message)
        self.returncode = returncode
        self._output = stdout, stderr

    @cached_property
    def stdout(self) -> str:
        return text() if callable(text := self._output[0]) else text

    @cached_property
    def stderr(self) -> str:
        return text() if callable(text := self._output[1]) else text

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, vars(self) | {"_output": (self.stdout, self.stderr)}


class JobTimeout(JobFailed):
    """A job reached its time limit."""


class CubeLost(RuntimeError):
    """The launch could not start, or ended while it was still needed."""


class Unreachable(ConnectionError):
    """No path leads to the receiver of a message."""
