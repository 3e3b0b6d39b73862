"""The lines that are shown of a failed job."""

import random

import pytest

from hcrt.store.excerpt import last_output
from hcrt.store.logs import frame, last_printed

FLOOD = frame(0, "e", b"all is well\n" * 20_000) + frame(12, "o", b"here too\n" * 20_000)


@pytest.fixture
def last(tmp_path):
    def last(log, reason="rank 1 exited with code 3", count=4):
        (tmp_path / "log").write_bytes(log)
        return [line.text.strip().decode() for line in last_output(tmp_path / "log", reason, count)]

    return last


@pytest.mark.parametrize(
    "reason",
    [
        "rank 1 exited with code 3",
        "it reached its time limit of 5 s; rank 0 has returned, and ranks 1, 12 have not",
    ],
)
def test_no_flood_from_its_peers_hides_the_rank_that_is_blamed(last, reason):
    assert last(FLOOD + frame(1, "o", b"step 9\n\n") + frame(1, "e", b"NaN") + FLOOD, reason) == [
        "step 9",
        "NaN",
    ]


def test_the_peers_speak_for_a_rank_that_is_silent(last):
    abort = b"Abort(3) on node 1 (rank 1 in comm 0): application called MPI_Abort(MPI_COMM_WORLD, 3)\n"
    assert last(frame(0, "e", b"no such mesh\n") + frame(1, "e", abort)) == ["no such mesh"]


def test_an_earlier_attempt_explains_nothing(last):
    log = frame(1, "e", b"old\n") + frame(0, "h", b"queued again: rank 1 failed\n")
    assert last(log) == []
    assert last(log + frame(1, "e", b"new\n")) == ["new"]


def test_what_an_earlier_attempt_printed_is_no_result(tmp_path):
    (tmp_path / "log").write_bytes(frame(0, "o", b"42\n") + frame(0, "h", b"queued again: it has changed\n"))
    assert last_printed(tmp_path / "log") == b""


def test_a_buffer_that_is_flushed_at_the_exit_does_not_hide_the_error(last):
    log = frame(1, "e", b"singular matrix\n") + frame(1, "o", b"a\nb\nc\nd\ne\n")
    assert last(log) == ["singular matrix", "c", "d", "e"]


def test_an_empty_or_torn_log_is_no_error(last):
    assert last(b"") == last(b"1e torn") == []


@pytest.mark.parametrize("seed", range(5))
def test_lines_of_any_length_come_whole_and_in_order(last, seed):
    draws = random.Random(seed)
    lines = [(draws.randrange(3), f"{n}" + "x" * draws.choice([0, 50, 70_000])) for n in range(60)]
    log = b"".join(frame(rank, "o", f"{text}\n".encode()) for rank, text in lines)
    assert last(log, count=15) == [text for rank, text in lines if rank == 1][-15:]
    assert last(log, "node 01 died", 15) == [text for _, text in lines][-15:]
