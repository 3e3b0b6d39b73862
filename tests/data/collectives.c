/* Takes collective steps, and prints a line in two parts for each, until rank 0 sees the file argv[1]. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, ended = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (long step = 0; !ended; step++) {
        long own = step * (rank + 1), sum;
        printf("rank %d pid %d step %ld", rank, (int)getpid(), step);
        fflush(stdout);
        MPI_Allreduce(&own, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        usleep(500);
        printf(" sum %ld\n", sum);
        ended = access(argv[1], F_OK) == 0;
        MPI_Bcast(&ended, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
