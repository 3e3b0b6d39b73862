import json
import pickle
from collections import OrderedDict
from fractions import Fraction

import numpy as np
import pytest

from hcrt.store.results import to_stored


@pytest.mark.parametrize("value", [None, True, -3, 0.1, "é\n", [1, [2.0]], {"a": {"b": None}}])
def test_plain_values_need_no_pickle(value):
    text, pickled = to_stored(value)
    assert pickled is None
    assert repr(json.loads(text)) == repr(value)
    assert b"\n" not in text


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ((1, 2), [1, 2]),
        ({1: "a"}, {"1": "a"}),
        (OrderedDict(a=1), {"a": 1}),
        ({"mean": np.float64(0.5)}, {"mean": 0.5}),
        (np.arange(3), [0, 1, 2]),
        (float("inf"), "inf"),
        (2**70, "1180591620717411303424"),
        (Fraction(1, 3), "Fraction(1, 3)"),
        ("\udcff", "'\\udcff'"),
    ],
)
def test_other_values_are_pickled_and_sketched(value, shown):
    text, pickled = to_stored(value)
    assert json.loads(text) == shown
    assert repr(pickle.loads(pickled)) == repr(value)


def test_large_deep_and_circular_values_stay_out_of_the_journal():
    circle = []
    circle.append(circle)
    for value in ("x" * 10**6, list(range(10**5)), np.zeros(10**6), 10**5000, circle):
        text, pickled = to_stored(value)
        assert len(text) < 200
        assert type(pickle.loads(pickled)) is type(value)
