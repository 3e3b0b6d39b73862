"""Loops as people write them, with no thought of being entered again.

Each gives the same result and files whenever it runs undisturbed. As a script, this runs the named one.
A file called `move`, `crash` or `stop` in the job's folder makes it wait half-way for that to happen.
"""

import array
import atexit
import collections
import contextlib
import csv
import ctypes
import dataclasses
import functools
import gzip
import io
import itertools
import json
import logging
import logging.handlers
import lzma
import multiprocessing
import os
import queue
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import hcrt
from hcrt.wire.control import NEVER
from hcrt.wire.page import HOLD_AT

STEPS, SAVED_AT, KILLED_AT = 12, 5, 9
SIGNS = {"move", "crash", "stop", "waiting"}  # The files through which tests and jobs talk.


def pause(i):
    """Wait in one step until hcrt wants the job to hold, and die in a later one, if the test asks."""
    place = hcrt.here()
    time.sleep(float(os.environ.get("NAP", 0)))
    if place.job is None or place.resumed or place.attempt > 1 or not SIGNS & set(os.listdir()):
        return
    node = sys.modules["hcrt.worker.link"].current
    if i == SAVED_AT - 1:
        Path("waiting").touch()
        while not (node.pending() and node.page[HOLD_AT] != NEVER):  # The node sets the page second.
            time.sleep(0.002)
    if i == KILLED_AT and os.path.exists("crash"):
        while os.path.exists("waiting"):  # The test removes it once the checkpoint is written or declined.
            time.sleep(0.002)
        os.kill(os.getpid(), signal.SIGKILL)


def loop(change, state=None):
    return hcrt.iterate(lambda state, i: pause(i) or change(state, i), state, STEPS)


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def generator_and_history():
    rng, own, history = np.random.default_rng(1), random.Random(2), []
    legacy, draw = np.random.RandomState(3), np.random.default_rng(4).normal

    def step(x, i):
        history.append(x)
        return x + rng.normal() + own.gauss() + legacy.normal() + draw() + rng.spawn(1)[0].random()

    return loop(step, 0.0), history, rng.random(), own.random()


def arrays_in_place():
    u, v = np.linspace(0, 1, 20_000).reshape(100, 200), np.zeros((200, 100)).T
    first, inner, masked = u, u[1:-1, ::2], np.ma.masked_less(np.arange(4.0), 1)
    table = np.array([None, []], object)

    def step(edge, i):
        nonlocal u, v
        inner[...] += i
        v[...] = np.sin(u)
        u, v = v, u
        edge += 1
        masked[2] += i
        table[1].append(i)
        return first[i % 3]

    edge = loop(step, first[0])
    return u.sum(), v.sum(), first is u, np.shares_memory(edge, first), masked.tolist(), table.tolist()


calls = 0
notes = {}


def count(i, seen=[]):  # noqa: B006
    global calls
    calls += 1
    seen.append(i)
    notes[i % 3] = len(seen)
    count.last = i
    os.environ[f"STEP_{i}"] = "taken"


def globals_and_defaults():
    global calls
    calls = 0
    notes.clear()
    count.__defaults__[0].clear()
    loop(lambda _, i: count(i))
    return calls, notes, count.last, sorted(name for name in os.environ if name.startswith("STEP_"))


