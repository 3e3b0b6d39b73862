"""Allocation, queueing, migration planning and the job life cycle. Pure."""
