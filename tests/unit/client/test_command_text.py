import re
import shlex

import pytest

from hcrt import Refused
from hcrt.client.options import as_words


@pytest.mark.parametrize(
    "text",
    ["a > b", "a>>b", "a 2>&1", "a < b", "a | b", "a && b", "a; b", "a &", "a 'x' >'y'", "a $(b)", "a `b`"],
)
def test_an_operator_of_the_shell_is_refused_with_the_cure(text):
    with pytest.raises(Refused, match=re.escape(f"sh -c {shlex.quote(text)}")):
        as_words(text)


@pytest.mark.parametrize(
    "text", ["a '>' b", 'a "x|y"', r"a \; b", r'a "x\">y"', "sh -c 'a > b && c'", "a $b"]
)
def test_a_quoted_one_is_text(text):
    assert as_words(text) == tuple(shlex.split(text))
