"""What hcrt's own mpiexec starts, with the fields of an `Owner`."""

import os
import sys

from hcrt.ranks.keeper import Keeper, Owner

if os.environ.get("PMI_RANK") == "0" and os.environ.get("MPI_LOCALNRANKS") == os.environ["PMI_SIZE"]:
    from hcrt.ranks.tidy import confine_launcher

    confine_launcher()
Keeper(Owner(*map(int, sys.argv[1:]))).finish()
