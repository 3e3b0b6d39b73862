"""Tells installed Python files from the user's own."""

import contextlib
import functools
import glob
import os
import sys

STANDARD = os.path.dirname(os.__file__) + os.sep
HCRT = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_installed(path: str) -> bool:
    """Return whether a file is Python's, hcrt's, or one that an installer has put anywhere."""
    if path.startswith((STANDARD, HCRT, "<frozen")) or "/site-packages/" in path or "/dist-packages/" in path:
        return True
    return bool(release_of(path))


def release_of(path: str) -> str:
    """Return the name and version of the distribution that has installed a file, or ""."""
    for folder in sys.path:
        if isinstance(folder, str) and path.startswith(f"{folder}/"):
            name = path[len(folder) + 1 :].partition("/")[0]
            if release := _installed_in(folder).get(name):
                return release
    return ""


@functools.cache
def _installed_in(folder: str) -> dict[str, str]:
    """Return the names in a folder that the records of pip and the like list, each with its distribution."""
    names: dict[str, str] = {}
    for record in sorted(glob.glob(f"{glob.escape(folder)}/*.dist-info/RECORD")):
        release = os.path.basename(os.path.dirname(record))
        with contextlib.suppress(OSError), open(record, errors="replace") as file:
            names |= dict.fromkeys((line.partition(",")[0].partition("/")[0] for line in file), release)
    return names
