import random

import pytest

from hcrt.errors import Refused
from hcrt.schedule.allocators import parse_allocator
from hcrt.schedule.mover import FIRST_REST, LoopState
from hcrt.schedule.nodeset import subcube_set, union
from hcrt.schedule.planner import Task, compaction, full_compaction, least_movement, start_position
from hcrt.topology.faults import Faults
from hcrt.topology.routes import route
from hcrt.topology.subcube import position
from tests.helpers.schedule import VECTORS, Bench, cube

COUNTEREXAMPLES = VECTORS["derived_counterexamples"]


@pytest.mark.parametrize("allocator", ["auto", "gray"])
@pytest.mark.parametrize(
    "tasks",
    [
        VECTORS["fig7_migration"]["tasks"],
        COUNTEREXAMPLES["wrap_task_moves_a_module_up"]["tasks"],
        COUNTEREXAMPLES["no_downward_only_compaction"]["a1_with_wrap_task_last"],
        COUNTEREXAMPLES["two_tasks_meet_on_a_node"]["tasks"],
    ],
)
def test_compaction_follows_the_papers_paths(allocator, tasks):
    bench = Bench(1 << len(tasks[0]["source"]), allocator)
    network, jobs = bench.network, [bench.start_on(task["source"]) for task in tasks]
    bench.moves = bench.core.compact(0.0)
    paths = {
        each.job: sorted(
            [network.name(node) for node in route(network, *ends, Faults())]
            for ends in zip(each.source, each.target, strict=True)
        )
        for move in bench.moves
        for each in move.transfers
    }
    assert [paths[job] for job in jobs] == [task["paths"] for task in tasks]
    bench.land()
    assert [bench.where(job) for job in jobs] == [task["destination"] for task in tasks]
    assert bench.core.compact(1.0) == []


def test_jobs_that_take_each_others_nodes_share_a_move():
    bench = Bench(16)
    for task in VECTORS["fig7_migration"]["tasks"]:
        bench.start_on(task["source"])
    assert [sorted(each.job for each in move.transfers) for move in bench.core.compact(0.0)] == [
        [1, 2, 3],
        [4],
    ]


def test_eviction_finds_the_move_that_compaction_misses_beside_a_fault():
    case, bench = COUNTEREXAMPLES["a1_incomplete_with_a_fault"], Bench(4, "gray")
    bench.core.node_down(0.0, bench.network.parse_node(*case["faulty"]), "it died")
    job = bench.start_on(*case["occupied"])
    assert bench.core.compact(0.0) == case["a1_moves"]
    blocked = bench.submit(2)
    assert bench.plan() == []
    assert bench.land() == [blocked]
    assert [bench.where(job), bench.where(blocked)] == [case["working_move"][1], case["then_granted"]]


def test_a_window_starts_where_the_code_lists_it():
    for n in range(1, 6):
        for k in range(n + 1):
            starts = [start_position(window) for window in parse_allocator("gray", cube(n)).windows(k)]
            assert starts == [at << max(k - 1, 0) for at in range(len(starts))]


def blocked_states(n, count):
    """Yield states of a Gray allocator in which a request is blocked by fragmentation alone."""
    allocator, draws = parse_allocator("gray", cube(n)), random.Random(n)
    free, tasks = (1 << (1 << n)) - 1, []
    while count:
        k = draws.randrange(n)
        if window := allocator.find(free, k):
            tasks.append(Task(window))
            free ^= subcube_set(window)
            continue
        if free.bit_count() >> k:
            count -= 1
            yield allocator, free, tasks, 1 << k
        free |= subcube_set(tasks.pop(draws.randrange(len(tasks))).subcube)


@pytest.mark.parametrize("n", [4, 6])
def test_both_planners_admit_a_blocked_request_and_eviction_moves_far_less(n):
    moved = {least_movement: 0, full_compaction: 0}
    for allocator, free, tasks, size in blocked_states(n, 200):
        for planner in moved:
            plan = planner(allocator, free, tasks, size)
            after = [plan.targets.get(index, task.subcube) for index, task in enumerate(tasks)]
            assert [each.size for each in after + plan.granted] == [*(t.subcube.size for t in tasks), size]
            nodes = [node for each in after + plan.granted for node in each.nodes]
            assert len(nodes) == len(set(nodes))
            moved[planner] += plan.modules
    assert moved[least_movement] < 0.55 * moved[full_compaction]


