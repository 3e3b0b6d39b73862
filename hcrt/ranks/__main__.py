"""What hcrt's own mpiexec starts, with the owner's pid and the numbers of its two pipes."""

import sys

from hcrt.ranks.keeper import Keeper, Owner

Keeper(Owner(*map(int, sys.argv[1:]))).finish()
