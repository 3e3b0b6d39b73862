import random

import pytest

from hcrt.schedule.planner import full_compaction
from hcrt.schedule.simulator import LoggedJob, Scenario, simulate
from tests.helpers.schedule import cube

# Jobs 2 and 4 outlive the others, on opposite corners of a square, and then job 5 asks for two nodes.
CORNERS = [LoggedJob(str(at + 1), 0, seconds, 1) for at, seconds in enumerate([10, 100, 10, 100])]
CORNERS.append(LoggedJob("5", 0, 50, 2))


@pytest.mark.parametrize(
    ("scenario", "makespan", "wait", "whole_share", "modules"),
    [
        (Scenario("gray", moves=False), 150, 100, 1, 0),
        (Scenario("gray"), 100, 10.01, 1, 1),
        (Scenario("auto", moves=False), 100, 10, 0, 0),
        (Scenario("auto"), 100, 10.01, 1, 1),
        (Scenario("auto", machine_size=1, movable=1), 100, 10, 0, 0),
    ],
)
def test_figures_that_can_be_worked_by_hand(scenario, makespan, wait, whole_share, modules):
    outcome = simulate(CORNERS, cube(2), scenario)
    assert (outcome.makespan, outcome.whole_share, outcome.modules_moved) == (makespan, whole_share, modules)
    assert outcome.mean_wait == pytest.approx(wait / 5)
    assert outcome.utilisation == 320 / (4 * makespan)


def test_arrivals_are_scaled_from_the_first():
    log = [LoggedJob("late", 1100, 10, 1), LoggedJob("early", 1000, 10, 1), LoggedJob("wide", 0, 10, 8)]
    outcome = simulate(log, cube(1), Scenario(arrival_scale=0.5))
    assert (outcome.jobs, outcome.left_out, outcome.makespan) == (2, 1, 60)


def test_migration_gives_locality_without_the_waste():
    draws = random.Random(7)
    log = [LoggedJob("", 0, draws.uniform(50, 5000), 1 << draws.randrange(6)) for _ in range(1500)]

    def run(allocator, **options):
        return simulate(log, cube(6), Scenario(allocator, "fcfs", **options))

    flat, pinned, moving = run("flat"), run("auto", moves=False), run("auto")
    buddy, gray = (run(allocator, moves=False) for allocator in ("buddy", "gray"))
    assert buddy.utilisation < gray.utilisation < run("gray").utilisation
    assert pinned.utilisation == flat.utilisation < moving.utilisation / 0.99
    assert flat.whole_share < pinned.whole_share < 0.95 < 0.99 < moving.whole_share
    assert moving.modules_moved < run("auto", planner=full_compaction).modules_moved / 2
    # Only a job that uses `iterate` can leave its machines.
    assert run("auto", machine_size=4).whole_share < run("auto", machine_size=4, movable=1).whole_share < 1
