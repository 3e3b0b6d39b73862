from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from hcrt.client.options import make_options, parse_duration
from hcrt.errors import Refused
from hcrt.schedule.records import Options


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (90, 90),
        ("1.5", 1.5),
        ("250ms", 0.25),
        ("10m", 600),
        ("10 min", 600),
        ("1h30m", 5400),
        ("01:30:00", 5400),
        ("1-00:00:01", 86401),
        (timedelta(minutes=1), 60),
    ],
)
def test_durations(value, seconds):
    assert parse_duration(value) == seconds


@pytest.mark.parametrize("value", ["", "soon", "10:00", "1h30", "-1", -1, "nan", float("inf"), True, [1]])
def test_what_is_no_duration(value):
    with pytest.raises(Refused, match="no duration"):
        parse_duration(value)


def test_values_are_brought_into_one_form():
    options = make_options(
        Options(),
        ranks=np.int64(4),
        retries="2",
        split="FALSE",
        timeout="1m",
        cwd=Path("a b"),
        env={"N": 1, "P": Path("/x")},
        launcher="run -n {ranks} 'a b'",
        after=iter([7, 1, 3, 2, 2]),
        name="caf\udce9",
    )
    assert options == Options(
        ranks=4,
        retries=2,
        split=False,
        timeout=60,
        cwd="a b",
        env=(("N", "1"), ("P", "/x")),
        launcher=("run", "-n", "{ranks}", "a b"),
        after=((1, 3), (7, 7)),
        name="caf\\xe9",
    )


def test_options_build_on_their_base():
    base = make_options(Options(), ranks=2, timeout=5, env={"A": "1", "B": "1"})
    assert make_options(base, timeout=None, env={"B": "2"}) == Options(ranks=2, env=(("A", "1"), ("B", "2")))


def test_every_option_can_be_given():
    assert make_options(Options(ranks=3), **dict.fromkeys(Options.__struct_fields__)) == Options()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rank": 2}, 'did you mean "ranks"'),
        ({"ranks": 0}, "ranks: must be at least 1"),
        ({"ranks": 2.5}, "ranks: expected a whole number"),
        ({"ranks": True}, "ranks: expected a whole number"),
        ({"priority": 10**30}, "priority: must be at most"),
        ({"timeout": 0}, "timeout: must be more than 0"),
        ({"fresh": "perhaps"}, "fresh: expected true or false"),
        ({"name": "a\0b"}, "name: .*NUL"),
        ({"name": "\ud800"}, "name: .*not UTF-8"),
        ({"cwd": "\udcff"}, "cwd: .*not UTF-8"),
        ({"env": ["A=1"]}, "env: expected a table"),
        ({"env": {"A=B": "1"}}, "env: .*cannot be the name"),
        ({"env": {"A": None}}, "env: expected text"),
        ({"launcher": "run 'x"}, "launcher: cannot split"),
        ({"after": ["mesh"]}, "after: expected a whole number"),
    ],
)
def test_refusals_name_the_option(given, message):
    with pytest.raises(Refused, match=message):
        make_options(Options(), **given)
