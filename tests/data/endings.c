/* Each rank prints its number. Then rank 1 does what the argument says, while the others wait for it. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank;
    MPI_Comm children;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    printf("rank %d\n", rank);
    fflush(stdout);
    MPI_Barrier(MPI_COMM_WORLD);
    if (!strcmp(argv[1], "linger")) /* Every rank, so that one that is alone does too. */
        sleep(20);
    if (rank == 1) {
        if (!strcmp(argv[1], "abort"))
            MPI_Abort(MPI_COMM_WORLD, 7);
        if (!strcmp(argv[1], "crash"))
            raise(SIGKILL);
        if (!strcmp(argv[1], "leave"))
            _exit(0);
        if (!strcmp(argv[1], "spawn"))
            MPI_Comm_spawn(argv[0], MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &children,
                           MPI_ERRCODES_IGNORE);
        if (!strcmp(argv[1], "hang"))
            pause();
    }
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
