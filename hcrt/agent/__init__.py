"""The process on each machine that forks the host and the nodes, starts workers, and outlives them all."""
