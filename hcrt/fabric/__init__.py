"""Messaging between nodes: real MPI sends, along the links of the topology."""
