"""Runs the scripts of launch/ as a user would."""

import shlex
from pathlib import Path

LAUNCH = Path(__file__).parents[2] / "launch"


def begin_script(desk, name, *words, **how):
    """Like `desk.begin`. The shell drops the path of `hcrt`, which that puts before the words."""
    return desk.begin(*words, before=("sh", "-c", f'exec {shlex.quote(str(LAUNCH / name))} "$@"'), **how)
