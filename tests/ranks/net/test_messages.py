"""`hcrt.net.send`, `recv` and `broadcast` on a healthy cube."""

import time

import numpy as np
import psutil
import pytest

import hcrt
from tests.helpers.cubes import by_value, record, running, until
from tests.helpers.net import all_to_all, await_file, cast, check, consume, message, produce

by_value(__name__)

MIB = 1 << 20


def test_messages_arrive_once_and_in_order_whatever_their_sizes_and_modes(cube):
    assert cube.options(ranks=5).submit(all_to_all, 17).rank_results() == [[17] * 5] * 5


def test_a_received_array_is_the_receivers_own(cube):
    def job():
        for size in (10, 20_000, MIB):
            hcrt.net.send(sent := np.zeros(size), 0)
            sent += 1
            received = hcrt.net.recv()
            received += 2
            assert set(received) == {2}

    cube.submit(job).result()


@pytest.mark.parametrize("ranks", [1, 2, 5, 8])
def test_a_broadcast_reaches_every_rank(cube, ranks):
    assert cube.options(ranks=ranks).submit(cast, ranks // 2).rank_results() == [True] * ranks


def test_recv_and_collectives_do_not_take_each_others_messages(cube):
    def job():
        rank = hcrt.here().rank
        hcrt.net.send("before", 1 - rank)
        first = hcrt.net.broadcast(rank, 0), hcrt.net.permute(rank, [1, 0])
        hcrt.net.send("after", 1 - rank)
        return *first, hcrt.net.recv(), hcrt.net.recv(), hcrt.net.broadcast(rank, 1)

    results = cube.options(ranks=2).submit(job).rank_results()
    assert results == [(0, 1, "before", "after", 1), (0, 0, "before", "after", 1)]


def test_ranks_that_all_send_more_than_a_window_first_do_not_deadlock(cube):
    def job():
        for number in range(1500):
            hcrt.net.send(number, 1 - hcrt.here().rank)
        return [hcrt.net.recv() for _ in range(1500)]

    assert cube.options(ranks=2).submit(job).rank_results() == [list(range(1500))] * 2


def test_a_rank_that_does_not_receive_holds_up_no_other(cube):
    def job():
        from mpi4py import MPI

        rank = hcrt.here().rank
        if rank == 0:
            hcrt.net.send(bytes(33 * MIB), 1)
            hcrt.net.send(b"!", 2)
        MPI.COMM_WORLD.Barrier()
        return rank and len(hcrt.net.recv())

    assert cube.options(ranks=3).submit(job).rank_results() == [0, 33 * MIB, 1]


def test_a_job_is_one_receiver_by_name_and_by_id(cube):
    def producer(number):
        for count in range(40):
            hcrt.net.send(count, 0, job="both" if count % 3 else number)

    consumer = cube.options(name="both").submit(lambda: [hcrt.net.recv() for _ in range(40)])
    cube.submit(producer, consumer.id).result()
    assert consumer.result() == list(range(40))


def test_a_name_can_be_used_again_and_its_job_submitted_second(cube):
    for count in (3, 5):
        producer = cube.submit(produce, "again", count)
        running(cube, producer)
        assert cube.options(name="again").submit(consume, count).result() == count
        producer.result()


def test_messages_wait_for_a_job_that_runs_after_their_sender(cube, tmp_path):
    producer = cube.submit(produce, "heir", 40)
    assert cube.options(name="heir", after=producer).submit(consume, 40).result() == 40
    until(lambda: not list(cube.dir.glob("letters/*")))


def test_a_stream_follows_both_of_its_jobs_as_they_move(cube, tmp_path):
    stop = tmp_path / "stop"

    def producer(to):
        def step(state, number):
            hcrt.net.send(message(0, number), 0, to)
            time.sleep(0.002)
            return number + 1

        count = hcrt.iterate(step, 0, until=lambda _: stop.exists())
        hcrt.net.send(None, 0, to)
        return count

    def consumer():
        def step(counts, _):
            time.sleep(0.005)  # Slower than the producer, so that messages are waiting at each move.
            received = hcrt.net.recv()
            check(received, counts) if received else counts.update(over=True)
            return counts

        return hcrt.iterate(step, dict, until=lambda counts: "over" in counts)[0]

    receiver = cube.submit(consumer)
    sender = cube.submit(producer, receiver.id)
    for job, to in [(receiver, "111"), (sender, "100"), (receiver, "010"), (sender, "111")]:
        assert cube.migrate(job, to) == [to]
    stop.touch()
    assert receiver.result() == sender.result()


def test_scripts_exchange_messages(cube):
    ask = "import hcrt; hcrt.net.send(hcrt.here().job, 1, 'oracle'); print(hcrt.net.recv())"
    answer = "import hcrt; hcrt.here().rank and hcrt.net.send(42, 0, hcrt.net.recv())"
    oracle = cube.options(name="oracle", ranks=2).run(["python", "-c", answer])
    assert cube.run(["python", "-c", ask]).result().stdout == "42\n"
    oracle.result()


def test_unread_messages_do_not_reach_the_next_job_of_a_crew(cube):
    def leave():
        hcrt.net.send("stale", 1 - hcrt.here().rank)
        hcrt.net.permute(None, [1, 0])

    def look():
        hcrt.net.send("fresh", 1 - hcrt.here().rank)
        return hcrt.net.recv()

    pair = cube.options(ranks=2, on="00*")
    jobs = [pair.submit(job) for _ in range(5) for job in (leave, look)]
    assert [job.rank_results() for job in jobs] == [[None] * 2, ["fresh"] * 2] * 5


def test_a_slow_receiver_slows_all_the_stages_before_it(cube, tmp_path):
    count, size, sent = 100, 4 * MIB, tmp_path / "sent"

    def source():
        for number in range(count):
            hcrt.net.send(np.full(size, number, np.uint8), 0, "relay")
            with sent.open("a") as tally:
                tally.write(".")

    def relay():
        for _ in range(count):
            hcrt.net.send(hcrt.net.recv(), 0, "sink")

    def sink():
        lead = 0
        for number in range(count):
            assert hcrt.net.recv()[-1] == number
            if number < 30:  # Give the source every chance to run ahead.
                time.sleep(0.02)
            lead = max(lead, sent.stat().st_size - number)
        return lead * size

    jobs = [cube.submit(stage) for stage in (sink, relay, source)]
    assert jobs[0].result() <= 2 * 2 * (32 * MIB + size)  # At each stage, a window sent and one taken.
    assert [job.result() for job in jobs[1:]] == [None, None]
    assert max(psutil.Process(node["pid"]).memory_info().rss for node in cube.nodes()) < 400 * MIB


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_recv_times_out(cube, timeout):
    with pytest.raises(TimeoutError, match="no message came"):
        cube.submit(hcrt.net.recv, timeout).result()


def test_a_job_that_has_ended_is_refused(cube, tmp_path):
    def late():
        await_file(tmp_path / "go")
        hcrt.net.send(1, 0, "brief")

    sender = cube.submit(late)
    cube.options(name="brief").submit(int).result()
    (tmp_path / "go").touch()
    with pytest.raises(hcrt.Refused, match=r"\(brief\) has ended"):
        sender.result()


def test_a_name_that_two_jobs_have_is_refused(cube, tmp_path):
    twins = [cube.options(name="twin").submit(await_file, tmp_path / "go") for _ in range(2)]
    with pytest.raises(hcrt.Refused, match="2 jobs are named 'twin'"):
        cube.submit(produce, "twin", 1).result()
    (tmp_path / "go").touch()
    assert [record(cube, twin)["state"] for twin in twins if not twin.result()] == ["done"] * 2


def in_a_thread(call):
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hcrt.net.send(1, 1), "no rank 1"),
        (lambda: hcrt.net.send(1, -1), "no rank -1"),
        (lambda: hcrt.net.send(1, 1 << 70), "rank"),
        (lambda: hcrt.net.send(1, "consumer"), "rank must be"),
        (lambda: hcrt.net.send(1, 0, job=99999), "there is no job 99999"),
        (lambda: hcrt.net.send(1, 0, job=1.5), "job must be"),
        (lambda: hcrt.net.send(1, 0, job="\udcff"), "not UTF-8"),
        (lambda: hcrt.net.send(1, 0, mode="fast"), "single or redundant"),
        (lambda: hcrt.net.recv(float("nan")), "timeout"),
        (lambda: hcrt.net.recv("soon"), "timeout"),
        (lambda: hcrt.net.broadcast(1, root=1), "from 0 to 0"),
        (lambda: hcrt.net.permute(1, [0, 1]), "lists 2 ranks"),
        (lambda: hcrt.net.permute(1, [1]), "no item goes to 0"),
        (lambda: hcrt.net.embed("star"), "unknown guest"),
        (lambda: hcrt.net.embed("hex"), "needs 6 ranks"),
        (lambda: in_a_thread(hcrt.net.recv), "main thread"),
    ],
)
def test_a_bad_call_is_refused_and_spoils_nothing(cube, call, message):
    def job():
        try:
            call()
        except hcrt.Refused as error:
            hcrt.net.send(str(error), 0)
            return hcrt.net.recv()

    assert message in cube.submit(job).result()


def test_outside_a_job_it_is_refused():
    with pytest.raises(hcrt.Refused, match="only in a job"):
        hcrt.net.send(1, 0)
