"""The parts of peers.py and wide.py.

`harness` starts each trial as a program of its own, and `trial` is that program's side of it. A trial is a
function of a `with_*` module, which holds all that is particular to one contender.
"""