def objects():
    @dataclasses.dataclass(slots=True)
    class Particle:
        x: float

    class Simulation:
        made = 0

        def __init__(self):
            self.time, self.particles, self.tally = 0.0, [Particle(0.0)], collections.Counter()
            self.recent, self.groups = collections.deque(maxlen=3), collections.defaultdict(list)
            self.ids, self.flags, self.codes = itertools.count(), bytearray(2), array.array("i")
            self.seen, self.later = set(), []

        def step(self, best, i):
            assert best is None or any(best is particle for particle in self.particles)
            Simulation.made += 1
            self.time += 0.5
            self.particles.append(Particle(self.particles[-1].x + next(self.ids)))
            self.tally[i % 2] += 1
            self.recent.append(i)
            self.groups[i % 3].append(i)
            self.flags[i % 2] += 1
            self.codes.append(i)
            self.seen.add(i * 7)
            self.later.append(lambda: self.time + i)
            return self.particles[i // 2]

    simulation = Simulation()
    best = loop(simulation.step)
    later = [get() for get in vars(simulation).pop("later")]
    del simulation.ids
    return isinstance(best, Particle), Simulation.made, repr(vars(simulation)).replace("objects", ""), later


def sets_in_their_order():
    rng, active = np.random.default_rng(0), set(range(0, 4000, 7))

    def step(pair, i):
        total, waiting = pair
        for key in rng.integers(0, 4000, 300).tolist():
            active.discard(key) if key in active else active.add(key)
            waiting.add(key * 0.1)
        return total + sum(key * rng.random() for key in active) + waiting.pop(), waiting

    return loop(step, (0, set()))[0]


def clock_and_chance():
    """No two runs have the same values, so return whether this one has kept to its own."""
    began, rng, pid = time.time(), np.random.default_rng(), os.getpid()
    weights = rng.random(3)
    unused_in_steps, twin = weights.sum() + began, np.random.default_rng()
    twin.bit_generator.state = rng.bit_generator.state
    attempt = hcrt.here().attempt
    Path("weights").write_text(repr(weights))
    found = loop(lambda drawn, i: [*drawn, (began, *(weights * rng.random()))], list)
    kept = Path("weights").read_text() == repr(weights)
    os.remove("weights")
    expected = [(began, *(weights * twin.random())) for _ in range(STEPS)]
    own = pid == os.getpid() and attempt == hcrt.here().attempt
    return found == expected, unused_in_steps == weights.sum() + began, kept, own


def values_in_the_expression():
    def draws(seed):
        rng = np.random.default_rng(seed)
        return loop(lambda drawn, _: [*drawn, rng.random()], list)

    def experiment():
        seed = time.time_ns()
        return {"seed": seed, "mean": np.float64(seed % 1000) * np.ones(2) + np.mean(draws(seed))}

    pid, attempt, began, found = os.getpid(), hcrt.here().attempt, time.time_ns(), experiment()
    mean = found["seed"] % 1000 + np.random.default_rng(found["seed"]).random(STEPS).mean()
    own = (pid, attempt) == (os.getpid(), hcrt.here().attempt)
    return found["mean"].tolist() == [mean, mean], began <= found["seed"], own


def deleted_variables():
    global warming_up
    warming_up = guess = True

    class Solver:
        damping = 0.5

    def step(seen, i):
        global warming_up
        nonlocal guess
        if i == 1:
            del warming_up, guess, Solver.damping
        return [*seen, ("warming_up" in globals(), "guess" in locals(), hasattr(Solver, "damping"))]

    return loop(step, list)


def changing_input():
    """The test's input is changed here, as someone else might change it while the job runs."""
    if not os.path.exists("input"):
        np.savetxt("input", np.arange(4))
    data = np.loadtxt("input")
    limit = len(data) * 3

    def step(total, i):
        pause(i)
        np.savetxt("input", np.arange(9) + i)
        return total + data.sum()

    return hcrt.iterate(step, 0, limit), data.tolist()


def scientific_libraries():
    import pandas as pd
    from scipy import sparse, stats
    from scipy.sparse.linalg import factorized

    np.random.seed(5)
    noise, frame = stats.norm(1, 2), pd.DataFrame({"x": [0.0, 1.0]})
    solve = factorized(sparse.diags_array([2.0, 3.0], format="csc"))

    def step(state, i):
        frame.loc[i % 2, "x"] += noise.rvs() + state["kick"].rvs() + np.random.random()
        return state | {"u": solve(state["u"] + frame["x"].to_numpy())}

    end = loop(step, lambda: {"u": np.ones(2), "kick": stats.uniform()})
    return end["u"].tolist(), frame.to_csv(), np.random.random()


def mapped_files():
    np.save("constants.npy", np.arange(STEPS))
    constants = np.load("constants.npy", mmap_mode="r")
    outer = np.memmap("outer", float, "w+", shape=(3, 4000))

    def step(inner, i):
        outer[i % 3] += constants[i]
        inner += i
        return inner

    loop(step, lambda: np.lib.format.open_memmap("inner.npy", "w+", float, (5,))[1:]).flush()
    outer.flush()


def open_files():
    with (
        open("text", "w") as text,
        open("appended", "a", buffering=1) as appended,
        open("binary", "wb", buffering=0) as binary,
        open("wide", "w", encoding="utf-16") as wide,
        open("table", "w+", newline="") as table,
    ):
        rows = csv.writer(table)
        for file in (text, appended, wide):
            print("heading", file=file)
        binary.write(b"count?")

        def step(_, i):
            for file in (text, appended, wide):
                print("é", i, file=file, flush=i % 2)
            binary.write(bytes([i]))
            rows.writerow([i, i])

        try:
            loop(step)
        finally:
            print("end", file=text)
        binary.seek(5)
        binary.write(b"!")


def files_opened_in_steps():
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")
    Path("out/log").write_text("heading\n")
    if os.path.exists("notes"):
        os.remove("notes")
    if os.path.exists("history"):
        os.rename("history", "history.old")

    def step(_, i):
        np.save(f"out/{i}.npy", i)
        for name in ("out/log", "notes", "history", f"part-{i // 4}"):
            is_new = not os.path.exists(name)
            with open(name, "a") as file:
                print(is_new, i, file=file)

    loop(step)


def passing_files():
    """Before its loop it makes files that do not last, and tries a renaming that fails."""
    with open("lock", "x"), tempfile.TemporaryDirectory(dir=".") as folder:
        Path(folder, "scratch").touch()
    os.remove("lock")
    if not os.path.exists("table"):
        Path("download").write_text("7")
    with contextlib.suppress(FileNotFoundError):
        os.rename("download", "table")
    factor = int(Path("table").read_text())
    with open("out", "w") as out:
        loop(lambda _, i: print(factor * i, file=out))


def logging_and_reading():
    logger, handler = logging.Logger("natural"), logging.FileHandler("log", "w")
    logger.addHandler(handler)
    logger.info("begun")
    if not os.path.exists("lines"):
        Path("lines").write_text("".join(f"é{i}\n" for i in range(99)))
    with open("lines") as lines, open(f"at-{time.time_ns()}", "w") as timed:
        loop(lambda _, i: logger.info(lines.readline().strip()) or print(i, file=timed))
    handler.close()
    os.rename(timed.name, "timed")


def several_loops():
    rng, history, u = np.random.default_rng(1), [], np.zeros(10_000)

    def step(x, i, stage):
        pause(i if stage == 2 else 0)
        history.append(x)
        u[i] += x
        print(stage, i, file=out)
        return x + rng.random()

    def run(stage):
        print("stage", stage, len(history), file=out)
        return hcrt.iterate(functools.partial(step, stage=stage), rng.random, STEPS), history[-1], u.sum()

    with open("out", "w") as out:
        return [run(stage) for stage in range(4)], history


def ranks_together():
    comm = world().Dup()
    u, v = np.zeros(4), np.zeros(4)
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    requests = [comm.Send_init(u, right), comm.Recv_init(v, left)]
    if comm.rank == 0:
        Path("all").write_text("heading\n")
    comm.Barrier()
    with open("all", "a") as out:

        def step(_, i):
            u[:] = v + comm.rank + i
            type(requests[0]).Startall(requests)
            type(requests[0]).Waitall(requests)
            for turn in range(comm.size):
                if turn == comm.rank:
                    print(v[0], file=out, flush=True)
                comm.Barrier()

        loop(step)
    for request in requests:
        request.Free()
    return v.tolist()


def python_generator():
    squares = (i * i for i in itertools.count())
    return loop(lambda total, i: total + next(squares), 0)


def writer_thread():
    inbox, lines = queue.Queue(), []

    def collect():
        lines.extend([*iter(inbox.get, None)])

    thread = threading.Thread(target=collect)
    thread.start()
    loop(lambda _, i: inbox.put(i))
    inbox.put(None)
    thread.join()
    return lines


def compressed():
    with gzip.open("out.gz", "at") as gz, lzma.open("out.xz", "wt") as xz:
        loop(lambda _, i: print(i, file=gz, flush=True) or print(i, file=xz))
    with gzip.open("out.gz") as gz, lzma.open("out.xz") as xz:
        lines = gz.read(), xz.read()
    os.remove("out.gz")  # It holds the time.
    return lines


def hdf5():
    import h5py

    with h5py.File("out.h5", "w") as file:
        loop(lambda _, i: file.create_dataset(str(i), data=[i]) and None)
    with h5py.File("out.h5") as file:
        return sorted(file)


def hdf5_in_steps():
    import h5py as h5

    def step(_, i):
        with h5.File("out.h5", "a") as file:
            file[str(i)] = i

    h5.File("out.h5", "w").close()
    loop(step)


def database():
    connection = sqlite3.connect("out.db")
    connection.executescript("drop table if exists steps; create table steps (i)")
    loop(lambda _, i: connection.execute("insert into steps values (?)", [i]) and connection.commit())
    rows = connection.execute("select i from steps").fetchall()
    connection.close()
    os.remove("out.db")
    return rows


def c_library():
    libc = ctypes.CDLL(None)
    libc.srand(1)
    return loop(lambda total, i: total + libc.rand(), 0)


def other_program():
    Path("out").write_text("")
    loop(lambda _, i: subprocess.call(f"echo {i} >> out", shell=True))


def temporary_folder():
    with tempfile.TemporaryDirectory(dir=".") as folder:
        loop(lambda _, i: Path(folder, str(i)).touch())
        return len(os.listdir(folder))


def left_to_the_exit():
    import h5py

    atexit.register(Path("exit handler").touch)
    never_closed = h5py.File("never-closed.h5", "w")
    with gzip.open("out.gz", "wt") as gz:
        loop(lambda _, i: print(i, file=gz) or never_closed.attrs.create(str(i), i))


def counter_in_a_file():
    Path("count").write_text("0")
    loop(lambda _, i: Path("count").write_text(str(int(Path("count").read_text()) + i)))


def late_counter_in_a_file():
    """No step has touched the file yet when the job is saved."""
    if not os.path.exists("count"):
        Path("count").write_text("[]")

    def step(_, i):
        if i > SAVED_AT:
            Path("count.new").write_text(json.dumps([*json.loads(Path("count").read_text()), i]))
            os.replace("count.new", "count")

    loop(step)


def steps_that_look_at_files():
    os.mkdir("frames")
    os.symlink("frames", "link")

    def step(skipped, i):
        np.save(f"frames/{len(os.listdir('frames'))}", i)
        os.mkdir(f"step-{i}")
        with open(f"step-{i}/result", "x") as file:
            print(i, file=file)
        if i >= 2:
            shutil.rmtree(f"step-{i - 2}")
        if os.path.exists(f"done-{i}"):
            return skipped + 1
        Path(f"done-{i}").touch()
        return skipped

    return loop(step, 0)


def used_up_and_rotated():
    os.makedirs("queue/done")
    for i in range(STEPS):
        Path(f"queue/{i:02}").write_text(str(i))

    def step(total, i):
        task = min(Path("queue").glob("[0-9]*"))
        total += int(task.read_text())
        task.unlink() if i % 2 else task.rename(f"queue/done/{task.name}")
        if os.path.exists("restart"):
            os.replace("restart", "restart.old")
        Path("restart").write_text(str(total))
        return total

    return loop(step, 0)


def updated_in_place():
    with open("cells", "w+b", buffering=0) as cells:
        cells.write(bytes(3))

        def step(_, i):
            cells.seek(i % 3)
            value = cells.read(1)[0]
            cells.seek(i % 3)
            cells.write(bytes([value + i]))

        loop(step)


def timed_folder():
    folder = f"run-{time.time_ns()}"
    os.makedirs(f"{folder}/frames")
    Path(folder, "settings").write_text("fixed")
    os.mkdir("scratch")
    shutil.rmtree("scratch")
    with open(f"{folder}/log", "w") as log:
        loop(lambda _, i: print(i, file=log))
    os.rename(folder, "run")


def note_step(i):
    with open("by the pool", "a") as file:
        print(i, file=file)


def pool_that_writes():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        loop(lambda _, i: pool.apply(note_step, [i]))


def printing():
    print("heading")
    print("warning", file=sys.stderr)
    for stage in range(3):
        print("stage", stage, end=": ")
        hcrt.iterate(lambda _, i, stage=stage: pause(i * (stage == 1)) or print(i, end=" "), None, STEPS)
        print()


def late_program():
    Path("out").write_text("")
    loop(lambda _, i: i > SAVED_AT and subprocess.call(f"echo {i} >> out", shell=True))


def database_before_the_loop():
    with contextlib.closing(sqlite3.connect("runs.db")) as connection:
        connection.executescript("create table if not exists runs (i); insert into runs values (1)")
    loop(lambda *_: None)
    with contextlib.closing(sqlite3.connect("runs.db")) as connection:
        return connection.execute("select i from runs").fetchall(), os.remove("runs.db")


def caches_and_views():
    rng, table, cells = np.random.default_rng(1), {}, bytearray(3)
    values, proxy, window = table.values(), types.MappingProxyType(table), memoryview(cells)
    noise = functools.lru_cache(3)(lambda site: rng.random())

    def step(total, i):
        table[i] = noise(i % 2) + noise(site=i % 4)
        window[i % 3] += 1
        return total + sum(values) + len(proxy)

    return loop(step, 0), cells


def settings_of_libraries():
    import pandas as pd
    from tqdm import tqdm

    def step(_, i):
        bar.update()
        if i == 1:
            np.set_printoptions(precision=2)
            pd.set_option("display.precision", 1)
            logging.getLogger("natural").setLevel(5)
            os.umask(0o077)

    with tqdm(total=STEPS) as bar:
        loop(step)
    level = logging.getLogger("natural").level
    logging.getLogger("natural").setLevel(0)
    return str(np.array([np.pi])), str(pd.Series([np.pi])), level, os.umask(0o022), bar.n


def installed_package():
    def step(x, i):
        import installed_noise

        return installed_solver.advance(x) + installed_noise.draw()

    sys.path.append(str(Path(__file__).parents[1] / "data/site-packages"))
    import installed_solver

    return loop(step, 0.0), installed_solver.summary()


def hdf5_between_loops():
    import h5py

    for stage in range(2):
        with h5py.File("out.h5", "a") as file:
            file.attrs["stages"] = file.attrs.get("stages", 0) + 1
        hcrt.iterate(lambda _, i, stage=stage: pause(i * stage), None, STEPS)
    with h5py.File("out.h5") as file:
        return dict(file.attrs), os.remove("out.h5")


def tensors_and_optimiser():
    import torch

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
    optimiser, array, large = torch.optim.Adam(net.parameters(), 0.1), np.zeros(3), torch.zeros(100_000)
    borrowed = torch.from_numpy(array)

    def step(view, i):
        (net(torch.randn(8, 3)) ** 2).mean().backward()
        optimiser.step()
        borrowed.add_(i)
        view += 1
        return large[i : i + 2]

    loop(step, large[:2])
    return net[0].weight.tolist(), array.tolist(), large[:STEPS].tolist()


def compiled_draws():
    import numba

    kick = numba.njit(lambda x: x + np.random.randn())
    numba.njit(lambda: np.random.seed(1))()
    return loop(lambda x, _: kick(x), 0.0)


def handler_in_a_step():
    logger = logging.getLogger("natural")

    def step(_, i):
        if i == 1:
            logger.addHandler(logging.StreamHandler())

    loop(step)
    return logger.handlers.pop().level


def netcdf_before_the_loop():
    from netCDF4 import Dataset

    with Dataset("out.nc", "a") as file:
        file.runs = getattr(file, "runs", 0) + 1
    loop(lambda *_: None)
    with Dataset("out.nc") as file:
        return file.runs, os.remove("out.nc")


def captured_output():
    logger, target = logging.getLogger("buffered"), logging.FileHandler("log", "w")
    logger.addHandler(handler := logging.handlers.MemoryHandler(100, target=target))
    with contextlib.redirect_stdout(io.StringIO()):
        logger.warning("heading")
        loop(lambda _, i: print(i) or logging.getLogger("buffered").warning(i))
        printed = sys.stdout.getvalue()
    logger.removeHandler(handler)
    handler.close()
    target.close()
    return printed


def resized_and_set_on_a_module():
    cells = np.zeros(1)

    def step(_, i):
        cells.resize(i + 2, refcheck=False)
        cells[-1] = csv.total = getattr(csv, "total", 0) + i

    loop(step)
    return cells.tolist(), vars(csv).pop("total")


def saved_in_the_background():
    with ThreadPoolExecutor(1) as pool:

        def step(_, i):
            pool.submit(time.sleep, 0.1 * (i == SAVED_AT - 1))
            pool.submit(np.save, f"{i}.npy", i)

        loop(step)


def finished_stages_are_skipped():
    for stage in range(3):
        if not os.path.exists(f"stage-{stage}"):
            total = hcrt.iterate(lambda total, i: pause(i * (stage == 1)) or total + stage, 0, STEPS)  # noqa: B023
            Path(f"stage-{stage}").write_text(str(total))


def counted_by_id():
    items, counts = [[], []], collections.Counter()
    loop(lambda _, i: counts.update([id(items[i % 2])]))
    return list(counts.values())


def reading_input():
    return input(), loop(lambda lines, _: [*lines, input()], list)


def a_loop_for_each_line():
    for line in itertools.islice(sys.stdin, 2):
        count = hcrt.iterate(lambda count, i, line=line: pause(i * int(line)) or count + 1, 0, STEPS)
    return line, count


def rerun_in_a_clean_folder():
    for program in (steps_that_look_at_files, used_up_and_rotated, late_counter_in_a_file):
        shutil.rmtree(program.__name__, ignore_errors=True)
        os.mkdir(program.__name__)
        with contextlib.chdir(program.__name__):
            Path("result").write_text(repr(program()))


def input_made_once():
    import h5py

    if not os.path.exists("mesh.h5"):
        with h5py.File("mesh.h5", "w") as made:
            made["x"] = [1, 2]
    with h5py.File("mesh.h5") as file:
        x = file["x"][:]
    return loop(lambda total, i: total + x[i % 2], 0), os.remove("mesh.h5")


def result(names):
    """Run programs one after the other. If there are several, each has a folder of its own."""
    if "," not in names:
        return repr(globals()[names]())
    results = []
    for name in names.split(","):
        os.makedirs(name, exist_ok=True)
        with contextlib.chdir(name):
            results.append(globals()[name]())
    return repr(results)


if __name__ == "__main__":
    Path(f"result-{hcrt.here().rank}").write_text(result(sys.argv[1]))
