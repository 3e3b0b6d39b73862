/* Passes a megabyte round the ranks. Rank 0 prints their number, and the sum of what they received. */
#include <mpi.h>
#include <stdio.h>

#define COUNT (1 << 18)

static int values[COUNT];

int main(int argc, char **argv) {
    int rank, size, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    values[COUNT - 1] = rank + 1;
    MPI_Sendrecv_replace(values, COUNT, MPI_INT, (rank + 1) % size, 0, (rank + size - 1) % size, 0,
                         MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Reduce(&values[COUNT - 1], &sum, 1, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf("%d ranks, sum %d\n", size, sum);
    return MPI_Finalize();
}
