// The jobs, a page at a time. What the search finds also stands out in the timeline.

{
  const PAGE = 50, RARE = 1000;
  const collator = new Intl.Collator("en", { numeric: true });
  const firstLine = (text) => text.trim().split("\n", 1)[0];
  const columns = [
    { title: "Job", key: "id", numeric: true },
    { title: "Name", key: "name" },
    { title: "State", key: "state" },
    { title: "Ranks", key: "ranks", numeric: true },
    { title: "Subcube", key: "subcube" },
    { title: "Start", key: "start", numeric: true, show: span },
    { title: "Wait", key: "wait", numeric: true, show: span },
    { title: "Time", key: "seconds", numeric: true, show: span },
    { title: "Attempts", key: "attempts", numeric: true },
    { title: "Parameters", key: "parameters" },
    { title: "Result", key: "result" },
    { title: "Reason", key: "note", show: firstLine },
  ].filter(({ key }) => key === "id" || jobs.some((job) => job[key] !== ""));
  const body = element("tbody");
  let ordered = jobs, found = jobs, first = 0;

  const searchable = (job) => job.searchable ??= [
    job.id, job.name, job.state, job.subcube, job.note, job.work, job.parameters, job.result, run.output[job.id],
  ].join("\n").toLowerCase();

  function search() {
    const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean), state = byId("state").value;
    for (const job of jobs) job.matches = (!state || job.state === state) && words.every((word) => searchable(job).includes(word));
    found = ordered.filter((job) => job.matches);
    for (const job of found) job.rare = found.length < Math.min(RARE, jobs.length);
    turnTo(0);
    drawTimeline();
  }

  function turnTo(index) {
    first = index;
    const page = found.slice(first, first + PAGE);
    body.replaceChildren(...page.map(jobRow));
    byId("found").textContent = page.length ? `${number(first + 1)}–${number(first + page.length)} of ${number(found.length)}` : "No job matches";
    byId("earlier").disabled = first === 0;
    byId("later").disabled = first + PAGE >= found.length;
  }

  function jobRow(job) {
    const row = element("tr", "", ...columns.map(({ key, numeric, show = String }) =>
      element("td", numeric ? "number" : key === "state" ? job.state : "", show(job[key]))));
    row.tabIndex = 0;
    row.addEventListener("click", () => showDetails(job));
    row.addEventListener("keydown", (event) => {
      if (event.key !== "Enter") return;
      event.preventDefault();  // Or the same key would close the details again.
      showDetails(job);
    });
    return row;
  }

  function heading({ title, key, numeric }) {
    const cell = element("th", numeric ? "number" : "", element("button", "", title));
    cell.addEventListener("click", () => {
      const sign = cell.ariaSort === "ascending" ? -1 : 1;
      for (const other of cell.parentNode.children) other.ariaSort = null;
      cell.ariaSort = sign > 0 ? "ascending" : "descending";
      const compare = numeric ? (a, b) => (a ?? -1) - (b ?? -1) : collator.compare;
      ordered = jobs.slice().sort((a, b) => sign * compare(a[key], b[key]));
      found = ordered.filter((job) => job.matches);
      turnTo(0);
    });
    return cell;
  }

  byId("jobs").append(element("thead", "", element("tr", "", ...columns.map(heading))), body);
  for (const [state, count] of Object.entries(run.counts)) byId("state").add(new Option(`${state} (${number(count)})`, state));
  byId("search").addEventListener("input", search);
  byId("state").addEventListener("change", search);
  byId("earlier").addEventListener("click", () => turnTo(first - PAGE));
  byId("later").addEventListener("click", () => turnTo(first + PAGE));
  search();
}
