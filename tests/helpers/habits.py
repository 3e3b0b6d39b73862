"""A catalogue of things that real programs do, from which the differential tests compose jobs.

A habit is a few lines of a function's body. It has `see(value)` to put a value in the job's result, `keep(x)`
to hold on to an object in a global, and `out(name)` for the path of a file of this rank's own. One that
changes something looks at it first, so that it notices what an earlier job has left. To add one, add a line.
"""

from importlib.util import find_spec
from typing import NamedTuple


class Habit(NamedTuple):
    source: str
    library: bool = False  # It is slow to import, and left out where it is not installed.
    mpi: bool = False  # It has `comm` and `MPI`.
    ends: bool = False  # Nothing can follow it. Only jobs of one rank have these.
    alone: bool = False  # Only jobs of one rank have it.


def _habits(sources, **traits):
    return {name: Habit(source, **traits) for name, source in sources.items()}


# What every job looks at before it does anything.
PORTRAIT = """
import ctypes, decimal, gc, locale, logging, resource, signal, socket, tempfile, threading, time
libc, libm = ctypes.CDLL(None), ctypes.CDLL("libm.so.6")
libc.getenv.restype = ctypes.c_char_p
os.umask(mask := os.umask(0))
see([mask, os.listdir(".").count("root"), os.environ.get("HABIT"), libc.getenv(b"HABIT"), os.nice(0)])
see([resource.getrlimit(limit)[0] for limit in (resource.RLIMIT_AS, resource.RLIMIT_FSIZE)])
see([str(signal.getsignal(number)) for number in (2, 10, 13, 14, 15)], signal.pthread_sigmask(0, []))
see([signal.getitimer(timer) for timer in range(3)], time.strftime("%Z", time.localtime(0)))
see(libc.signal(12, 0), libm.fegetround(), locale.setlocale(locale.LC_NUMERIC), len(os.sched_getaffinity(0)))
see(threading.active_count(), sys.getrecursionlimit(), gc.get_threshold(), "/habit" in sys.path)
see(decimal.getcontext().prec, logging.root.level, len(logging.root.handlers), socket.getdefaulttimeout())
see(rank or sys.stdin.read(), sys.stdout.errors, tempfile.gettempdir())
"""

