"""The report: its figures, and the page in a real browser."""

import random
import re
import shutil
from contextlib import closing

import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from hcrt.cli.verbs import cli
from hcrt.schedule.records import (
    Alive,
    Command,
    Context,
    Ended,
    Moving,
    Options,
    Removed,
    Requeued,
    Started,
    Stopped,
    Submitted,
)
from hcrt.store.journal import Journal
from hcrt.store.rundir import RunDirectory
from hcrt.views.history import History
from hcrt.views.page import page as html
from tests.helpers.runs import EVENTFUL, HOSTILE, T, eventful, launched, simulated, study, submitted, up_to

# The mean colour of five pixels of the timeline.
COLOUR_AT = """([x, y]) => {
  const { data } = byId("timeline").getContext("2d").getImageData(x - 2, y, 5, 1);
  return [0, 1, 2].map((part) => [0, 4, 8, 12, 16].reduce((sum, at) => sum + data[at + part], 0) / 5);
}"""
IDLE, FAILED = [0xF1, 0xF3, 0xF7], [0xD1, 0x34, 0x2F]


def test_a_job_has_a_stint_for_each_place_that_it_held():
    history = History(EVENTFUL, None)
    stints = [(s.job, history.places[s.place].name, s.start, s.end, s.outcome) for s in history.stints]
    assert stints == [
        (1, "0**", 0, 8, "done"),
        (2, "10*", 1, 4, "moved"),
        (4, "110", 1, 2, "failed"),
        (2, "11*", 4, 9, "done"),
        (3, "101", 4, 5, "requeued"),
    ]
    assert [(outage.row, outage.start, outage.end) for outage in history.outages] == [(6, 5, 10)]


@pytest.mark.parametrize("first", [EVENTFUL, EVENTFUL[:-1]], ids=["stopped", "died"])
def test_the_time_between_launches_counts_for_nothing(first):
    day, end = T + 86400, first[-1].time - T
    second = [
        launched(day, size=2),
        Started(day + 1, 5, (1,)),
        Ended(day + 3, 5, "done"),
        Stopped(day + 4, ""),
    ]
    history = History(first + second, None)
    assert (history.now, history.capacity, history.first_waits[5]) == (end + 4, 8 * end + 2 * 4, end + 1)


def test_a_live_run_goes_on_to_the_present():
    assert [stint.end for stint in History(up_to(Moving), T + 60).stints] == [60, 60, 2]


def test_the_environment_stays_out_of_the_page(tmp_path):
    records = [*EVENTFUL[:1], Context(T, 1, "/", env={"TOKEN": "hunter2"}), replace(EVENTFUL[1], context=1)]
    assert "hunter2" not in html(RunDirectory.create(tmp_path, records))


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=chromium)) as browser,
    ):
        yield browser


@pytest.fixture
def visit(browser):
    """Open a run's report. It must raise no error, and ask for nothing but itself."""
    page, errors, requests = browser.new_page(color_scheme="light"), [], []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def visit(rundir):
        assert (
            CliRunner().invoke(cli, ["report", "--dir", str(rundir.path)], catch_exceptions=False).exit_code
            == 0
        )
        page.goto((rundir.path / "report.html").as_uri())
        return page

    yield visit
    page.close()
    assert errors == []
    assert all(url.endswith("/report.html") for url in requests)


def figures(page):
    return {
        lines[0]: lines[1] for lines in map(str.splitlines, page.locator("#figures > div").all_inner_texts())
    }


def spot(page, share, row):
    """The point of an 8-node timeline that is this share of the way across, in this row."""
    left = page.evaluate(
        "byId('timeline').getContext('2d').getImageData(0, 13, 99, 1)"
        ".data.findIndex((v, at) => at % 4 == 3 && v == 255) >> 2"
    )
    return {
        "x": left + share * (page.locator("#timeline").bounding_box()["width"] - left),
        "y": 12 + 36 * row + 5,
    }


def colour(page, share, row):
    return page.evaluate(COLOUR_AT, list(spot(page, share, row).values()))


def test_the_page_tells_what_happened(visit, tmp_path):
    page = visit(eventful(tmp_path))
    assert figures(page) == {
        "Jobs": "6",
        "Duration": "10 s",
        "Utilisation": "62.5%",  # (4 * 8 + 2 * 8 + 1 + 1) / (8 * 10)
        "Mean wait": "≥\xa04.3 s",  # (0 + 1 + 4 + 1 + 10 + 10) / 6
        "Migrations": "1",
        "Faults": "2",
    }
    assert "110–100 (2.5\xa0MB)" in page.inner_text("#traffic")  # noqa: RUF001
    assert "job 2 (mover) moved to 11*" in page.inner_text("#events")
    assert "node 101 is down" in page.inner_text("#events")
    assert colour(page, 0.15, 4) == FAILED
    assert colour(page, 0.3, 4) == colour(page, 0.6, 7) == IDLE
    assert colour(page, 0.3, 7) == colour(page, 0.6, 4) != IDLE  # The mover, before and after.
    assert IDLE != colour(page, 0.7, 6) != FAILED  # Hatched.


