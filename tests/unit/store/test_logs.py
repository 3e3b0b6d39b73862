from hypothesis import given, settings
from hypothesis import strategies as st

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
