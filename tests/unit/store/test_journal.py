import os
import resource
import signal
import socket
import stat
import subprocess
import sys

import pytest

from hcrt.errors import Refused
from hcrt.schedule.records import (
    FORMAT,
    Command,
    Created,
    Launched,
    Noted,
    Options,
    Site,
    Started,
    Submitted,
)
from hcrt.store.journal import Journal, JournalReader, load
from hcrt.store.rundir import RunDirectory

FIRST = [Created(1.0, FORMAT), Submitted(1.0, 1, Command(("true",)), Options())]
RUNNING = [Launched(2.0, "hypercube", "auto", "backfill", [Site(0, "here")]), Started(3.0, 1, (0,))]


@pytest.fixture
def rundir(tmp_path):
    return RunDirectory.create(tmp_path / "run", FIRST)


def test_a_new_run_is_private_also_in_a_folder_that_was_there(tmp_path):
    (tmp_path / "old").mkdir(0o755)
    for name in ("old", "new/deep"):
        rundir = RunDirectory.create(tmp_path / name, FIRST)
        assert stat.S_IMODE(rundir.path.stat().st_mode) == 0o700
        assert os.listdir(rundir.path) == ["journal.jsonl"]
        assert JournalReader(rundir).read() == FIRST


def test_neither_a_run_nor_other_files_are_taken_over(rundir, tmp_path):
    tmp_path.chmod(0o755)
    with pytest.raises(Refused, match="already holds a run"):
        RunDirectory.create(rundir.path, FIRST[:1])
    with pytest.raises(Refused, match="holds other files"):
        RunDirectory.create(tmp_path, FIRST)
    assert JournalReader(rundir).read() == FIRST
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_there_is_one_writer_and_readers_do_not_disturb_it(rundir):
    assert not rundir.is_live()
    journal = Journal(rundir)
    load(rundir)
    assert rundir.is_live()
    with pytest.raises(Refused, match="in use"):
        Journal(rundir)
    journal.close()
    assert not rundir.is_live()


def test_a_killed_writer_leaves_no_lock(rundir):
    code = (
        "import sys; from hcrt.store.journal import Journal, RunDirectory; "
        "Journal(RunDirectory(sys.argv[1])); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, rundir.path], **pipes) as writer:
        writer.stdout.readline()
        assert rundir.is_live()
        writer.kill()
    assert not rundir.is_live()


def test_a_line_torn_at_any_byte_is_left_by_readers_and_dropped_by_the_writer(rundir):
    whole = rundir.journal.read_bytes()
    line = '{"event":"noted","time":2.0,"id":1,"reason":"é"}'.encode()
    for cut in range(len(line) + 1):
        rundir.journal.write_bytes(whole + line[:cut])
        reader = JournalReader(rundir)
        assert reader.read() == FIRST
        journal = Journal(rundir)
        journal.append(RUNNING)
        assert journal.replay().jobs[1].state == "running"
        journal.close()
        assert reader.read() == RUNNING
        assert reader.read() == []


def test_a_reader_can_skip_what_is_there(rundir):
    reader, journal = JournalReader(rundir), Journal(rundir)
    reader.skip()
    journal.append(RUNNING)
    journal.close()
    assert reader.read() == RUNNING


def test_an_append_that_does_not_fit_leaves_nothing(rundir):
    journal, before = Journal(rundir), rundir.journal.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            journal.append([Noted(2.0, 1, "short"), Noted(2.0, 1, "long" * 100)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert rundir.journal.read_bytes() == before
    journal.append(RUNNING)
    journal.close()
    assert JournalReader(rundir).read() == FIRST + RUNNING


def test_a_dead_run_shows_nothing_as_running(rundir):
    journal = Journal(rundir)
    journal.append(RUNNING)
    assert load(rundir).jobs[1].state == "running"
    journal.close()
    assert load(rundir).jobs[1].state == "queued"
    assert not load(rundir).holders


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"event":"begun","format":3}\n{"torn', "format 3.*upgrade hcrt"),
        (b"", "not a journal"),
        (b"\xff\xfe\n", "not a journal"),
        (b'{"event":"created","time":1,"format":1}\n\0\0\0\n', "line 2 is damaged"),
    ],
)
def test_a_journal_that_cannot_be_read_is_refused_and_left_alone(rundir, content, message):
    rundir.journal.write_bytes(content)
    with pytest.raises(Refused, match=message):
        load(rundir)
    with pytest.raises(Refused, match=message):
        Journal(rundir).replay()
    assert rundir.journal.read_bytes() == content


def test_the_socket_works_however_long_the_path(tmp_path):
    rundir = RunDirectory.create(tmp_path.joinpath(*["long" * 50] * 5), FIRST)
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        with rundir.socket_address() as address:
            server.bind(address)
        server.listen()
        with rundir.socket_address() as address:
            client.connect(address)
    assert (rundir.path / "socket").is_socket()
