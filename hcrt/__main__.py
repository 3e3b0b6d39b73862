"""`python -m hcrt` is the `hcrt` program."""

from hcrt.cli.main import main

main()
