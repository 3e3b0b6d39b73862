"""A function job. Every rank calls `count`, and rank 0's value is kept as the job's result."""

import math

from mpi4py import MPI


def is_prime(number):
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def count(below, expected):
    comm = MPI.COMM_WORLD
    odd_numbers = range(3 + 2 * comm.rank, below, 2 * comm.size)
    primes = 1 + comm.allreduce(sum(map(is_prime, odd_numbers)))  # The 1 is for 2.
    if primes != expected:
        raise ValueError(f"counted {primes} primes below {below}, not {expected}")
    return {"primes": primes}
