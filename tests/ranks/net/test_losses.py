"""What becomes of messages when their senders or receivers fail, and of waits that nobody can end."""

import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import hcrt
from tests.helpers.cubes import by_value, until, world
from tests.helpers.net import await_file, consume, produce
from tests.helpers.program import Shell, finish

by_value(__name__)


def kill(cube, address):
    def node():
        return next(node for node in cube.nodes() if node["address"] == address)

    os.kill(node()["pid"], signal.SIGKILL)
    until(lambda: node()["state"] == "down")


def test_messages_outlive_their_senders_node(cube, tmp_path):
    gate = cube.options(on="000").submit(await_file, tmp_path / "go")
    consumer = cube.options(after=gate).submit(consume, 40)
    cube.options(on="100").submit(produce, consumer.id, 40).result()
    kill(cube, "100")
    (tmp_path / "go").touch()
    assert consumer.result() == 40


def test_a_producer_that_runs_again_repeats_nothing(cube, tmp_path):
    def producer(to):
        produce(to, 20 if hcrt.here().attempt == 1 else 40)
        assert hcrt.here().attempt == 2

    consumer = cube.submit(consume, 40)
    cube.options(retries=1).submit(producer, consumer.id).result()
    assert consumer.result() == 40


def test_a_consumer_that_runs_again_gets_what_was_untaken_when_its_producer_ended(cube):
    def consumer():
        count = consume(20)
        assert hcrt.here().attempt == 2
        return count

    producer = cube.submit(produce, "second try", 20)
    assert cube.options(name="second try", after=producer, retries=1).submit(consumer).result() == 20


@pytest.mark.parametrize(("producer_ends", "timeout"), [(True, 60), (False, None)])
def test_a_consumer_that_runs_again_is_told_what_it_has_lost(cube, tmp_path, producer_ends, timeout):
    def consumer():
        world().bcast(hcrt.here().rank or [hcrt.net.recv(timeout) for _ in range(1025)])
        await_file(tmp_path / "die")
        os._exit(1)

    def producer(to):
        for number in range(1025):  # One more than a window, so some have been taken by the end.
            hcrt.net.send(number, 0, to)
        while not producer_ends:
            (tmp_path / "die").touch()
            hcrt.net.send(bytes(1 << 20), 0, to)

    job = cube.options(ranks=2, retries=1).submit(consumer)
    sender = cube.submit(producer, job.id)
    if producer_ends:
        sender.result()
        (tmp_path / "die").touch()
    with pytest.raises(hcrt.Unreachable, match=r"messages 1 to \d+ from rank 0 .* earlier attempt"):
        job.result()
    assert producer_ends or isinstance(sender.exception(), hcrt.Refused)


def test_messages_outlive_the_launch(tmp_path):
    shell = Shell(tmp_path)
    shell.write("consumer.py", "import hcrt, work\nwork.count()\nprint([hcrt.net.recv() for _ in range(3)])")
    shell.write("producer.py", "import hcrt\nfor n in range(3): hcrt.net.send(n, 0, 'consumer')")
    shell.write(
        "jobs.toml",
        """job = [
            { name = "producer", command = "python producer.py" },
            { name = "consumer", command = "python consumer.py", after = ["producer"] },
        ]""",
    )
    with shell.begin("run", "jobs.toml", "-n", "1", "--dir", "d") as run:
        shell.await_file("stepping")
        shell.hcrt("stop", "--dir", "d")
        finish(run, 3)
    shell.write("go", "")
    shell.hcrt("resume", "--dir", "d")
    assert "[0, 1, 2]" in shell.hcrt("logs", "consumer", "--dir", "d").stdout
    assert not list(tmp_path.glob("d/letters/*"))


# Each of these takes the ten seconds that hcrt waits, so they all run at once.


def nobody_is_left(cube, folder):
    consumer = cube.submit(consume, 4)
    cube.submit(produce, consumer.id, 3).result()
    with pytest.raises(hcrt.Unreachable, match="nobody is left who could send"):
        consumer.result()


