"""The job that follows the sweep. `hcrt export` shows what it returns."""

import csv
from pathlib import Path


def collect():
    with open("cases.csv") as table:
        cases = [row["case"] for row in csv.DictReader(table)]
    return {case: float(Path("runs", case, "rod.out").read_text()) for case in cases}
