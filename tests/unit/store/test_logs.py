import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hcrt.store import logs
from hcrt.store.logs import Line, frame, parse, runs

TEXT = st.lists(st.sampled_from([b"\n", b"\r", b"\xff", b"1o ", b"x", b"\0"])).map(b"".join)


@settings(derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 12), st.sampled_from("oeh"), TEXT)))
def test_every_stream_comes_back_byte_for_byte(pieces):
    lines = list(parse(b"".join(frame(*piece) for piece in pieces)))
    for source in {piece[:2] for piece in pieces}:
        written = b"".join(piece[2] for piece in pieces if piece[:2] == source)
        assert b"".join(line.text for line in lines if line[:2] == source) == written


@settings(derandomize=True)
@given(st.lists(st.tuples(st.sampled_from([1, 11]), st.sampled_from("oe"), TEXT)), TEXT)
def test_runs_hold_the_same_bytes_as_lines_in_the_same_order(pieces, torn):
    def by_byte(lines):
        return [(rank, stream, byte) for rank, stream, text in lines for byte in text]

    log = b"".join(frame(*piece) for piece in pieces) + torn
    assert by_byte(runs(log)) == by_byte(parse(log))


def test_the_format_is_as_documented():
    assert frame(3, "e", b"one\n\ntwo") == b"3e one\n3e \n3E two\n"
    assert frame(0, "o", b"") == b""


def test_a_torn_line_is_left_out():
    assert list(parse(b"0o whole\n1o to")) == [Line(0, "o", b"whole\n")]


@pytest.mark.parametrize("seed", range(50))
def test_a_jobs_output_is_that_of_the_attempts_that_led_to_its_end(tmp_path, seed):
    draws, log, output, checkpoints = random.Random(seed), b"", b"", []
    for number in range(40):
        act = draws.choice(["print", "print", "print", "save", "fail"])
        if act == "print":
            log, output = log + logs.frame(0, "o", b"%d\n" % number), output + b"%d\n" % number
        elif act == "save":
            checkpoints.append((len(log), output))
        elif log:
            log += logs.remark("queued again: a reason\nof two lines")
            checkpoints = checkpoints[: draws.randint(max(len(checkpoints) - 1, 0), len(checkpoints))]
            size, output = checkpoints[-1] if checkpoints else (0, b"")
            log += logs.remark(logs.GOES_ON.format(size)) if size else b""
    for chunks in ([log], log.splitlines(keepends=True)):
        lines = logs.parse(b"".join(log[start:end] for start, end in logs.output_spans(chunks)))
        assert b"".join(line.text for line in lines if line.stream == "o") == output
    (tmp_path / "log").write_bytes(log)
    assert logs.last_printed(tmp_path / "log") == (output.split() or [b""])[-1]
