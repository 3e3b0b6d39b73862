"""How the processes that a launcher starts become the host and the nodes."""