def test_without_a_wrapping_task_compaction_moves_nothing_up():
    for allocator, free, tasks, _ in blocked_states(5, 200):
        if all(start_position(t.subcube) == min(map(position, t.subcube.nodes)) for t in tasks):
            targets = compaction(allocator, free, tasks)
            assert all(start_position(to) < start_position(tasks[at].subcube) for at, to in targets.items())
            assert union(targets.values()).bit_count() == sum(to.size for to in targets.values())


def fragmented(**mobility):
    """Return a bench on which a job of four nodes needs one module moved."""
    bench = Bench()
    bench.start_on("111", movable=False)
    return bench, bench.start_on("000", **mobility)


def test_a_job_gets_its_subcube_through_a_move_around_a_pinned_one():
    bench, mover = fragmented()
    wide = bench.submit(4)
    assert bench.plan() == []
    assert bench.reason(mover) == "to 110, making room for job 3"
    assert bench.reason(wide).startswith("0** is being cleared for it by moving job 2")
    assert bench.where(bench.start(2)) == "10*"
    assert bench.land() == [wide]
    assert (bench.where(wide), bench.where(mover), bench.run_state.jobs[mover].migrations) == (
        "0**",
        "110",
        1,
    )


def test_within_a_machine_no_job_is_moved_unasked_by_its_state():
    bench, _ = fragmented(state_bytes=10**10, step_seconds=5)
    wide = bench.submit(4)
    assert bench.plan() == [] and not bench.moves[0].by_state
    assert bench.land() == [wide]


def test_a_job_outside_a_loop_moves_once_it_has_run_for_a_while():
    bench, mover = fragmented(movable=False)
    bench.core.movable(0.0, mover)
    wide = bench.submit(4, split=False)
    assert (bench.plan(), bench.moves, bench.core.next_plan_at) == ([], [], FIRST_REST)
    bench.now = FIRST_REST
    bench.plan()
    assert bench.land() == [wide]


@pytest.mark.parametrize("options", [{}, {"gpus": 1}])
def test_a_job_that_has_no_state_or_holds_a_gpu_keeps_to_its_machine(options):
    bench = Bench(machines=2, gpus=2)
    first, job = bench.start(1, on="000", **options), bench.start(1, on="001", **options)
    bench.core.movable(0.0, job, LoopState(0, 0.0) if options else None)
    gpus = bench.grants[job].gpus
    bench.finish(first)
    with pytest.raises(Refused, match="cannot change machines"):
        bench.core.migrate(0.0, job, "100")
    bench.moves.append(bench.core.migrate(0.0, job, "011"))
    assert not bench.moves[0].by_state
    bench.land()
    assert (bench.where(job), bench.grants[job].gpus) == ("011", gpus)


def test_each_rank_of_a_job_on_two_machines_moves_within_its_own():
    bench = Bench(machines=2)
    job = bench.start_on("*00", movable=False)
    bench.core.movable(0.0, job)
    bench.core.drain(0.0, 0)
    bench.plan()
    [(transfer,)] = [move.transfers for move in bench.moves if not move.by_state]
    assert 0 not in transfer.target and [node >> 2 for node in transfer.target] == [0, 1]


def spanning(**mobility):
    """Return a bench on which a job of four nodes needs a job moved that spans two machines of one node."""
    bench = Bench(machines=8)
    bench.start_on("111", movable=False)
    return bench, bench.start_on("00*", **mobility)


@pytest.mark.parametrize(
    "mobility", [{"movable": False}, {"state_bytes": 10**10}, {"step_seconds": 5}, {"seconds_left": 0.01}]
)
def test_a_job_is_split_where_a_move_does_not_pay(mobility):
    bench, _ = spanning(**mobility)
    assert "+" in bench.where(bench.start(4))
    assert bench.moves == []


def test_a_job_that_cannot_be_split_waits_for_even_a_slow_move():
    bench, _ = spanning(state_bytes=10**10)
    wide = bench.submit(4, split=False)
    assert bench.plan() == [] and bench.moves[0].by_state
    assert bench.land() == [wide]


@pytest.mark.parametrize(("pause", "moves"), [(0.3, 1), (30, 0)])
def test_the_rate_is_learnt_from_moves(pause, moves):
    bench, mover = spanning(state_bytes=10**9)
    for to in ("01*", "00*"):
        bench.moves.append(bench.core.migrate(0.0, mover, to))
        bench.land(10**9, pause)
    bench.now = 1e6
    bench.submit(4)
    bench.plan()
    assert len(bench.moves) == moves


