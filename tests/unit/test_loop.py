import os

import pytest

from hcrt.wire import loop


class Machine:
    """Stands in for the clock and the kernel. An event is due at each of these times."""

    def __init__(self, times, yield_seconds):
        self.now, self.times, self.yield_seconds, self.awake = 1.0, times, yield_seconds, 0.0

    def monotonic(self):
        return self.now

    def sched_yield(self):
        self.now += self.yield_seconds
        self.awake += self.yield_seconds

    def poll(self, timeout, most):
        if timeout != 0:
            self.now = max(self.now, self.times[0])
        return [(0, self.times.pop(0))] if self.now >= self.times[0] else []


@pytest.fixture
def share_awake(monkeypatch):
    def run(gaps, yield_seconds=1e-5):
        machine = Machine([1 + sum(gaps[: count + 1]) for count in range(len(gaps))], yield_seconds)
        monkeypatch.setattr(loop, "time", machine)
        monkeypatch.setattr(os, "sched_yield", machine.sched_yield)
        (events := loop.Loop())._epoll = machine
        events.run(until=lambda: not machine.times)
        return machine.awake / sum(gaps)

    return run


def test_a_loop_stays_awake_between_close_events(share_awake):
    assert share_awake([0.0002] * 100) > 0.9


def test_a_loop_sleeps_between_rare_events_and_soon_after_close_ones(share_awake):
    assert share_awake([0.001] * 100) == 0
    assert share_awake([0.0002] * 2 + [1.0]) < 0.001


def test_a_loop_sleeps_while_another_process_wants_its_cpu(share_awake):
    assert share_awake([0.0002] * 2000, yield_seconds=0.003) < 0.1


def test_a_loop_mostly_sleeps_if_staying_awake_is_in_vain(share_awake):
    assert share_awake([0.0002, 0.0008] * 200) < 0.1
