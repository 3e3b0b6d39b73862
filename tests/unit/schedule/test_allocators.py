import random
from itertools import combinations
from math import comb

import pytest

from hcrt.errors import Refused
from hcrt.schedule.allocators import parse_allocator
from hcrt.schedule.checks import check_size
from hcrt.schedule.codes import BinaryCode, GrayCode, any_subcube, extended_orders
from hcrt.schedule.nodeset import node_set, subcube_set
from hcrt.schedule.records import Options
from hcrt.topology.subcube import Subcube
from tests.helpers.schedule import CALL, VECTORS, Bench, cube


def from_paper(code, parameters):
    return code([dimension - 1 for dimension in parameters])


def subcubes(n, k):
    masks = [sum(1 << bit for bit in bits) for bits in combinations(range(n), k)]
    return [Subcube(base, free) for free in masks for base in range(1 << n) if not base & free]


@pytest.mark.parametrize(("code", "key"), [(GrayCode, "fig2_gray_codes"), (BinaryCode, "fig3_binary_codes")])
def test_extended_codes_are_the_papers(code, key):
    for figure in VECTORS[key]:
        listed = from_paper(code, figure["parameters"])
        assert [f"{listed.node(position):03b}" for position in range(8)] == figure["code"]


@pytest.mark.parametrize(
    ("code", "key"), [(BinaryCode, "table1_binary_codes"), (GrayCode, "table2_gray_codes")]
)
def test_recognition_reproduces_the_papers_tables(code, key):
    codes = [from_paper(code, parameters) for parameters in VECTORS["ten_codes_for_q5"]]
    counts = [
        [
            sum(any(each.first(subcube_set(s), k) for each in codes[:h]) for s in subcubes(5, k))
            for h in range(1, 11)
        ]
        for k in range(6)
    ]
    assert counts == VECTORS[key]["counts"]


def test_gray_windows_are_searched_in_order_and_the_last_wraps():
    for k, names in enumerate(VECTORS["derived_gray_windows_q4"]["subcubes"]):
        assert [cube(4).subcube_name(window) for window in GrayCode(range(4)).windows(k)] == names


@pytest.mark.parametrize("code", [BinaryCode, GrayCode])
def test_the_first_window_is_the_first_free_one_of_the_list(code):
    draws = random.Random(1)
    for _ in range(1500):
        n = draws.randrange(7)
        listed, k, share = code(draws.sample(range(n), n)), draws.randint(0, n), draws.random() ** 0.3
        free = {node for node in range(1 << n) if draws.random() < share}
        expected = next((window for window in listed.windows(k) if free.issuperset(window.nodes)), None)
        assert listed.first(node_set(free), k) == expected


def test_complete_recognition_misses_no_subcube():
    draws = random.Random(2)
    for _ in range(600):
        n = draws.randrange(7)
        k, share = draws.randint(0, n), draws.random() ** 0.5
        free = {node for node in range(1 << n) if draws.random() < share}
        expected = [each for each in subcubes(n, k) if free.issuperset(each.nodes)]
        found = any_subcube(node_set(free), n, k)
        assert found in expected if expected else found is None


@pytest.mark.parametrize(("n", "needed"), VECTORS["codes_needed_for_complete_binary_recognition"].items())
def test_the_fewest_extended_codes_recognise_everything(n, needed):
    orders = list(extended_orders(n := int(n)))
    assert len(orders) == needed
    assert orders[0] == list(range(n))
    assert all(sorted(order) == orders[0] for order in orders)
    assert all(len({frozenset(order[:k]) for order in orders}) == comb(n, k) for k in range(n + 1))


def test_more_codes_by_name_recognise_more():
    def recognised(name):
        allocator = parse_allocator(name, cube(5))
        return sum(allocator.find(subcube_set(each), 2) is not None for each in subcubes(5, 2))

    assert [recognised(name) for name in ("buddy", "buddy:10", "gray", "gray:99")] == [8, 80, 16, 80]


@pytest.mark.parametrize("allocator", ["gray", "buddy"])
def test_figure_5(allocator):
    figure, bench = VECTORS["fig5_allocation"], Bench(16, allocator)
    places = [bench.where(bench.start(1 << k)) for k in figure["request_dimensions"]]
    assert places == [task["subcube"] for task in figure[allocator]]


@pytest.mark.parametrize("allocator", ["gray", "buddy", "gray:3", "complete"])
def test_without_releases_a_request_is_granted_whenever_enough_nodes_are_free(allocator):
    draws = random.Random(3)
    for _ in range(40):
        bench, free = Bench(32, allocator), 32
        while free:
            size = 1 << draws.randrange(free.bit_length())
            assert "+" not in bench.where(bench.start(size))
            free -= size


@pytest.mark.parametrize("name", ["best", "gray:0", "gray:", "auto:2", "buddy:x", "gray:1:2", ""])
def test_an_unknown_allocator_is_refused(name):
    with pytest.raises(Refused, match="unknown allocator"):
        parse_allocator(name, cube(2))


def test_six_nodes_are_four_and_two_unless_the_allocator_rounds_up():
    exact, rounded = Bench(), Bench(allocator="gray")
    assert exact.where(exact.start(6)) == "0**+11*"
    assert exact.where(exact.start(2)) == "10*"
    assert len(rounded.grants[rounded.start(6)].nodes) == 6
    rounded.submit(1)
    assert rounded.plan() == []