def test_a_job_that_has_just_moved_rests():
    bench, mover = fragmented()
    for to in ("001", "000"):
        bench.moves.append(bench.core.migrate(0.0, mover, to))
        bench.land(pause=0.5)
    wide = bench.submit(4, split=False)
    assert (bench.plan(), bench.moves, bench.core.next_plan_at) == ([], [], 10.0)
    bench.now = 10.0
    bench.plan()
    assert bench.land() == [wide]


def test_after_a_failed_move_the_job_stays_and_the_other_is_split():
    bench, mover = fragmented()
    wide = bench.submit(4)
    bench.plan()
    bench.core.move_failed(0.0, bench.moves.pop().id, "its state cannot be pickled")
    assert bench.plan() == [wide]
    assert "+" in bench.where(wide)
    assert (bench.where(mover), bench.reason(mover)) == ("000", "could not move: its state cannot be pickled")
    bench.finish(wide), bench.start(4)
    assert bench.moves == []


def test_a_job_does_not_wait_long_for_a_slow_move():
    bench, _ = fragmented()
    wide = bench.submit(4)
    bench.plan()
    bench.now = bench.core.next_plan_at
    assert bench.now < 2
    assert bench.plan() == [wide]


def test_cancelling_a_job_frees_the_nodes_that_were_being_cleared_for_it():
    bench, _ = fragmented()
    wide = bench.submit(4)
    bench.plan()
    assert bench.core.cancel(0.0, wide, running=False)
    assert len(bench.grants[bench.start(5)].nodes) == 5


def test_a_job_can_move_onto_a_subcube_that_overlaps_its_own():
    bench = Bench()
    job = bench.start_on("0**")
    bench.moves.append(bench.core.migrate(0.0, job, "x1x"))
    waiting = bench.submit(4)
    assert bench.plan() == []
    assert bench.land() == [waiting]
    assert (bench.where(job), bench.where(waiting)) == ("*1*", "*0*")


@pytest.mark.parametrize(
    ("job", "to", "message"),
    [
        (9, None, "no job 9"),
        (1, None, "cannot move now"),
        (3, None, "is queued"),
        (2, "000", "already on"),
        (2, "111", "node 111 is in use"),
        (2, "up", "no subcube"),
    ],
)
def test_a_move_that_cannot_be_made_is_refused(job, to, message):
    bench, _ = fragmented()
    bench.submit(8)
    with pytest.raises(Refused, match=message):
        bench.core.migrate(0.0, job, to)


def test_a_drained_node_is_left_as_soon_as_there_is_room_and_before_the_queue():
    bench = Bench(4)
    job, other = bench.start_on("0*"), bench.start(2)
    bench.core.drain(0.0, 0)
    waiting = bench.submit(2)
    assert (bench.plan(), bench.moves) == ([], [])
    assert bench.finish(other) == []
    bench.land()
    assert 0 not in bench.run_state.jobs[job].nodes
    assert bench.state(waiting) == "queued"


def with_room_to_gather(allocator="auto", state_bytes=1000, seconds_left=60, age=0):
    """Return a bench on which a job spans two machines, and one of those has just made room for it."""
    bench = Bench(machines=2, allocator=allocator)
    first, _ = bench.start(3), bench.start(3)
    job = bench.start(2)
    bench.now = age
    bench.core.movable(bench.now, job, LoopState(state_bytes, 0.001), seconds_left)
    assert (bench.plan(), bench.moves) == ([], [])
    bench.finish(first)
    return bench, job


@pytest.mark.parametrize("time", [{"seconds_left": 60}, {"seconds_left": None, "age": 60}])
def test_a_job_that_had_to_span_machines_is_brought_onto_one(time):
    bench, job = with_room_to_gather(**time)
    assert [move.by_state for move in bench.moves] == [True]
    bench.land()
    assert len({bench.sites[node].machine for node in bench.run_state.jobs[job].nodes}) == 1


@pytest.mark.parametrize(
    "case", [{"seconds_left": 0.5}, {"seconds_left": None}, {"state_bytes": 10**9}, {"allocator": "flat"}]
)
def test_a_job_goes_on_spanning_machines_where_a_move_would_not_pay(case):
    assert with_room_to_gather(**case)[0].moves == []


def test_a_job_that_the_user_has_put_on_two_machines_stays_there():
    bench = Bench(machines=2)
    placed, moved = bench.start_on("*11", state_bytes=1000, seconds_left=60), bench.start(2)
    bench.core.movable(0.0, moved, LoopState(1000, 0.001), 600)
    bench.moves.append(bench.core.migrate(0.0, moved, "*10"))
    bench.land()
    bench.now = 10
    bench.core.movable(bench.now, placed, LoopState(1000, 0.001), 600)
    assert (bench.plan(), bench.moves) == ([], [])
