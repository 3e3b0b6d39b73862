// Any result against any parameter, for the jobs that are done and that the search finds.

const drawPlot = (() => {
  const canvas = byId("plot"), HEIGHT = 300, TOP = 22, BOTTOM = 40, RIGHT = 14, CROWD = 2000;
  const PALETTE = ["#2f7fd1", "#e8890c", "#1f9e74", "#c95fa5", "#7a6fe0", "#a3803a", "#35b3cc", "#7d8794"];
  const done = jobs.filter((job) => job.state === "done"), parameters = ofKind("parameter");
  const outcomes = ofKind("result", "measure").filter((column) => done.some((job) => cell(column, job) !== ""));
  if (!ofKind("parameter", "result").length) byId("results").before(byId("nodes"));  // The run is no study.
  if (done.length < 2 || !outcomes.length) return () => {};
  byId("results").hidden = false;

  const levels = (column, some) => [...new Set(some.map((job) => cell(column, job)))].filter((value) => value !== "");
  const varied = parameters.filter((column) => levels(column, done).length > 1);
  // A parameter that no two jobs share is often only the name of the case.
  const repeated = varied.filter((column) => levels(column, done).length < done.filter((job) => cell(column, job) !== "").length);
  const firstX = [...repeated, ...varied].find((column) => column.numeric) ?? varied[0] ?? columns[0];
  const firstY = outcomes.find((column) => column.numeric);
  const firstSeries = repeated.find((column) => column !== firstX && levels(column, done).length <= PALETTE.length);

  const chosen = (name) => columns[byId(name).value];
  function offer(name, choices, first) {
    for (const column of choices) byId(name).add(new Option(column.title, columns.indexOf(column), false, column === first));
    const suggestScale = () => {
      const values = Float64Array.from(done, (job) => toNumber(cell(chosen(name), job))).filter(Number.isFinite).sort();
      const least = values[0], median = values[values.length >> 1], most = values.at(-1);
      byId(`log-${name}`).disabled = !chosen(name).numeric;
      byId(`log-${name}`).checked = chosen(name).numeric && least > 0 && most >= 100 * least && most > 3 * median;
    };
    if (byId(`log-${name}`)) {
      suggestScale();
      byId(name).addEventListener("change", suggestScale);
    }
  }
  offer("y", outcomes, firstY);
  offer("x", [...parameters, ...outcomes, columns[0], named("Ranks")], firstX);
  offer("series", varied, firstSeries);

  // An axis says where a value lies, from 0 to 1 or NaN if nowhere, and has ticks as pairs of a place and a text.
  function axis(name, some, room) {
    const column = chosen(name), log = byId(`log-${name}`).checked;
    if (!column.numeric) {
      const names = sortedBy(levels(column, some), (value) => value);
      const places = new Map(names.map((value, at) => [value, (at + 0.5) / names.length]));
      const every = Math.ceil(names.length / room);
      const ticks = names.filter((_, at) => at % every === 0).map((value) => [places.get(value), shorten(String(value), 14)]);
      return { place: (value) => places.get(value) ?? NaN, ticks };
    }
    const scaled = (value) => (log ? Math.log10(toNumber(value)) : toNumber(value));
    const [least, most] = extent(some.map((job) => scaled(cell(column, job))).filter(Number.isFinite));
    const margin = (most - least) * 0.06 || Math.abs(least) * 0.1 || 1, from = least - margin, to = most + margin;
    const place = (value) => (scaled(value) - from) / (to - from);
    let values = log ? multiples(from, to, room) : roundValues(from, to, room);
    if (log && values.length < 3) values = roundValues(10 ** from, 10 ** to, room);
    return { place, ticks: values.map((value) => [place(value), decimal(+value.toPrecision(15))]) };
  }

  function roundValues(from, to, room) {
    const least = (to - from) / room, decade = 10 ** Math.floor(Math.log10(least));
    const step = [1, 2, 5, 10].map((factor) => factor * decade).find((size) => size >= least), first = Math.ceil(from / step);
    return Array.from({ length: room + 1 }, (_, at) => (first + at) * step).filter((value) => value <= to);
  }

  // The ticks between two powers of ten: 1, 2, 5, 10 if there is room, and otherwise whole powers.
  function multiples(from, to, room) {
    const factors = (to - from) * 3 <= room ? [1, 2, 5] : [1], values = [];
    for (let power = Math.floor(from); power <= to; power += Math.ceil((to - from) / room)) {
      values.push(...factors.map((factor) => Number(`${factor}e${power}`)));
    }
    return values.filter((value) => Math.log10(value) >= from && Math.log10(value) <= to);
  }

  let points = [];

  function draw() {
    const pen = prepare(canvas, HEIGHT), across = chosen("x"), up = chosen("y");
    const valued = done.filter((job) => job.matches && cell(up, job) !== "");
    const placed = valued.filter((job) => cell(across, job) !== "");
    const vertical = axis("y", placed, 8), horizontal = axis("x", placed, Math.max(Math.floor(canvas.clientWidth / 85), 4));
    const left = Math.max(...vertical.ticks.map(([, text]) => pen.measureText(text).width), 20) + 10;
    const width = canvas.clientWidth - left - RIGHT, height = HEIGHT - TOP - BOTTOM;
    const x = (place) => left + place * width, y = (place) => TOP + (1 - place) * height;
    points = placed
      .map((job) => ({ job, x: x(horizontal.place(cell(across, job))), y: y(vertical.place(cell(up, job))) }))
      .filter((point) => Number.isFinite(point.x + point.y));

    pen.fillStyle = colour("line");
    for (const [place] of vertical.ticks) pen.fillRect(left, Math.round(y(place)), width, 1);
    for (const [place] of horizontal.ticks) pen.fillRect(Math.round(x(place)), TOP, 1, height);
    pen.fillStyle = colour("quiet");
    pen.fillRect(left, TOP + height, width, 1);
    pen.fillText(axisTitle(up), 0, 8);
    pen.textAlign = "right";
    for (const [place, text] of vertical.ticks) pen.fillText(text, left - 6, y(place));
    pen.textAlign = "center";
    for (const [place, text] of horizontal.ticks) pen.fillText(text, x(place), TOP + height + 12, width / horizontal.ticks.length);
    pen.fillText(axisTitle(across), x(0.5), HEIGHT - 8);
    drawSeries(pen, across.numeric && up.numeric && across.kind === "parameter");

    const missing = valued.length - points.length;
    byId("plotted").textContent = [
      `${counted(points.length, "job")} shown, of ${number(jobs.length)}: those that are done and have these values.`,
      missing && `${number(missing)} more cannot be placed on these axes.`,
      done.some((job) => !job.matches) && "The search and the choice of state apply here too.",
    ].filter(Boolean).join(" ");
    nameExtremes(up, valued);
  }

  const axisTitle = (column) => (column.unit ? `${column.title} (${column.unit})` : column.title);

  function drawSeries(pen, joinable) {
    const column = chosen("series"), series = grouped(points, ({ job }) => (column ? cell(column, job) : ""));
    const values = sortedBy([...series.keys()], (value) => value), many = values.length > PALETTE.length;
    const tint = (at) => (many ? `hsl(${260 - (220 * at) / (values.length - 1)} 65% 48%)` : PALETTE[at]);
    const radius = points.length > CROWD ? 1.2 : 4;
    values.forEach((value, at) => {
      const own = series.get(value).sort((a, b) => a.x - b.x);
      pen.fillStyle = pen.strokeStyle = tint(at);
      pen.lineWidth = 1.5;
      // A line would mislead where its jobs differ in another parameter than that on the axis.
      const alike = (other) => other === chosen("x") || own.every(({ job }) => cell(other, job) === cell(other, own[0].job));
      if (joinable && points.length <= CROWD && varied.every(alike)) {
        pen.globalAlpha = 0.5;
        pen.stroke(new Path2D(`M${own.map(({ x, y }) => `${x},${y}`).join(" ")}`));
      }
      pen.globalAlpha = points.length > CROWD ? 0.5 : 0.9;
      for (const { x, y } of own) {
        pen.beginPath();
        pen.arc(x, y, radius, 0, 2 * Math.PI);
        pen.fill();
      }
    });
    const listed = [...values.keys()].filter((at) => column && (!many || at % Math.ceil(values.length / 5) === 0));
    byId("series-legend").replaceChildren(...listed.map((at) =>
      legendItem("●", tint(at), values[at] === "" ? `no ${column.title}` : `${column.title}=${shorten(String(values[at]), 40)}`)));
  }

  function nameExtremes(column, some) {
    const value = (job) => toNumber(cell(column, job)), ranked = column.numeric ? some.filter((job) => !Number.isNaN(value(job))) : [];
    const [least, most] = extent(ranked.map(value));
    byId("extremes").replaceChildren(...[["Lowest", least], ["Highest", most]].flatMap(([word, amount]) => {
      const [job, ...ties] = ranked.filter((job) => value(job) === amount);
      return !job ? [] : element("div", "",
        element("dt", "", `${word} ${column.title}`),
        element("dd", "", written(column, [cell(column, job)])[0]),
        element("dd", "", jobButton(job), ties.length ? ` and ${number(ties.length)} more` : ""),
        element("dd", "", shorten(assignments(parameters, job).join(", "), 300)));
    }));
  }

  function jobAt({ offsetX, offsetY }) {
    const distance = (point) => Math.hypot(point.x - offsetX, point.y - offsetY);
    return points.filter((point) => distance(point) < 12).sort((a, b) => distance(a) - distance(b))[0]?.job;
  }

  canvas.addEventListener("pointermove", (event) => {
    const job = jobAt(event), shown = [...new Set([chosen("y"), chosen("x"), ...parameters])];
    showTip(event, job ? [`Job ${job.id}: ${job.name}`, ...assignments(shown, job)].join("\n") : "");
  });
  canvas.addEventListener("pointerleave", (event) => showTip(event, ""));
  canvas.addEventListener("click", (event) => jobAt(event) && showDetails(jobAt(event)));
  byId("results").addEventListener("change", draw);
  onRestyle(draw);
  return draw;
})();
