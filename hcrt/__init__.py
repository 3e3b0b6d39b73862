"""Run many parallel jobs of mixed sizes inside one MPI launch."""
