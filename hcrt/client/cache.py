"""The key of a call with `cache`, from the call itself and from the options that decide its result."""

import os
import warnings
from concurrent.futures import Future
from math import ceil
from typing import Any

from hcrt.client.imports import Imported, digest_of
from hcrt.client.job import Job, Shared
from hcrt.client.keys import Key, Unkeyable, key_of
from hcrt.schedule.records import Options
from hcrt.wire.pickles import loads_shared


class CallKey:
    """It has no `text` if the call cannot be keyed, and a warning has then said why."""

    def __init__(self, label: str, call: object, options: Options) -> None:
        self.text = ""
        self.cwd = os.path.join(os.getcwd(), options.cwd or "")
        self._modules: list[Imported] = []
        # A job's id stands for one execution, and a call that is found in the cache keeps its id.
        order = options.after, options.after_any
        shape = options.ranks, options.threads, ceil(options.gpus)
        files = options.stdout, options.stderr, options.outputs
        try:
            if "PYTHONPATH" in dict(options.env):
                raise Unkeyable("its env sets PYTHONPATH, so its modules may not be this process's")
            around = repr((self.cwd, sorted(options.env), order, shape, files, self._stdin(options)))
            key = key_of((call, around), self._stand_in)
        except Unkeyable as why:
            warnings.warn(f"{label} is not cached, and will run each time: {why}", RuntimeWarning, 4)
        else:
            self.text = key.text
            self._modules.append(key.modules)

    def holds(self) -> bool:
        """Return whether the modules are as they were. If not, the job may have imported the edited ones."""
        return all(modules.are_current() for modules in self._modules)

    def _stdin(self, options: Options) -> str:
        if not options.stdin:
            return ""
        path = os.path.join(self.cwd, options.stdin)
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise Unkeyable(f"its stdin, {path}, is not a file that can be read now")
        return digest_of(path)

    def _stand_in(self, item: Any) -> object:
        if isinstance(item, Future):
            if isinstance(item, Job) and (item.is_cached or not item.succeeded()):
                return "job", item.id
            if item.done() and not item.cancelled() and item.exception() is None:
                return "result", item.result()
        elif isinstance(item, Shared):
            if item.blob is None:  # The run directory is temporary, so no other launch will give out this id.
                return "share", item.id
            if not (isinstance(item.key, Key) and item.key.modules.are_current()):
                item.key = key_of(loads_shared(item.blob), self._stand_in)
            self._modules.append(item.key.modules)
            return "shared", item.key.text
        return None
