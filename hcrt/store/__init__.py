"""The run directory: journal, logs, results and checkpoints."""