@pytest.mark.parametrize(
    ("allocator", "options", "starts"),
    [("auto", {}, True), ("flat", {}, True), ("auto", {"split": False}, False), ("complete", {}, False)],
)
def test_only_a_job_that_may_be_split_starts_on_scattered_nodes(allocator, options, starts):
    bench = Bench(allocator=allocator)
    bench.start_on("000", movable=False), bench.start_on("111", movable=False)
    job = bench.submit(4, **options)
    assert bench.plan() == [job] * starts


def test_auto_finds_a_subcube_that_is_no_window():
    bench = Bench()
    bench.start_on("**0", movable=False)
    assert bench.where(bench.start(4)) == "**1"


def test_a_job_stays_within_the_subcube_that_it_names():
    bench = Bench(allocator="buddy")
    assert bench.where(bench.start(2, on="x01")) == "*01"
    assert bench.where(bench.start(1, on="1*1")) == "111"
    waiting = bench.submit(2, on="1*1")
    assert bench.plan() == []
    assert bench.reason(waiting) == "waiting its turn for 2 nodes in 1*1"


@pytest.mark.parametrize("topology", ["torus-cube:3x2x4", "tree-cube:3"])
def test_a_subcube_lies_within_one_cube_and_a_larger_job_takes_several(topology):
    bench = Bench(None, topology=topology)
    nodes = bench.grants[job := bench.start(4)].nodes
    assert len({bench.network.cube_of(node) for node in nodes}) == 1
    bench.finish(job)
    assert sorted(bench.grants[bench.start(bench.network.size)].nodes) == sorted(bench.network.nodes)


def test_one_machine_is_preferred_to_an_earlier_window():
    bench = Bench(machines=2)
    for node in ("000", "001"):
        bench.start_on(node, movable=False)
    assert bench.where(bench.start(4)) == "1**"


def test_a_rank_has_its_threads_and_gpus_on_one_machine():
    bench = Bench(12, machines=3, gpus=2)
    grant = bench.grants[bench.start(3, threads=3, gpus=2)]
    machines = [bench.sites[node].machine for node in grant.nodes]
    assert [set(machines[at : at + 3]) for at in (0, 3, 6)] == [{"m0"}, {"m1"}, {"m2"}]
    assert grant.gpus == (("0", "1"),) * 3
    waiting = bench.submit(1, gpus=1)
    assert bench.plan() == []
    assert bench.finish(grant.jobs[0]) == [waiting]


def test_a_function_prefers_a_warm_crew_but_not_a_split_one():
    bench = Bench()
    bench.core.warm |= {(0, 7), (6, 7)}
    assert bench.grants[bench.start(2)].nodes == (0, 1)
    assert bench.grants[bench.start(2, task=CALL)].nodes == (6, 7)


def test_the_same_nodes_always_come_in_the_same_order():
    draws, orders = random.Random(4), {}
    for _ in range(300):
        bench = Bench()
        for node in draws.sample(bench.network.nodes, taken := draws.randrange(6)):
            bench.core.drain(0.0, node)
        nodes = bench.grants[bench.start(draws.randint(1, 8 - taken))].nodes
        assert orders.setdefault(frozenset(nodes), nodes) == nodes
    assert len(orders) > 50


@pytest.mark.parametrize(
    ("launch", "options", "message"),
    [
        ({}, {"ranks": 0}, "ranks is 0"),
        ({}, {"ranks": 9}, "needs 9 nodes, but the cube has 8"),
        ({}, {"ranks": 10**30}, "the cube has 8"),
        ({}, {"ranks": 3, "threads": 3}, "3 ranks of 3 threads"),
        ({}, {"timeout": 0.0}, "timeout is 0"),
        ({}, {"on": "2**"}, "no subcube"),
        ({}, {"ranks": 4, "on": "00*"}, r"00\* has 2"),
        ({}, {"after": ((1, 1),)}, "no job 1"),
        ({}, {"gpus": 1}, "1 GPU for each"),
        ({"machines": 2}, {"threads": 5}, "fewer threads"),
        ({"machines": 2, "gpus": 3}, {"ranks": 3, "gpus": 2}, "2 GPUs for each"),
        ({"size": 6, "allocator": "gray"}, {"ranks": 6}, "use the allocator auto"),
        ({"size": None, "topology": "torus-cube:2x2x2"}, {"ranks": 4, "split": False}, "split = false"),
    ],
)
def test_a_job_that_could_never_run_is_refused(launch, options, message):
    with pytest.raises(Refused, match=message):
        Bench(**launch).core.check(Options(**options))


def test_sizes_can_be_checked_before_a_launch():
    check_size(Options(ranks=2, threads=3, gpus=4), 6)
    with pytest.raises(Refused, match="the cube has 6"):
        check_size(Options(ranks=7), 6)


def test_a_function_waits_for_a_subcube_only_while_the_jobs_on_it_may_be_short():
    bench = Bench(4)
    bench.start_on("00", movable=False)
    short = bench.submit(task=CALL, on="11")
    [run] = bench.core.plan(0.0)
    pair = bench.submit(2, task=CALL)
    assert bench.plan() == []
    bench.core.began(0.0, run.grant.id, short)  # The nodes report only a job that lasts.
    assert bench.plan() == [pair]
    assert set(bench.grants[pair].nodes) == {0b01, 0b10}
