"""A worker that could not be forked, because its environment matters from the moment Python starts."""

import sys

from hcrt.worker import sources
from hcrt.worker.main import work

sources.watch()
work(sys.argv[1:])
