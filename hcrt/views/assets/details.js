// All that is known of one job, in a dialog.

const omitted = new Set(run.omitted);

function describeStint({ place, start, end, outcome, reason }) {
  return `${place.name} from ${span(start)}, for ${span(end - start)}: ${outcome}${reason ? ` (${reason})` : ""}`;
}

function lastOutput(job) {
  return omitted.has(job.id) ? `This page had no room for it. See hcrt logs ${job.id}` : run.output[job.id];
}

function showDetails(job) {
  const dialog = byId("details");
  const facts = [
    ["State", job.state],
    ["Reason", job.reason],
    ["Runs", run.work[job.index]],
    ["Ranks", String(job.ranks)],
    ["Parameters", assignments(ofKind("parameter"), job).join("\n")],
    ["Result", run.results[job.id]],
    ...ofKind("measure").map((column) => [column.title, writtenCell(column, job)]),
    ["Places", job.stints.map(describeStint).join("\n")],
    ["Last output", lastOutput(job)],
  ];
  dialog.querySelector("h2").textContent = `Job ${job.id}: ${job.name}`;
  dialog.querySelector("dl").replaceChildren(
    ...facts.flatMap(([term, text]) => (text ? [element("dt", "", term), element("dd", "", text)] : [])),
  );
  dialog.showModal();
}

function jobButton(job) {
  const button = element("button", "link", job.name);
  button.addEventListener("click", () => showDetails(job));
  return button;
}