def test_the_timeline_zooms_and_opens_jobs(visit, tmp_path):
    page = visit(eventful(tmp_path))
    timeline = page.locator("#timeline")
    timeline.hover(position=spot(page, 0.6, 4))
    expect(page.locator("#tip")).to_contain_text("Job 2: mover")
    timeline.drag_to(timeline, source_position=spot(page, 0.11, 0), target_position=spot(page, 0.19, 0))
    assert colour(page, 0.9, 4) == FAILED
    page.click("#unzoom")
    timeline.click(position=spot(page, 0.6, 4))
    expect(page.locator("#details")).to_contain_text("10* from 1 s, for 3 s: moved")


def test_users_text_stays_text(visit, tmp_path):
    page = visit(eventful(tmp_path / "<i>$run"))
    page.fill("#search", "ONERROR failed")
    expect(page.locator("#found")).to_contain_text("of 1")
    page.press("#jobs tbody tr", "Enter")
    details = page.inner_text("#details")
    assert (
        "</script><script>ran=1</script><img src=x onerror=ran=1>[red]$(x)'\"<!--\\x1b[2J\\x9b\\u202e"
        in details
    )
    assert "caf\\xe9 <b>last words</b> \\x1b[31m" in details
    assert page.inner_text("#title") == "<i>$run"
    assert page.locator("img, b, i").count() == 0
    assert page.evaluate("window.ran") is None


def column(page, title):
    at = page.locator("#jobs th").all_inner_texts().index(title)
    return page.locator(f"#jobs td:nth-child({at + 1})").all_inner_texts()


def sort_by(page, title):
    page.locator("#jobs").get_by_role("button", name=re.compile(f"^{title}\\W*$")).click()
    return column(page, title)


def test_numbers_sort_as_numbers_wherever_they_stand(visit, tmp_path):
    rates = ["-2", "-0.5", "3.2e-7", "0.031", "0.25", "0.5", "0.9", "10"]
    shuffled = random.Random(1).sample(rates, len(rates))
    cases = [({"rate": rate}, {"loss": -float(rate), "note": f"at {rate} K"}) for rate in shuffled]
    page = visit(study(tmp_path, [({}, {"loss": "nan"}), ({}, None), *cases]))
    assert sort_by(page, "rate") == [*rates, "", ""]
    assert sort_by(page, "rate") == [*reversed(rates), "", ""]
    assert sort_by(page, "note")[:8] == [f"at {rate} K" for rate in rates]
    assert sort_by(page, "loss") == [
        "-10",
        "-0.9",
        "-0.5",
        "-0.25",
        "-0.031",
        "-3.2e-7",
        "0.5",
        "2",
        "nan",
        "",
    ]


def test_no_digit_that_matters_is_lost(visit, tmp_path):
    page = visit(study(tmp_path, [({"seed": 2**62 + 1}, -76.02676541), ({"seed": 1}, -76.02676549)]))
    assert column(page, "seed") == [str(2**62 + 1), "1"]
    assert column(page, "result") == ["-76.0267654", "-76.0267655"]


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        (b'{"loss": 0.5, "fit": {"range": [1, 2]}}', {"loss": "0.5", "fit.range[1]": "2"}),
        (b"loss=0.5, E = -1.0D-3", {"loss": "0.5", "E": "-1.0D-3"}),
        (b"converged at step=12", {"result": "converged at step=12", "step": "12"}),
        (b"[done] caf\xe9", {"result": "[done] caf\\xe9"}),
    ],
)
def test_a_commands_last_line_is_its_result(visit, tmp_path, line, parts):
    page = visit(study(tmp_path, [({}, b"starting\n" + line + b"\n")]))
    assert {title: column(page, title)[0] for title in parts} == parts


GRID = [
    ({"rate": rate, "solver": solver}, {"loss": (rate - 2) ** 2 + extra, "steps": 10 * rate})
    for solver, extra in [("cg", 0.5), ("sor", 0.25)]
    for rate in (1, 2, 20)
]


