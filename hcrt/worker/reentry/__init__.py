"""What it takes to enter a job again and get the same answer: its variables, its arrays and its files.

Each thing is either carried over, or noticed and named in a `Declined`. Only jobs that call `iterate` import
this package.
"""


class Declined(Exception):
    """The job cannot be entered again. The message follows "rank 3 " in a sentence."""

    def __str__(self) -> str:
        return super().__str__().encode(errors="backslashreplace").decode()  # A file's name may be no UTF-8.
