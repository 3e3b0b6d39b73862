"""A set that is rebuilt from its table behaves from then on as the original does."""

import random

import pytest

from hcrt.worker.reentry import sets


def stir(members, draws, count, keys):
    for _ in range(count):
        key, chance = draws.choice(keys), draws.random()
        if chance < 0.55:
            members.add(key)
        elif chance < 0.95:
            members.discard(key)
        elif members:
            members.pop()


@pytest.mark.parametrize("seed", range(200))
def test_a_rebuilt_set_keeps_the_order_of_the_original(seed):
    draws = random.Random(seed)
    keys = [draws.choice([n, n * 64, str(n), (n, n), n / 7]) for n in range(draws.choice([3, 10, 100, 2000]))]
    original, rebuilt = set(draws.sample(keys, draws.randrange(len(keys)))), {"stale"}
    stir(original, draws, draws.randrange(2 * len(keys)), keys)

    assert sets.refill(rebuilt, list(original), sets.table_of(original))

    for members in (original, rebuilt):
        stir(members, random.Random(seed), len(keys), keys)
    assert list(rebuilt) == list(original)