def test_the_page_names_the_best_case_and_plots_any_result_against_any_parameter(visit, tmp_path):
    page = visit(study(tmp_path, GRID))
    lowest, plot = page.locator("#extremes > div").first, page.locator("#plot")
    assert lowest.inner_text().splitlines() == ["Lowest loss", "0.25", "case-5", "rate=2, solver=sor"]
    assert [page.locator(f"#{name} :checked").inner_text() for name in ("x", "series")] == ["rate", "solver"]

    page.fill("#search", "solver=cg rate=2")  # And not 20.
    assert column(page, "Name") == ["case-2"]
    page.fill("#search", "solver=cg loss<=1.5")
    assert column(page, "Name") == ["case-1", "case-2"]
    expect(lowest).to_contain_text("case-2")

    page.select_option("#y", label="steps")
    page.select_option("#x", label="solver")
    expect(lowest).to_contain_text("case-1")
    plot.click(position={"x": plot.bounding_box()["width"] / 2 + 8, "y": 35})  # The one solver, at the top.
    expect(page.locator("#details h2")).to_have_text("Job 2: case-2")


def test_a_job_that_failed_is_never_the_best(visit, tmp_path):
    rundir = study(tmp_path, [({"n": n}, f"loss={n}\n".encode()) for n in range(3)], failed={1})
    page = visit(rundir)
    assert page.locator("#extremes > div").first.inner_text().splitlines()[:2] == ["Lowest loss", "1"]
    assert "loss=0" in page.inner_text("#failures")


def test_a_case_that_was_removed_or_changed_is_no_longer_the_best(visit, tmp_path):
    rundir = study(tmp_path, [({"n": n}, {"loss": n}) for n in range(4)])
    with closing(Journal(rundir)) as journal:
        journal.append([Removed(T + 9999, 1), Requeued(T + 9999, 2, "rod.in changed", "changed")])
    page = visit(rundir)
    assert page.locator("#extremes > div").first.inner_text().splitlines()[:2] == ["Lowest loss", "2"]
    assert column(page, "State") == ["removed", "queued", "done", "done"]
    assert column(page, "Reason")[1].startswith("rod.in changed")
    assert "1 queued, 2 done, 1 removed" in page.inner_text("#figures")
    assert figures(page)["Duration"] == "5 s"


def test_a_node_that_a_child_shares_with_its_parent_is_busy_once(visit, tmp_path):
    child = [replace(submitted(3, "child"), parent=1), Started(T + 2, 3, (0,))]
    ends = [Ended(T + 4, 1, "done"), Ended(T + 6, 3, "done"), Stopped(T + 10, "")]
    page = visit(RunDirectory.create(tmp_path, [*BUSY, *child, *ends]))
    assert figures(page)["Utilisation"] == "50.0%"  # (6 + 4) / (2 * 10)
    assert colour(page, 0.1, 0) == colour(page, 0.3, 1) != colour(page, 0.3, 0)


def test_parameters_and_results_stay_text(visit, tmp_path):
    cases = [({HOSTILE: f"{HOSTILE}{n}", "State": "x"}, {HOSTILE: n, "__proto__": HOSTILE}) for n in (1, 2)]
    page = visit(study(tmp_path, cases))
    page.select_option("#series", index=1)
    assert "<img src=x" in page.inner_text("#extremes") and "</script>" in page.inner_text("#series-legend")
    assert column(page, "State") == ["done", "done"]
    assert page.locator("img").count() == 0 and page.evaluate("window.ran") is None


BUSY = [EVENTFUL[0], submitted(1, "a", 2), submitted(2, "b"), launched(T, size=2), Started(T, 1, (0, 1))]


def test_a_killed_launch_claims_no_more_and_no_less_than_is_known(visit, tmp_path):
    page = visit(RunDirectory.create(tmp_path / "new", [*BUSY, Alive(T + 9)]))
    found = figures(page)
    assert (found["Duration"], found["Utilisation"], found["Mean wait"]) == (
        "≥\xa09 s",
        "100.0%",
        "≥\xa04.5 s",
    )
    assert "done/" not in page.inner_text("#figures")
    assert "The launch died" in page.inner_text("#warning")

    page = visit(RunDirectory.create(tmp_path / "old", [*BUSY[:-1], Started(T + 0.01, 1, (0, 1))]))
    assert not figures(page)["Utilisation"].endswith("%")
    assert "does not say when" in page.inner_text("#warning")