WRITING = {
    "print": "print('a line'); print('no newline', end='')",
    "printf": "libc.printf(b'from C\\n')",
    "closed file": "with open(out('closed'), 'w') as file: file.write('text')",
    "open file": "keep(file := open(out('open'), 'w')); file.write('unflushed')",
    "file in a cycle": "keep(lambda: 0); keep(file := open(out('held'), 'w')); file.write('unflushed')",
    "file in a module": "import json; json.kept = open(out('module'), 'w'); json.kept.write('unflushed')",
    "C file": (
        "libc.fopen.restype = ctypes.c_void_p\n"
        "libc.fputs(b'unflushed', ctypes.c_void_p(libc.fopen(out('c').encode(), b'w')))"
    ),
    "object in a cycle": (
        "class Writer:\n"
        "    def __del__(self, open=open, path=out('cycle')):\n"
        "        with open(path, 'w') as file: file.write('destroyed')\n"
        "writer = Writer(); writer.self = writer"
    ),
    "log file": (
        "logger = logging.getLogger('model'); logger.propagate = False\n"
        "logger.addHandler(logging.FileHandler(out('log'))); logger.error('%d', len(logger.handlers))"
    ),
    "exit handler": (
        "import atexit, pathlib; atexit.register(pathlib.Path(out('exit')).write_text, 'at exit')"
    ),
    "temporary folder": "keep(tempfile.TemporaryDirectory(dir=os.path.dirname(out(''))))",
    "thread": (
        "def save(path=out('thread')):\n"
        "    time.sleep(0.02)\n"
        "    with open(path, 'w') as file: file.write('late')\n"
        "threading.Thread(target=save).start()"
    ),
    "thread pool": (
        "import concurrent.futures, pathlib; keep(pool := concurrent.futures.ThreadPoolExecutor(1))\n"
        "pool.submit(time.sleep, 0.02); pool.submit(pathlib.Path(out('pool')).write_text, 'late')"
    ),
    "daemon thread": "threading.Thread(target=time.sleep, args=[1000], daemon=True).start()",
    "redirected stdout": "os.dup2(os.open(out('fd1'), os.O_WRONLY | os.O_CREAT), 1); print('redirected')",
    "freopen": (
        "libc.fflush(None)\n"
        "libc.freopen(out('freopen').encode(), b'w', ctypes.c_void_p.in_dll(libc, 'stdout'))\n"
        "libc.printf(b'redirected\\n')"
    ),
    "replaced stdout": "sys.stdout = open(out('stdout'), 'w'); print('replaced')",
    "reconfigured stdout": "sys.stdout.reconfigure(errors='replace')",
    "redirected stdin": "os.dup2(os.open('root', os.O_RDONLY), 0)",
}
SETTING = {
    "umask": "os.umask(0o077)",
    "folder": "os.chdir('/')",
    "variable": "os.environ['HABIT'] = 'python'",
    "putenv": "os.putenv('HABIT', 'C')",
    "time zone": "os.environ['TZ'] = 'JST-9'; time.tzset()",
    "locale": "locale.setlocale(locale.LC_ALL, 'C.UTF-8')",
    "soft limit": (
        "resource.setrlimit(resource.RLIMIT_AS, (1 << 40, resource.getrlimit(resource.RLIMIT_AS)[1]))"
    ),
    "hard limit": "resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))",
    "affinity": "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
    "nice": "os.nice(1)",
    "rounding": "libm.fesetround(0x400 if os.uname().machine == 'x86_64' else 0x800000)",
    "alarm": "signal.signal(signal.SIGALRM, lambda *_: 1 / 0); signal.alarm(100)",
    "profiling timer": "signal.setitimer(signal.ITIMER_PROF, 100)",
    "ignored signal": "signal.signal(signal.SIGTERM, signal.SIG_IGN); signal.signal(signal.SIGPIPE, 0)",
    "signal in C": "libc.signal(12, ctypes.c_void_p(1))",
    "blocked signal": "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])",
    "caught signal": (
        "signal.signal(signal.SIGHUP, lambda *_: see('caught')); signal.raise_signal(signal.SIGHUP)"
    ),
    "interpreter": "sys.setrecursionlimit(5000); sys.path.append('/habit'); socket.setdefaulttimeout(5)",
    "collector": "gc.set_threshold(5000)",
    "decimal": "decimal.getcontext().prec = 5",
    "logging": "logging.basicConfig(level='WARNING' if logging.root.level < 30 else 'ERROR')",
    "warnings": (
        "import warnings\n"
        "try: see(warnings.warn('habit'))\n"
        "except UserWarning: see('raised')\n"
        "warnings.filterwarnings('error', 'habit')"
    ),
    "asyncio": "import asyncio; see(asyncio.run(asyncio.sleep(0, 'slept')))",
    "numpy settings": (
        "import numpy as np; see(np.geterr(), str(np.ones(1) / 3))\n"
        "np.seterr(divide='raise'); np.set_printoptions(precision=2)"
    ),
    "seeded": (
        "import random, numpy as np\n"
        "random.seed(1); np.random.seed(1); see(random.random(), np.random.normal())"
    ),
    "unseeded": (
        "import random, numpy as np; twin, numpy_twin = random.Random(1), np.random.RandomState(1)\n"
        "see(random.random() in [twin.random() for _ in range(9)], np.random.rand() in numpy_twin.rand(9))"
    ),
}
FORKING = {
    "subprocess": "import subprocess; see(subprocess.check_output('echo $HABIT; umask', shell=True))",
    "fork": "if not os.fork(): os._exit(3)\nsee(os.wait()[1])",
    "pool": (
        "import multiprocessing\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool: see(pool.map(abs, [-1, -2]))"
    ),
    "start method": (
        "import multiprocessing; see(multiprocessing.get_start_method(allow_none=True))\n"
        "multiprocessing.set_start_method('fork', force=True)"
    ),
    "unjoined process": (
        "import multiprocessing, pathlib\n"
        "save = lambda path=out('process'): (time.sleep(0.02), pathlib.Path(path).write_text('late'))\n"
        "multiprocessing.get_context('fork').Process(target=save).start()"
    ),
    "background child": (
        "import subprocess\n"
        "subprocess.Popen(['sh', '-c', 'sleep 0.02; echo late > $0', out('child')], stdout=2)"
    ),
}
MPI = {
    "allreduce": "see(comm.allreduce(comm.rank + 1), comm.bcast(comm.rank + 5))",
    "ring": "see(comm.sendrecv(comm.rank, (comm.rank + 1) % comm.size, 3, recvtag=3))",
    "split": "see(comm.Split(0, -comm.rank).rank)",
    "unmatched message": "see(comm.iprobe(tag=7)); comm.Barrier(); keep(comm.isend('stale', 0, 7))",
    "error handler": (
        "see(comm.Get_errhandler() == MPI.ERRORS_RETURN, comm.name)\n"
        "comm.Set_errhandler(MPI.ERRORS_ARE_FATAL); comm.name = 'habit'"
    ),
    "attached buffer": (
        "keep(buffer := bytearray(1 << 16)); MPI.Attach_buffer(buffer)\n"
        "comm.bsend(comm.rank, (comm.rank + 1) % comm.size, 4); see(comm.recv(tag=4))"
    ),
    "collective at exit": (
        "import atexit, pathlib\n"
        "atexit.register(lambda path=out('sum'): pathlib.Path(path).write_text(str(comm.allreduce(1))))"
    ),
    "one rank's open file": (
        "if comm.rank == 0: keep(file := open(out('first'), 'w')); file.write('unflushed')"
    ),
}
ENDINGS = {
    "exception": "raise ValueError('on purpose')",
    "sys.exit": "sys.exit(3)",
    "message": "sys.exit('no input')",
    "Ctrl-C": "libc.fflush(None); raise KeyboardInterrupt",
    "os._exit": "sys.stdout.flush(); libc.fflush(None); os._exit(4)",
    "killed": "sys.stdout.flush(); libc.fflush(None); os.kill(os.getpid(), signal.SIGKILL)",
}
LIBRARIES = {
    "h5py": "import h5py; keep(file := h5py.File(out('data.h5'), 'w')); file['x'] = range(100)",
    "netCDF4": (
        "import netCDF4; keep(file := netCDF4.Dataset(out('data.nc'), 'w', format='NETCDF3_CLASSIC'))\n"
        "file.createDimension('x', 3); file.createVariable('x', 'i4', ['x'])[:] = [1, 2, 3]"
    ),
    "pandas": (
        "import pandas as pd\n"
        "table = pd.DataFrame({'x': [1 / 3]}); see(str(table)); table.to_csv(out('csv'))\n"
        "pd.set_option('display.precision', 2)"
    ),
    "matplotlib": (
        "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.savefig(out('plot.png'), dpi=20)\n"
        "see(len(plt.gca().lines)); plt.rcParams['lines.linewidth'] = 9"
    ),
    "scipy": (
        "import numpy as np, scipy.stats\n"
        "see(scipy.stats.norm.rvs() == np.random.RandomState(2).normal(size=2)[1])\n"
        "np.random.seed(2); see(scipy.stats.norm.rvs())"
    ),
    "tqdm": "import tqdm; see(sum(tqdm.tqdm(range(10))))",
    "torch": (
        "import torch; see(torch.initial_seed() == 3, torch.ones(1).dtype, torch.is_grad_enabled())\n"
        "torch.manual_seed(3); torch.save(torch.nn.Linear(2, 2).weight.tolist(), out('model.pt'))\n"
        "torch.set_default_dtype(torch.float64); torch.set_grad_enabled(False)"
    ),
}

# Whether the work of these is done before a sudden end is a race, with hcrt or without it.
RACES = {"thread", "thread pool", "unjoined process", "background child"}, {"os._exit", "killed"}

HABITS = {
    **_habits(WRITING | SETTING),
    **_habits(FORKING, alone=True),  # A process that has initialised MPI may not fork.
    **_habits(MPI, mpi=True),
    **_habits(ENDINGS, ends=True, alone=True),
    **{name: Habit(source, library=True) for name, source in LIBRARIES.items() if find_spec(name)},
}
