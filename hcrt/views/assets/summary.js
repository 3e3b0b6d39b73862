// The heading, the figures, the failures, the waits, the links and the list of events.

{
  const { launch } = run;
  document.title = `${run.title} · hcrt report`;
  byId("title").textContent = run.title;
  // The simulator's clock begins at the epoch.
  const when = launch?.began ? new Date(launch.began * 1000).toLocaleString("en-GB", { dateStyle: "long", timeStyle: "short" }) : "Simulated";
  byId("about").textContent = !launch ? "Not launched yet" : [
    when,
    counted(launch.nodes, "node") + (launch.began ? ` on ${counted(launch.machines, "machine")}` : ""),
    launch.settings,
    run.launches.length > 1 && `${run.launches.length} launches, with the time between them left out`,
    run.live && "still live",
  ].filter(Boolean).join(" · ");

  const deaths = run.launches.filter((each) => each.died);
  // The host gives a sign of life each second. Without one, a launch may have lasted any time.
  const unknown = deaths.length > 0 && run.duration < 1;
  byId("warning").hidden = !deaths.length;
  byId("warning").textContent = `${run.launches.length === 1 ? "The launch" : `${deaths.length} of the launches`} died without stopping. `
    + (unknown ? "The journal does not say when, so the times here may be far too short." : "Times count up to the last sign of life.");

  const waited = jobs.filter((job) => job.wait !== null), isWaiting = (job) => job.state === "queued" && !job.stints.length;
  const waiting = waited.filter(isWaiting).length, atLeast = (open, text) => (open ? `≥\u00a0${text}` : text);
  const busy = sum(stints, (stint) => (stint.end - stint.start) * stint.place.size) - sum(run.overlaps, ([start, end]) => end - start);
  const down = new Set(run.outages.filter((outage) => outage.state === "down").map((outage) => outage.row)).size;
  const faulty = run.links.filter(([, , , failed]) => failed).length;
  const rate = run.duration && !unknown && stints.filter((stint) => stint.outcome === "done").length / run.duration;
  const [per, unit] = rate >= 1 ? [1, "s"] : rate >= 1 / 60 ? [60, "min"] : [3600, "h"];
  const figures = [
    ["Jobs", number(jobs.length), Object.entries(run.counts).map(([state, n]) => `${number(n)} ${state}`).join(", ")],
    ["Duration", atLeast(deaths.length, span(run.duration)), rate ? `${number(+(rate * per).toPrecision(3))} jobs done/${unit}` : ""],
    ["Utilisation", run.capacity && !unknown ? `${((100 * busy) / run.capacity).toFixed(1)}%` : "–", unknown ? "not known" : "of all nodes' time"],
    [
      "Mean wait",
      waited.length ? atLeast(waiting, span(sum(waited, (job) => job.wait) / waited.length)) : "–",
      waiting ? `${number(waiting)} not yet started` : "until the first start",
    ],
    ["Migrations", number(landings.length), `${counted(new Set(landings.map((stint) => stint.job)).size, "job")} moved`],
    ["Faults", number(down + faulty), `${counted(down, "node")}, ${counted(faulty, "link")}`],
  ];
  for (const [term, value, note] of figures) {
    byId("figures").append(element("div", "", element("dt", "", term), element("dd", "", value), element("dd", "", note)));
  }

  const MOST_CAUSES = 5;
  const causes = [...grouped(jobs.filter((job) => ["failed", "timeout"].includes(job.state)), (job) => firstLine(job.reason))];
  byId("failures").hidden = !causes.length;
  causes.slice(0, MOST_CAUSES).forEach(([reason, [job, ...others]], at) => {
    const title = element("summary", "", jobButton(job), others.length ? ` and ${number(others.length)} more: ` : ": ", element("span", job.state, shorten(reason, 300)));
    const failure = element("details", "", title, element("pre", "", lastOutput(job) || "It printed nothing."));
    failure.open = at === 0;
    byId("failures").append(failure);
  });
  if (causes.length > MOST_CAUSES) {
    byId("failures").append(element("p", "quiet", `The table has ${number(sum(causes.slice(MOST_CAUSES), ([, some]) => some.length))} more, with other reasons.`));
  }

  const row = (tag, texts) => element("tr", "", ...texts.map((text) => element(tag, "number", text)));
  const bySize = [];
  for (const job of waited) (bySize[Math.ceil(Math.log2(job.ranks))] ??= []).push(job);
  byId("waits").append(row("th", ["Ranks", "Jobs", "Waiting", "Median", "Longest"]));
  bySize.forEach((some) => {
    const [ranks, waits] = ["ranks", "wait"].map((key) => Float64Array.from(some, (job) => job[key]).sort());
    const median = (waits[(waits.length - 1) >> 1] + waits[waits.length >> 1]) / 2;
    const sizes = [...new Set([ranks[0], ranks.at(-1)])].join("–");
    const open = some.filter(isWaiting).length;
    byId("waits").append(row("td", [sizes, number(some.length), number(open), atLeast(open, span(median)), atLeast(open, span(waits.at(-1)))]));
  });

  const MOST_EVENTS = 500;
  const isCommon = (mark) => mark.kind === "move" || mark.kind === "requeue";
  const rare = marks.filter((mark) => !isCommon(mark)), common = marks.filter(isCommon);
  const listed = marks.length > MOST_EVENTS ? new Set([...rare, ...common].slice(0, MOST_EVENTS)) : new Set(marks);
  const addEvent = (time, kind, text) => byId("events").append(element("tr", "", element("td", "number quiet", time), element("td", kind, text)));
  for (const mark of marks) if (listed.has(mark)) addEvent(span(mark.time), mark.kind, mark.text);
  if (listed.size < marks.length) addEvent("", "quiet", `and ${number(marks.length - listed.size)} more, marked above the timeline`);

  const links = run.links.sort((a, b) => a[2] - b[2]), total = sum(links, ([, , sent]) => sent);
  const busiest = links.slice(-3).reverse().filter(([, , sent]) => sent).map(([a, b, sent]) => `${run.nodes[a]}–${run.nodes[b]} (${bytes(sent)})`);
  byId("traffic").textContent = total
    ? `${bytes(total)} in all. Busiest: ${busiest.join(", ")}.`
    : "None was recorded. Links carry migrations, shared data and hcrt.net, and not the jobs' own MPI messages.";

  const drawLinks = () => {
    const canvas = byId("arcs"), pen = prepare(canvas, 150), base = 130;
    const pitch = canvas.clientWidth / run.nodes.length, x = (node) => (node + 0.5) * pitch;
    for (const [a, b, sent, failed] of links) {
      const share = total ? Math.sqrt(sent / links.at(-1)[2]) : 0;
      pen.strokeStyle = colour(failed ? "failed" : "accent");
      pen.setLineDash(failed ? [4, 3] : []);
      pen.globalAlpha = failed ? 1 : 0.25 + 0.65 * share;
      pen.lineWidth = 1 + share * Math.min(pitch / 3, 6);
      pen.beginPath();
      pen.ellipse((x(a) + x(b)) / 2, base, (x(b) - x(a)) / 2, (base - 6) * ((b - a) / run.nodes.length) ** 0.7, 0, Math.PI, 0);
      pen.stroke();
    }
    pen.globalAlpha = 1;
    pen.fillStyle = colour("quiet");
    const room = pen.measureText(run.nodes.at(-1)).width + 6, every = 2 ** Math.max(Math.ceil(Math.log2(room / pitch)), 0);
    run.nodes.forEach((name, node) => {
      pen.fillRect(x(node) - 1.5, base, 3, 3);
      if (node % every === 0) pen.fillText(name, Math.max(x(node) - room / 2 + 3, 0), base + 13);
    });
  };
  byId("arcs").hidden = !links.length;
  if (links.length) {
    drawLinks();
    onRestyle(drawLinks);
  }
}
