import argparse
import asyncio.base_events
import contextlib
import inspect
import sys
import tarfile
import weakref
from pathlib import Path
from types import CodeType

import pytest

from hcrt.worker.reentry import stacks


def waiting(*_, **__):
    return list(stacks.operands(sys._getframe(1)).values())


def swap(old, new):
    frame = sys._getframe(1)
    (place,) = (place for place, value in stacks.operands(frame).items() if value == old)
    stacks.replace(frame, place, new)


def codes_in(code):
    yield code
    for constant in code.co_consts:
        yield from codes_in(constant) if isinstance(constant, CodeType) else ()


@pytest.mark.parametrize("module", [argparse, asyncio.base_events, contextlib, inspect, tarfile])
def test_the_stack_is_never_deeper_than_the_compiler_has_allowed(module):
    for code in codes_in(compile(inspect.getsource(module), "", "exec")):
        assert max(stacks.depths(code).values()) <= code.co_stacksize


def test_only_what_waits_for_the_call_is_an_operand():
    first, second, more = 1.5, Path("b"), {"key": 3}
    assert waiting(first) == []
    assert (first, second, waiting(7, key=8))[-1] == [first, second]
    assert dict(first=first * 2, rest=waiting(*second.parts, **more))["rest"] == [3.0]  # noqa: C408
    assert (lambda: [first, waiting()])()[-1] == [first]
    assert next((second, waiting()) for _ in range(1))[-1] == [second]
    namespace = {"waiting": waiting}
    exec("found = 2.5, waiting()", namespace)
    assert namespace["found"] == (2.5, [2.5])


def test_what_belongs_to_a_block_is_no_operand():
    for number in range(100):  # The interpreter specialises the code meanwhile.
        with contextlib.nullcontext():
            try:
                raise KeyError
            except KeyError:
                assert [value for value in (number, waiting())[-1] if value is not None] == [number]


@pytest.mark.parametrize("new", [None, 7, 2.5, "text"])
def test_an_operand_is_replaced_and_its_variable_is_not(new):
    old = float("1.5")
    count = sys.getrefcount(old)
    for _ in range(100):
        assert (old, swap(old, new)) == (new, None)
    assert old == 1.5 and sys.getrefcount(old) == count


def test_a_replaced_operand_is_freed_and_so_is_the_new_one():
    freed = []

    def watched(*members):
        weakref.finalize(made := set(members), freed.append, members)
        return made

    pair = watched(1), swap({1}, watched(2))
    assert (pair, freed) == (({2}, None), [(1,)])
    del pair
    assert freed == [(1,), (2,)]
