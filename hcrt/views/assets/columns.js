// The table's columns: how their cells are read, compared and written.

const NUMBER = String.raw`(?:\d+\.?\d*|\.\d+)(?:[eEdD][-+]?\d+)?`;
const WHOLE_NUMBER = new RegExp(String.raw`^\s*[-+]?(?:${NUMBER}|inf|infinity)\s*$`, "i");
// Inside a text, the hyphen of "case-1" is no minus sign, while those of "t=-1" and "case--1" are.
const INNER_NUMBER = new RegExp(String.raw`((?:(?<![\p{L}\d])-)?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)`, "u");
const collator = new Intl.Collator("en");

const columns = run.columns;
const ofKind = (...kinds) => columns.filter((column) => kinds.includes(column.kind));
const cell = (column, job) => column.cells[job.index] ?? "";

// A sweep's table and a command's output give their numbers as text, Fortran's with a D for the exponent.
function toNumber(value) {
  if (typeof value === "number") return value;
  return WHOLE_NUMBER.test(value) ? Number(value.replace(/d/i, "e").replace(/inf\w*/i, "Infinity")) : NaN;
}

// Sort by a value of each item. Numbers come first, then texts, in which numbers count as numbers too.
// Empty values come last in both directions.
function sortedBy(items, value, sign = 1) {
  const keyed = items.map((item) => {
    const own = value(item), amount = toNumber(own);
    if (!Number.isNaN(amount)) return { item, group: 0, parts: [amount] };
    return { item, group: own ? 1 : 2, parts: own.split(INNER_NUMBER).map((part, at) => (at % 2 ? +part : part)) };
  });
  return keyed.sort((a, b) => a.group - b.group || sign * compareParts(a.parts, b.parts)).map(({ item }) => item);
}

function compareParts(ours, theirs) {
  for (let at = 0; at < Math.min(ours.length, theirs.length); at++) {
    const a = ours[at], b = theirs[at], order = a === b ? 0 : typeof a === "number" ? a - b : collator.compare(a, b);
    if (order) return order;
  }
  return ours.length - theirs.length;
}

function decimal(value, digits = 15) {
  if (Number.isInteger(value) && Math.abs(value) < 1e15) return String(value);
  const rounded = +value.toPrecision(digits), size = Math.abs(rounded);
  return size < 1e-3 || size >= 1e15 ? rounded.toExponential() : String(rounded);
}

// Write some cells of a column. Numbers get six digits, or as many more as it takes to tell them apart.
function written(column, values) {
  if (column.unit) return values.map((value) => (value === "" ? "" : { seconds: span, bytes }[column.unit](value)));
  for (let digits = 6; ; digits++) {
    const texts = values.map((value) => (typeof value === "number" ? decimal(value, digits) : value));
    if (digits === 17 || new Set(texts).size === new Set(values.map(String)).size) return texts;
  }
}

function writtenCell(column, job) {
  const value = cell(column, job);
  return column.unit ? written(column, [value])[0] : String(value);
}

// Such as ["alpha=0.1", "cells=48"].
function assignments(some, job) {
  return some.filter((column) => cell(column, job) !== "").map((column) => `${column.title}=${writtenCell(column, job)}`);
}

for (const column of columns) {
  const values = Object.values(column.cells).filter((value) => value !== null && value !== "");
  const numbers = values.filter((value) => !Number.isNaN(toNumber(value))).length;
  // A result of "nan" among numbers is a missing number, but a parameter of "auto" is a choice like the others.
  column.numeric = column.kind === "parameter" ? numbers === values.length : 2 * numbers >= values.length;
}
