"""The life of jobs at run time, as one pure state machine. `machine.py` is its entry."""
