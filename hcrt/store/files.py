"""Makes files and folders survive a power loss. A name is on the disk only once its folder is synced."""

import errno
import os
from pathlib import Path


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems have no way to sync a folder.
            raise
    finally:
        os.close(fd)


def make_folder(path: Path, mode: int = 0o777) -> None:
    """Make a folder and its missing parents, each with its name on the disk."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode, exist_ok=True)
        if os.access(path.parent, os.R_OK):  # One that may only be written to cannot be opened.
            sync(path.parent)
