import sys

from hcrt.worker.reentry.rounds import rounds_of


def here():
    return dict(rounds_of([sys._getframe(1)]))


def test_only_the_variables_of_the_loops_around_the_call_count():
    for finished in range(2):  # noqa: B007
        pass
    for number, (name, _) in enumerate([("a", object())]):  # noqa: B007
        other = number
        for size in [other + 1.5]:
            copy = size
            found = here()
    assert found == {"number": "0", "name": "'a'", "_": None, "size": repr(copy)}
    assert here() == {}


def test_comprehensions_closures_and_modules_have_rounds_too():
    assert [here() for stage in (3,)] == [{"stage": "3"}]
    for captured in [(1, "b")]:
        assert (lambda: captured)() and here() == {"captured": ["1", "'b'"]}
    namespace = {"here": here}
    exec("for case in [{'n': 1}]: found = here()", namespace)
    assert namespace["found"] == {"case": [["'n'", "1"]]}
