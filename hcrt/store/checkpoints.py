"""A job's checkpoints: one file holds the state of all its ranks, so it is there whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec
import xxhash

from hcrt.store.files import make_folder, sync
from hcrt.wire.blob import Blob

_KEPT = 2  # The one before the newest is for when that turns out damaged.


class _Contents(msgspec.Struct):
    """The first line. Each rank's state follows it."""

    sizes: list[int]
    xxh3: list[str]


def write(folder: Path, states: Sequence[Blob]) -> None:
    make_folder(folder)
    earlier = _files(folder)
    heading = _Contents([state.size for state in states], [_digest(state) for state in states])
    draft = folder / "draft"
    try:
        with draft.open("wb") as file:
            file.write(msgspec.json.encode(heading) + b"\n")
            file.writelines(state.view for state in states)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(folder / f"{int(earlier[0].stem) + 1 if earlier else 1}.checkpoint")
    finally:
        draft.unlink(missing_ok=True)
    sync(folder)
    for old in earlier[_KEPT - 1 :]:
        old.unlink()


def read_newest(folder: Path) -> list[Blob] | None:
    """Return each rank's state from the newest checkpoint that is whole, if any is."""
    for path in _files(folder):
        with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeDecodeError), path.open("rb") as file:
            heading = msgspec.json.decode(file.readline(1 << 24), type=_Contents)
            if min(heading.sizes, default=0) > 0 and file.tell() + sum(heading.sizes) == path.stat().st_size:
                states = [Blob.allocate(size) for size in heading.sizes]
                for state in states:
                    file.readinto(state.view)
                if [_digest(state) for state in states] == heading.xxh3:
                    return states
    return None


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _files(folder: Path) -> list[Path]:
    files = (path for path in folder.glob("*.checkpoint") if path.stem.isdecimal())
    return sorted(files, key=lambda path: int(path.stem), reverse=True)


def _digest(state: Blob) -> str:
    return xxhash.xxh3_64_hexdigest(state.view)