def test_nodes_that_a_launch_did_not_have_are_not_idle(visit, tmp_path):
    page = visit(RunDirectory.create(tmp_path, [*BUSY, Alive(T + 5), launched(T + 99), Stopped(T + 104, "")]))
    assert (colour(page, 0.1, 4), colour(page, 0.7, 4)) == ([0, 0, 0], IDLE)
    assert figures(page)["Utilisation"] == "20.0%"


def test_a_job_that_ran_again_says_why_and_has_the_time_that_hcrt_jobs_gives(visit, tmp_path):
    again = [
        Requeued(T + 50, 1, "node 1 died", "node"),
        Started(T + 60, 1, (0, 1)),
        Ended(T + 3760, 1, "done"),
    ]
    page = visit(RunDirectory.create(tmp_path, [*BUSY, *again]))
    assert "1h01m" in CliRunner().invoke(cli, ["jobs", "--dir", str(tmp_path)]).output
    assert column(page, "Elapsed") == ["1 h 1 min", ""]
    assert column(page, "Reason")[0] == "was queued again: node 1 died"
    assert "job 1 (a) is queued again: node 1 died" in page.inner_text("#events")
    page.press("#jobs tbody tr", "Enter")
    assert "for 50 s: requeued (node 1 died)" in page.inner_text("#details")


def test_output_is_kept_for_thousands_of_jobs_and_never_dropped_in_silence(visit, tmp_path, monkeypatch):
    rundir = study(tmp_path, [({}, f"word{n}.\nthe end\n".encode()) for n in range(1, 1201)], failed={1199})
    page = visit(rundir)
    page.fill("#search", "word1200.")
    assert column(page, "Job") == ["1200"]

    monkeypatch.setattr("hcrt.views.page._OUTPUT_ROOM", 1)
    page = visit(rundir)
    assert "word1199." in page.inner_text("#failures")
    assert "no room for the output of 1,199 jobs" in page.inner_text("#scope")
    page.press("#jobs tbody tr", "Enter")
    assert "hcrt logs 1" in page.inner_text("#details")


def test_a_phone_shows_whole_cells_and_keeps_the_names_in_sight(visit, tmp_path):
    page = visit(study(tmp_path, [({"mesh": "meshes/wing-fine-boundary-layer.msh"} | p, r) for p, r in GRID]))
    page.set_viewport_size({"width": 390, "height": 800})
    page.reload()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    cells = page.locator("#jobs td")
    assert cells.evaluate_all(
        "(all) => all.every((td) => td.scrollWidth <= td.clientWidth && td.clientWidth < 250)"
    )
    cells.last.scroll_into_view_if_needed()
    assert page.locator("#jobs td:nth-child(2)").last.bounding_box()["x"] > 0


def test_runs_with_little_to_show(visit, tmp_path):
    assert figures(visit(RunDirectory.create(tmp_path / "empty", EVENTFUL[:1])))["Jobs"] == "0"
    with closing(Journal(rundir := eventful(tmp_path / "live", up_to(Moving)))):
        assert "still live" in visit(rundir).inner_text("#about")


@pytest.mark.parametrize(
    ("spec", "size"), [("hypercube", 1024), ("torus-cube:2x3x8", None), ("tree-cube:4", None)]
)
def test_a_simulated_run_has_the_simulators_figures(visit, tmp_path, spec, size):
    records, outcome = simulated(spec, size, 200)
    page = visit(RunDirectory.create(tmp_path, records))
    assert page.inner_text("#about").startswith("Simulated")
    assert figures(page)["Utilisation"] == f"{outcome.utilisation:.1%}"
    assert figures(page)["Mean wait"] == page.evaluate("(wait) => span(wait)", outcome.mean_wait)


def test_100000_jobs_can_be_seen_searched_and_sorted(visit, tmp_path):
    ids, task = range(1, 100_001), Command(("true",))
    records = [EVENTFUL[0], *(Submitted(T, n, task, Options(name=f"case-{n}")) for n in ids), launched(T)]
    for n in ids:
        records += [Started(T + n, n, (0,)), Ended(T + n + 1, n, "failed" if n == 77_777 else "done")]
    page = visit(RunDirectory.create(tmp_path, records))
    rows = page.locator("#jobs tbody tr")
    assert colour(page, 0.5, 0)[0] < 200  # Jobs far narrower than a pixel still add up to a bar.
    assert rows.count() == 50
    page.click("#later")
    expect(rows.first).to_contain_text("case-51")
    page.get_by_role("button", name="Start").click(click_count=2)
    expect(rows.first).to_contain_text("case-100000")
    page.fill("#search", "case-7777")
    expect(rows).to_have_count(11)
    page.select_option("#state", "failed")
    expect(rows).to_contain_text(["case-77777"])
