"""What a launch sends grows no faster than its nodes, as counted on the real code by benchmarks/scale.py."""

import random

import pytest

from benchmarks.scale import count
from hcrt.schedule.records import Context
from hcrt.wire.control import Plan, pack_plan, unpack_plan


@pytest.fixture(scope="module")
def small():
    return count(machines=4, each=16)


def growth(small, large):
    return {
        (event, unit): large[event][unit] / small[event][unit] for event in small for unit in small[event]
    }


def test_four_times_the_machines_cost_four_times_as_much(small):
    grown = growth(small, count(machines=16, each=16))
    # Every machine needs every rank's address, so only the messages of a job's exchange can stay linear.
    linear = {key: times for key, times in grown.items() if "PMI" not in key[0]}
    assert max(*linear.values(), grown["that job's PMI exchange", "messages"]) < 6, grown


def test_addresses_go_once_to_each_machine_however_many_nodes_it_has(small):
    grown = growth(small, count(machines=4, each=64))
    assert max(times for (event, _), times in grown.items() if "PMI" in event) < 4.5, grown


def test_a_packed_plan_keeps_any_order_of_nodes():
    draws = random.Random(0)
    for size in range(1, 60):
        nodes = draws.sample(range(64), size) if size % 2 else range(size, 0, -2)
        machines = [node // 8 for node in nodes]
        plan = Plan(
            "w", tuple(nodes), machines, ("a",), 1, "/", None, Context(0.0, 1, "/"), {}, False, 0, 0, []
        )
        assert unpack_plan(pack_plan(plan)) == plan
