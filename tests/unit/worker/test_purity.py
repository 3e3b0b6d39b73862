import math
import os
import signal

import numpy as np
import pytest

from hcrt.worker.purity import is_pure

SCALE, HANDLE = 2, signal


def norm(x):
    return math.sqrt(sum(value * value for value in np.arange(x))) * SCALE


def total(x):
    from mpi4py import MPI

    return MPI.COMM_WORLD.allreduce(norm(x))


def imports_more(x):
    import resource

    return resource


def assigns(x):
    np.pi = x


def calls_helper(x):
    return assigns(x)


@pytest.mark.parametrize("function", [abs, math.sin, norm, total, lambda x: [x, os.getpid()]])
def test_a_call_that_only_computes_and_communicates_is_pure(function):
    assert is_pure(function, (3,), {})


@pytest.mark.parametrize(
    "function",
    [
        os.umask,
        print,
        eval,
        imports_more,
        assigns,
        calls_helper,
        lambda x: os.umask(x),
        lambda x: open(x),  # noqa: SIM115
        lambda x: HANDLE,
        lambda x: np.seterr(x),
        lambda x: [getattr(os, name) for name in x],
        lambda x: x.__class__,
        lambda x, call=os.umask: call(x),
        (lambda call: lambda x: call(x))(os.umask),
    ],
)
def test_a_call_that_could_reach_anything_else_is_not(function):
    assert not is_pure(function, (3,), {})


@pytest.mark.parametrize("value", [os.umask, [os.umask], np.array([os.umask]), signal])
def test_nor_is_one_that_is_given_anything_else(value):
    assert not is_pure(lambda x: x, (value,), {})
    assert not is_pure(lambda x: x, (), {"x": value})
