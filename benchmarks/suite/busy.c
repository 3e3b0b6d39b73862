/* The job of `jobs.total` for peers that run only programs: busy SECONDS VALUE. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int main(int argc, char **argv) {
    int rank, sum, value = atoi(argv[2]);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (clock_t end = clock() + atof(argv[1]) * CLOCKS_PER_SEC; clock() < end;) {
    }
    MPI_Allreduce(&value, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("%d\n", sum);
    return MPI_Finalize();
}
