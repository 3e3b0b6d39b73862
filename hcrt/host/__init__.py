"""Rank 0: it decides and records, and runs no job."""
