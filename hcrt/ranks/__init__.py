"""What launchers start, and how the processes that an agent forks become the host and the nodes."""
