"""What the journal refers to is on the disk, name and all, before the journal says so."""

import os
from pathlib import Path

import pytest

from hcrt.host.recorder import Recorder
from hcrt.schedule.records import FORMAT, Created, Ended
from hcrt.store import checkpoints
from hcrt.store.rundir import RunDirectory
from hcrt.wire.blob import Blob
from hcrt.wire.loop import Loop


@pytest.fixture
def synced(monkeypatch, tmp_path):
    """By path, the names in a folder or the size of the journal when it was last synced."""
    found, fsync, journal = {}, os.fsync, tmp_path / "new/run/journal.jsonl"

    def spy(fd):
        path = Path(os.readlink(f"/proc/self/fd/{fd}"))
        found[path] = set(os.listdir(path)) if path.is_dir() else journal.exists() and journal.stat().st_size
        fsync(fd)

    monkeypatch.setattr(os, "fsync", spy)
    return found


def has_its_name(path, top, synced):
    steps = [path, *path.parents][: len(path.relative_to(top).parts)]
    return all(step.name in synced.get(step.parent, ()) for step in steps)


def test_every_file_of_a_run_can_be_reached_after_a_power_loss(tmp_path, synced):
    rundir = RunDirectory.create(tmp_path / "new/run", [Created(0.0, FORMAT)])
    assert has_its_name(rundir.journal, tmp_path, synced)

    recorder, before = Recorder(Loop(), rundir, durable=True), rundir.journal.stat().st_size
    recorder.log(1, b"0o text\n")
    recorder.store_result(1, b"a pickle")
    recorder.write([Ended(0.0, 1, "done", pickled=True)])
    recorder.wait()
    assert synced[rundir.result(1)] == before < rundir.journal.stat().st_size
    assert has_its_name(rundir.result(1), tmp_path, synced)

    checkpoints.write(rundir.checkpoints(1), [Blob.of(b"state")])
    assert has_its_name(rundir.checkpoints(1) / "1.checkpoint", tmp_path, synced)

    recorder.close()
    assert rundir.log(1) in synced and has_its_name(rundir.log(1), tmp_path, synced)


def test_callbacks_come_in_order_once_all_before_them_is_written(tmp_path):
    rundir, seen = RunDirectory.create(tmp_path / "run", [Created(0.0, FORMAT)]), []
    recorder = Recorder(Loop(), rundir, durable=True)
    recorder.when_written(lambda: seen.append("at once"))
    for job in (1, 1234):
        recorder.log(job, b"0o text\n")
        recorder.remark(job + 1, "it has no log to add to")
        recorder.when_written(lambda job=job: seen.append((job, rundir.log(job).read_bytes())))
        recorder.flush()
    assert seen == ["at once"] and recorder.read_log(1234) == b"0o text\n"
    recorder.close()
    assert seen[1:] == [(1, b"0o text\n"), (1234, b"0o text\n")]
    assert set(rundir.path.rglob("[0-9]*.log")) == {
        rundir.path / "logs/1.log",
        rundir.path / "logs/1000/1234.log",
    }


def test_files_that_format_1_left_in_one_folder_are_still_found(tmp_path):
    for name in ("logs/1234.log", "results/1234.pickle"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    rundir = RunDirectory(tmp_path)
    assert rundir.log(1234).exists() and rundir.result(1234).exists()
    assert rundir.result(2345) == tmp_path / "results/2000/2345.pickle"
