import functools
import itertools
import random

import pytest

from hcrt.worker.reentry import memos

VALUES = [0, 1, 1.0, "a", (1,), (), None]


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("size", [None, 1, 5])
@pytest.mark.parametrize("seed", range(5))
def test_a_refilled_cache_answers_as_the_original_does(seed, size, typed):
    def counting(first):
        numbers = itertools.count(first)
        return functools.lru_cache(size, typed)(lambda *_, **__: {"number": next(numbers)})

    def calls(count):
        for _ in range(count):
            keywords = {name: draws.choice(VALUES) for name in draws.sample("xy", draws.choice([0, 0, 1, 2]))}
            yield draws.choices(VALUES, k=draws.randrange(3)), keywords

    draws, original = random.Random(seed), counting(0)
    for arguments, keywords in calls(50):
        original(*arguments, **keywords)
    copy = counting(original.cache_info().misses)
    memos.refill(copy, memos.entries(original))
    for arguments, keywords in calls(200):
        assert copy(*arguments, **keywords) == original(*arguments, **keywords)
