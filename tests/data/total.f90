! Rank 0 prints the number of ranks, and the sum of their numbers from 1.
program total
  use mpi
  implicit none
  integer :: rank, ranks, sum, error
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  call MPI_Reduce(rank + 1, sum, 1, MPI_INTEGER, MPI_SUM, 0, MPI_COMM_WORLD, error)
  if (rank == 0) print '(i0, a, i0)', ranks, ' ranks, sum ', sum
  call MPI_Finalize(error)
end program
