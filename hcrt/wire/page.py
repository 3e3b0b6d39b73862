"""A few integers that a worker and its node share, so that each knows without being woken."""

import mmap

JOB = 0  # The last job that the worker began.
SINCE = 1  # When it began, in monotonic nanoseconds; 0 once it has returned.
HOLD_AT = 2  # From this safe point on, the worker must look at its channel. Only the node writes it.
NEXT_POINT = 3  # The first safe point at which the worker can still hold.
LOOP_SINCE = 4  # When the `iterate` loop was entered; 0 outside one.
FIRST_STEP = 5  # The step at which it was entered.
STEPS = 6  # The step at which it ends; 0 if only `until` knows.
STATE_BYTES = 7
PRELUDE = 8  # Nanoseconds that the job has spent outside its loops, which a move spends again.
EMBEDDED = 9  # The last job that called `hcrt.net.embed`.
ENDING = 10  # Set by the node before it signals the worker to end, so that other SIGTERMs can be told apart.
REPEATING = 11  # Not 0 while the code before the loop runs again, whose output the job has printed before.
CPU_BEFORE = 12  # Microseconds that a warm worker and its children had used before the job.
MEMORY_LEFT = 13  # Bytes that earlier jobs have left in it.
SAMPLED = (
    14  # Three that the agent writes: a job's SINCE, its peak memory so far, and that of its mapped files.
)

SIZE = 136
IN_MOVE, IN_ATTEMPT = 1, 2  # The values of REPEATING.


def private_page(job: int) -> memoryview:
    """Return a stand-in for the page of a program that knows nothing of hcrt."""
    page = memoryview(bytearray(SIZE)).cast("q")
    page[JOB] = job
    return page


def map_page(fd: int) -> memoryview:
    return memoryview(mmap.mmap(fd, SIZE)).cast("q")
