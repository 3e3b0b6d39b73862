import resource
from contextlib import contextmanager
from pathlib import Path

import pytest

from hcrt.store import checkpoints
from hcrt.wire.blob import Blob


def write(folder, *states):
    checkpoints.write(folder, [Blob.of(state) for state in states])


def read(folder):
    return [bytes(state.view) for state in checkpoints.read_newest(folder).states] or None


def names(folder):
    return {path.name for path in folder.iterdir()}


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_the_two_newest_are_kept(tmp_path):
    for number in range(1, 12):
        write(tmp_path, b"a%d" % number, b"b")
    assert names(tmp_path) == {"10.checkpoint", "11.checkpoint"}
    assert read(tmp_path) == [b"a11", b"b"]


def test_damage_at_any_byte_brings_back_the_one_before(tmp_path):
    write(tmp_path, b"old 0", b"old 1")
    write(tmp_path, b"new 0", b"new 1")
    newest = tmp_path / "2.checkpoint"
    whole = newest.read_bytes()
    for place, byte in enumerate(whole):
        flips = [whole[:place] + bytes([byte ^ 1 << bit]) + whole[place + 1 :] for bit in range(8)]
        for damaged in [whole[:place], *flips]:
            newest.write_bytes(damaged)
            assert read(tmp_path) == [b"old 0", b"old 1"]
    (tmp_path / "1.checkpoint").unlink()
    assert read(tmp_path) is None


def test_one_that_does_not_fit_leaves_the_others(tmp_path):
    write(tmp_path, b"first")
    write(tmp_path, b"second")
    with files_limited_to(100), pytest.raises(OSError):
        write(tmp_path, bytes(90))
    assert names(tmp_path) == {"1.checkpoint", "2.checkpoint"}
    assert read(tmp_path) == [b"second"]


def test_the_draft_of_a_killed_writer_is_never_read(tmp_path):
    write(tmp_path, b"whole")
    (tmp_path / "draft").write_bytes(b"half")
    assert read(tmp_path) == [b"whole"]
    write(tmp_path, b"next")
    assert names(tmp_path) == {"1.checkpoint", "2.checkpoint"}


def write_with_part(folder, inside, apart):
    path = checkpoints.make_parts_folder(folder) / "0"
    part = checkpoints.StatePart(path, len(apart), checkpoints.write_part(path, Blob.of(apart)))
    checkpoints.write(folder, [part, Blob.of(inside)])
    return path


@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda path: path.write_bytes(b"NEW"), lambda path: path.write_bytes(b"")]
)
def test_a_checkpoint_counts_only_with_all_its_parts(tmp_path, harm):
    write_with_part(tmp_path, b"first", b"old")
    newest = write_with_part(tmp_path, b"second", b"new")
    assert read(tmp_path) == [b"new", b"second"]
    harm(newest)
    assert read(tmp_path) == [b"old", b"first"]


def test_only_the_parts_of_kept_checkpoints_stay(tmp_path):
    parts = []
    for _ in range(4):
        checkpoints.write_part(checkpoints.make_parts_folder(tmp_path) / "0", Blob.of(b"declined"))
        parts.append(write_with_part(tmp_path, b"inside", b"apart").parent.name)
    assert names(tmp_path) == {"3.checkpoint", "4.checkpoint", *parts[2:]}
