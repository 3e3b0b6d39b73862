// The run's data, and what the other scripts share. Text is only ever set as text, never as HTML.
"use strict";

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);

// Ids count up from 1 without gaps.
const jobs = run.jobs.map(([id, name, state, ranks, wait, attempts, note, work, parameters, result]) => ({
  id, name, state, ranks, wait, attempts, note, work, parameters, result,
  stints: [], start: null, seconds: null, subcube: "", matches: true, rare: false,
}));
for (const place of run.places) place.size = sum(place.rows, ([, count]) => count);
const stints = run.stints.map(([id, placeId, start, end, outcome]) => {
  const job = jobs[id - 1], place = run.places[placeId];
  const stint = { job, place, start, end, outcome, before: job.stints.at(-1) };
  job.stints.push(stint);
  job.start ??= start;
  job.seconds += end - start;
  job.subcube = place.name;
  return stint;
});
const landings = stints.filter((stint) => stint.before?.outcome === "moved");
const marks = run.marks.map(([time, kind, text, rows]) => ({ time, kind, text, rows }));

function sum(items, value) {
  return items.reduce((total, item) => total + value(item), 0);
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}

// Give a canvas this height and one pixel for each of the screen's. Drawing is then in CSS pixels.
function prepare(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return pen;
}

function onRestyle(draw) {
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}

const number = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

// A length of time, exact to `step` seconds if that is given.
function span(seconds, step) {
  if (seconds === null) return "";
  step ??= seconds < 1e-3 ? 1e-6 : seconds < 1 ? 1e-3 : seconds < 60 ? 0.1 : seconds < 3600 ? 1 : seconds < 86400 ? 60 : 3600;
  const digits = Math.max(Math.ceil(-Math.log10(step) - 1e-9), 0);
  let rest = Math.round(seconds / step) * step;
  if (rest > 0 && rest < 1 && digits > 2) return `${+(rest * 1000).toFixed(digits - 3)} ms`;
  const parts = [];
  for (const [unit, length] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    const count = Math.floor(rest / length + 1e-12);
    if (count) parts.push(`${count} ${unit}`);
    rest -= count * length;
  }
  if (rest > step / 2 || !parts.length) parts.push(`${+rest.toFixed(digits)} s`);
  return parts.join(" ");
}

function bytes(count) {
  const power = Math.min(Math.floor(Math.log10(count || 1) / 3), 4);
  return `${+(count / 1000 ** power).toPrecision(3)}\u00a0${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function describeStint({ place, start, end, outcome }) {
  return `${place.name} from ${span(start)}, for ${span(end - start)}: ${outcome}`;
}

function showDetails(job) {
  const dialog = byId("details");
  const facts = {
    State: job.state, Reason: job.note, Runs: job.work, Ranks: String(job.ranks), Parameters: job.parameters,
    Waited: span(job.wait), Places: job.stints.map(describeStint).join("\n"), Result: job.result,
    "Last output": run.output[job.id],
  };
  dialog.querySelector("h2").textContent = `Job ${job.id}: ${job.name}`;
  dialog.querySelector("dl").replaceChildren(
    ...Object.entries(facts).flatMap(([term, text]) => (text ? [element("dt", "", term), element("dd", "", text)] : [])),
  );
  dialog.showModal();
}
