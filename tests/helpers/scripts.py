"""Runs the scripts of launch/ as a user would."""

import shlex

from tests.helpers.paths import ROOT

LAUNCH = ROOT / "launch"


def begin_script(shell, name, *words, **how):
    """Like `shell.begin`. The shell drops the path of `hcrt`, which that puts before the words."""
    return shell.begin(*words, before=("sh", "-c", f'exec {shlex.quote(str(LAUNCH / name))} "$@"'), **how)
