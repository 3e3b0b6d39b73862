/* A solver's serial build, whose own stand-in for MPI has one rank whatever starts it. */
int MPI_Init(int *argc, char ***argv) { return 0; }

int main(int argc, char **argv) { return MPI_Init(&argc, &argv); }
