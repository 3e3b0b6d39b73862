"""Tells whether a file has changed, without reading it."""

import os

Stamp = tuple[int, int, int] | None


def stamp_of(path: str) -> Stamp:
    """Return a value that any change to the file changes, or None if there is no such file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino
