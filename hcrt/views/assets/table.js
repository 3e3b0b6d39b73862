// The jobs, a page at a time. What the search finds also stands out in the timeline, and is what the plot shows.

{
  const PAGE = 50, RARE = 1000, LONGEST_CELL = 160;
  let ordered = jobs, found = jobs, shown = columns, first = 0, sorting = { column: columns[0], sign: 1 };

  const searchable = (job) => job.searchable ??= [
    ...ofKind("job", "detail").filter((column) => !column.unit).map((column) => cell(column, job)),
    ...assignments(ofKind("parameter", "result"), job),
    ...job.stints.map((stint) => stint.reason), run.work[job.index], run.results[job.id], run.output[job.id],
  ].join("\n").toLowerCase();

  // A word such as "cells=96" or "error<1e-4" compares a column. Any other is looked for as text.
  function criterion(word) {
    const [, title, relation, wanted] = word.match(/^(.+?)(<=|>=|[=<>])(.+)$/) ?? [];
    const candidates = [...ofKind("parameter", "result"), ...columns];
    const column = candidates.find((each) => each.title === title) ?? candidates.find((each) => each.title.toLowerCase() === title?.toLowerCase());
    const lower = (column ? wanted : word).toLowerCase(), amount = toNumber(lower);
    if (!column) return (job) => searchable(job).includes(lower);
    return (job) => {
      const value = cell(column, job), own = toNumber(value);
      return (relation.includes("=") && (own === amount || String(value).toLowerCase() === lower))
        || (relation[0] === "<" && own < amount) || (relation[0] === ">" && own > amount);
    };
  }

  function search() {
    const criteria = byId("search").value.split(/\s+/).filter(Boolean).map(criterion), state = byId("state").value;
    for (const job of jobs) job.matches = (!state || job.state === state) && criteria.every((holds) => holds(job));
    found = ordered.filter((job) => job.matches);
    for (const job of found) job.rare = found.length < Math.min(RARE, jobs.length);
    shown = columns.filter((column) => column.kind === "job" || found.some((job) => cell(column, job) !== ""));
    byId("scope").textContent = [
      criteria.length && `The search sees only the last ${run.lastLines} lines of each job's output; the run's logs folder has it all.`,
      omitted.size && `This page had no room for the output of ${counted(omitted.size, "job")}, so a search misses it. Use hcrt logs.`,
    ].filter(Boolean).join(" ");
    turnTo(0);
    drawTimeline();
    drawPlot();
  }

  function turnTo(index) {
    first = index;
    const page = found.slice(first, first + PAGE);
    const texts = shown.map((column) => written(column, page.map((job) => cell(column, job))));
    byId("jobs").tHead.replaceChildren(element("tr", "", ...shown.map(heading)));
    byId("jobs").tBodies[0].replaceChildren(...page.map((job, at) => jobRow(job, texts.map((own) => own[at]))));
    byId("jobs").parentNode.scrollTop = 0;
    byId("found").textContent = page.length ? `${number(first + 1)}–${number(first + page.length)} of ${number(found.length)}` : "Nothing found";
    byId("earlier").disabled = first === 0;
    byId("later").disabled = first + PAGE >= found.length;
  }

  const style = (column) => `${column.kind} ${column.numeric && column !== named("Name") && column !== named("Subcube") ? "number" : ""}`;

  function jobRow(job, texts) {
    const row = element("tr", "", ...shown.map((column, at) => {
      const text = shorten(firstLine(texts[at]), LONGEST_CELL);
      return element("td", style(column), element("div", column === named("State") ? job.state : "", text));
    }));
    row.tabIndex = 0;
    row.addEventListener("click", () => showDetails(job));
    row.addEventListener("keydown", (event) => {
      if (event.key !== "Enter") return;
      event.preventDefault();  // Or the same key would close the details again.
      showDetails(job);
    });
    return row;
  }

  function heading(column, at) {
    const made = element("th", style(column), element("button", "", shorten(column.title, 40)));
    if (column.kind === "parameter" || column.kind === "result") made.title = column.kind;
    if (sorting.column === column) made.ariaSort = sorting.sign > 0 ? "ascending" : "descending";
    made.addEventListener("click", () => {
      sorting = { column, sign: sorting.column === column ? -sorting.sign : 1 };
      ordered = sortedBy(jobs, (job) => cell(column, job), sorting.sign);
      found = ordered.filter((job) => job.matches);
      // The columns keep their widths, so that a second click meets the same heading.
      const headings = () => [...byId("jobs").tHead.rows[0].cells];
      const widths = headings().map((each) => each.getBoundingClientRect().width);
      turnTo(0);
      headings().forEach((each, index) => (each.style.minWidth = `${widths[index]}px`));
      headings()[at].firstChild.focus({ preventScroll: true });
    });
    return made;
  }

  for (const [state, count] of Object.entries(run.counts)) byId("state").add(new Option(`${state} (${number(count)})`, state));
  byId("search").addEventListener("input", search);
  byId("state").addEventListener("change", search);
  byId("earlier").addEventListener("click", () => turnTo(first - PAGE));
  byId("later").addEventListener("click", () => turnTo(first + PAGE));
  search();
}
