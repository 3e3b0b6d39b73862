// The run's data, and what the other scripts share. Text is only ever set as text, never as HTML.
"use strict";

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);

// One of hcrt's own columns. A parameter or a result may have the same title.
const named = (title) => run.columns.find((column) => column.title === title && !["parameter", "result"].includes(column.kind));
const jobs = (() => {
  const [ids, names, states, ranks, waits, reasons] = ["Job", "Name", "State", "Ranks", "Wait", "Reason"].map((title) => named(title).cells);
  return ids.map((id, index) => ({
    id, index, name: names[index], state: states[index], ranks: ranks[index], wait: waits[index], reason: reasons[index],
    stints: [], matches: true, rare: false,
  }));
})();
for (const place of run.places) place.size = sum(place.rows, ([, count]) => count);
const stints = run.stints.map(([id, placeId, start, end, outcome, reason, borrowed]) => {
  const job = jobs[id - 1], place = run.places[placeId];  // Ids count up from 1 without gaps.
  const stint = { job, place, start, end, outcome, reason, borrowed, before: job.stints.at(-1) };
  job.stints.push(stint);
  return stint;
});
const landings = stints.filter((stint) => stint.before?.outcome === "moved");
const marks = run.marks.map(([time, kind, text, rows]) => ({ time, kind, text, rows }));

function sum(items, value) {
  return items.reduce((total, item) => total + value(item), 0);
}

function extent(values) {
  return values.reduce(([least, most], value) => [Math.min(least, value), Math.max(most, value)], [Infinity, -Infinity]);
}

function grouped(items, key) {
  const groups = new Map();
  for (const item of items) (groups.get(key(item)) ?? groups.set(key(item), []).get(key(item))).push(item);
  return groups;
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function legendItem(symbol, tint, text) {
  const sample = element("span", "", symbol);
  sample.style.color = tint;
  return element("li", "", sample, " ", text);
}

function showTip(event, text) {
  const tip = byId("tip");
  tip.textContent = text;
  tip.hidden = !text;
  tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
  tip.style.top = `${event.clientY + 14}px`;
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
const shorten = (text, room) => (text.length <= room ? text : `${text.slice(0, room - 1)}…`);
const firstLine = (text) => text.trim().split("\n", 1)[0];

// A length of time, exact to `step` seconds if that is given, and otherwise rounded as `hcrt jobs` rounds it.
function span(seconds, step) {
  if (!step && seconds >= 3600) seconds = Math.floor(Math.round(seconds) / 60) * 60;
  step ??= seconds < 1e-3 ? 1e-6 : seconds < 1 ? 1e-3 : seconds < 59.5 ? 0.1 : 1;
  const digits = Math.max(Math.ceil(-Math.log10(step) - 1e-9), 0);
  let rest = Math.round(seconds / step) * step;
  if (rest > 0 && rest < 1 && digits > 2) return `${+(rest * 1000).toFixed(digits - 3)} ms`;
  const parts = [];
  for (const [unit, length] of [["h", 3600], ["min", 60]]) {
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
