"""A job's checkpoints. One file holds or names the state of all its ranks, so it counts whole or not at all.

Ranks on other machines than the host's write their states as *parts*, in a folder that the host has made.
Workers also keep the earlier content of the job's own files here, which goes with the checkpoints.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Mapping, Sequence
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from hcrt.store.files import make_folder, sync
from hcrt.wire.blob import Blob

_KEPT = 2  # The one before the newest is for when that turns out damaged.
_DAMAGE = msgspec.DecodeError, UnicodeDecodeError


class StatePart(NamedTuple):
    """A state that its node has written."""

    path: Path
    size: int
    xxh3: str


class WholeCheckpoint(NamedTuple):
    states: Sequence[Blob] = ()  # By rank.
    printed: Mapping[str, int] = {}


class _Contents(msgspec.Struct, omit_defaults=True):
    """The first line. The state of each rank that has no part follows it."""

    sizes: list[int]
    xxh3: list[str]
    parts: dict[int, str] = {}  # By rank, relative to the checkpoint's own folder.
    printed: dict[str, int] = {}  # The sizes that the job's "log" had, and the copies of streams "o" and "e".


def make_parts_folder(folder: Path) -> Path:
    """Make room for the next checkpoint's parts. The name is new, so whoever sees it shares the disk."""
    _remove_unused_parts(folder)
    make_folder(parts := folder / f"{secrets.token_hex(8)}.parts")
    return parts


def write_part(path: Path, state: Blob) -> str:
    """Return the state's checksum once it is on the disk."""
    with path.open("xb") as file:
        file.write(state.view)
        file.flush()
        os.fsync(file.fileno())
    sync(path.parent)
    return _digest(state)


def write(folder: Path, states: Sequence[Blob | StatePart], printed: Mapping[str, int] = {}) -> None:
    make_folder(folder)
    earlier = _files(folder)
    heading = _Contents(
        [state.size for state in states],
        [_digest(state) if isinstance(state, Blob) else state.xxh3 for state in states],
        {
            rank: f"{state.path.parent.name}/{state.path.name}"
            for rank, state in enumerate(states)
            if isinstance(state, StatePart)
        },
        dict(printed),
    )
    draft = folder / "draft"
    try:
        with draft.open("wb") as file:
            file.write(msgspec.json.encode(heading) + b"\n")
            file.writelines(state.view for state in states if isinstance(state, Blob))
            file.flush()
            os.fsync(file.fileno())
        draft.rename(folder / f"{int(earlier[0].stem) + 1 if earlier else 1}.checkpoint")
    finally:
        draft.unlink(missing_ok=True)
    sync(folder)
    for old in earlier[_KEPT - 1 :]:
        old.unlink()
    _remove_unused_parts(folder)


def read_newest(folder: Path) -> WholeCheckpoint:
    """Return the newest checkpoint that is whole, or else one with no states."""
    for path in _files(folder):
        with contextlib.suppress(OSError, *_DAMAGE), path.open("rb") as file:
            if checkpoint := _read(folder, file):
                return checkpoint
    return WholeCheckpoint()


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _read(folder: Path, file: BufferedReader) -> WholeCheckpoint | None:
    heading = _read_heading(file)
    sizes, parts = dict(enumerate(heading.sizes)), {rank: folder / at for rank, at in heading.parts.items()}
    inside = sum(size for rank, size in sizes.items() if rank not in parts)
    if min(heading.sizes, default=0) <= 0 or file.tell() + inside != os.fstat(file.fileno()).st_size:
        return None
    if any(part.stat().st_size != sizes.get(rank) for rank, part in parts.items()):
        return None
    states = [Blob.allocate(size) for size in heading.sizes]
    for rank, state in enumerate(states):
        with parts[rank].open("rb") if rank in parts else contextlib.nullcontext(file) as source:
            source.readinto(state.view)
    return WholeCheckpoint(states, heading.printed) if list(map(_digest, states)) == heading.xxh3 else None


def _read_heading(file: BufferedReader) -> _Contents:
    return msgspec.json.decode(file.readline(1 << 24), type=_Contents)


def _remove_unused_parts(folder: Path) -> None:
    """They are left by checkpoints that have been replaced, or that some rank has declined."""
    unused = {path.name for path in folder.glob("*.parts")}
    for path in _files(folder) if unused else ():
        with contextlib.suppress(*_DAMAGE), path.open("rb") as file:
            unused -= {part.partition("/")[0] for part in _read_heading(file).parts.values()}
    for name in unused:
        shutil.rmtree(folder / name, ignore_errors=True)


def _files(folder: Path) -> list[Path]:
    files = (path for path in folder.glob("*.checkpoint") if path.stem.isdecimal())
    return sorted(files, key=lambda path: int(path.stem), reverse=True)


def _digest(state: Blob) -> str:
    return xxhash.xxh3_64_hexdigest(state.view)