def the_receiver_cannot_start(cube, folder):
    producer = cube.options(ranks=2).submit(produce, "starved", 2000)
    consumer = cube.options(name="starved").submit(int)
    with pytest.raises(hcrt.Unreachable, match=r"takes no more messages: .* use a larger cube"):
        producer.result()
    consumer.result()


def a_busy_rank_may_yet_send(cube, folder):
    def job():
        if hcrt.here().rank:
            hcrt.net.send(1, 0)
            await_file(folder / "the others are over")
            hcrt.net.send(2, 0)
            return None
        return hcrt.net.recv(), hcrt.net.recv()

    assert cube.options(ranks=2).submit(job).result() == (1, 2)


def a_peer_has_left(cube, folder):
    def consumer():
        world().bcast(hcrt.here().rank or consume(4))

    def producer(to):
        produce(to, 3)
        raise ValueError

    deserted = cube.options(ranks=2).submit(lambda: hcrt.here().rank and hcrt.net.broadcast(None))
    bereft = cube.options(ranks=2).submit(consumer)
    cube.submit(producer, bereft.id)
    misaddressed = cube.submit(produce, "nobody", 1)
    with pytest.raises(hcrt.Unreachable, match="rank 0 has returned"):
        deserted.result()
    with pytest.raises(hcrt.Unreachable, match="which was sending, ended as failed"):
        bereft.result()
    with pytest.raises(hcrt.Refused, match="no unfinished job is named 'nobody'"):
        misaddressed.result()


def no_path_is_left(cube, folder):
    def sender(to):
        hcrt.net.send("first", 0, to)
        await_file(folder / "cut")
        try:
            hcrt.net.send("lost", 0, to, mode="redundant")
        except hcrt.Unreachable as error:
            (folder / "failed").touch()
            await_file(folder / "healed")
            hcrt.net.send("last", 0, to)
            return str(error)

    def receiver():
        first = hcrt.net.recv()
        (folder / "flowing").touch()
        return first, hcrt.net.recv(math.inf)

    far = cube.options(on="11").submit(receiver)
    near = cube.options(on="00").submit(sender, far.id)
    await_file(folder / "flowing")
    cube.fault("11", "01")
    cube.fault("11", "10", corrupt=True)
    (folder / "cut").touch()
    with ThreadPoolExecutor() as pool:
        everyone = pool.submit(cube.ping, "01")
        ping = Shell(folder).hcrt("ping", "10", "11", "--dir", cube.dir, code=1)
    assert "node 10 cannot send to node 11: faults cut every path" in ping.stderr
    assert everyone.result()["reached"] == 3
    await_file(folder / "failed")
    cube.heal()
    (folder / "healed").touch()
    assert "node 00 cannot send to node 11: faults cut every path" in near.result()
    assert far.result() == ("first", "last")


WAITS = {
    nobody_is_left: 2,
    the_receiver_cannot_start: 2,
    a_peer_has_left: 6,
    no_path_is_left: 4,
    a_busy_rank_may_yet_send: 2,
}


@pytest.fixture(scope="module")
def waits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waits")
    cubes = {story: hcrt.Cube(size) for story, size in WAITS.items()}
    with ThreadPoolExecutor(len(cubes)) as pool:
        outcomes = {story: pool.submit(story, cube, folder) for story, cube in cubes.items()}
        outcomes[no_path_is_left].add_done_callback(lambda _: (folder / "the others are over").touch())
        yield outcomes
        for cube in cubes.values():
            cube.close()


@pytest.mark.parametrize("story", WAITS)
def test_a_wait_ends_when_it_is_hopeless_and_only_then(waits, story):
    waits[story].result()


@pytest.mark.slow
def test_a_rank_that_nobody_ever_writes_to_gives_up():
    with hcrt.Cube(1) as cube, pytest.raises(hcrt.Unreachable, match="nobody is left"):
        cube.submit(hcrt.net.recv).result()
