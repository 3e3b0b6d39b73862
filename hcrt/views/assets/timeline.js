// Nodes against time, and below it, on the same axis, the busy nodes and the length of the queue.

const drawTimeline = (() => {
  const canvas = byId("timeline");
  const WHOLE = [0, run.duration || 1], SHORTEST = 1e-5;
  const STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];
  const TOP = 12, STRIP = 44, GAP = 24, AXIS = 22;
  const rows = Math.max(run.nodes.length, 1);
  const rowHeight = Math.min(Math.max(320 / rows, Math.min(4, 512 / rows)), 36);
  const bottom = TOP + rows * rowHeight, height = bottom + 2 * (STRIP + GAP) + AXIS;
  const left = Math.max(7 * (run.nodes.at(-1)?.length ?? 0), 7 * number(jobs.length).length, 28) + 10;
  const OUTCOME_COLOURS = { failed: "failed", timeout: "timeout", requeued: "requeued", cancelled: "requeued" };

  // One colour for each power of two, or for each few where the run has more than there are colours.
  const powers = [...new Set(run.places.map((place) => Math.ceil(Math.log2(place.size))))].sort((a, b) => a - b);
  const shade = (size) => Math.floor(powers.indexOf(Math.ceil(Math.log2(size))) * Math.min(6 / powers.length, 1));
  for (const place of run.places) place.colour = `size${shade(place.size)}`;
  for (const stint of stints) stint.colour = OUTCOME_COLOURS[stint.outcome] ?? (stint.borrowed ? "borrowed" : stint.place.colour);
  const layers = new Map(["size0", "size1", "size2", "size3", "size4", "size5", "requeued", "borrowed", "timeout", "failed"].map(
    (name) => [name, stints.filter((stint) => stint.colour === name)]));

  let [from, to] = WHOLE, width = 1, pen, picture, dragged = null;
  const x = (time) => left + ((time - from) / (to - from)) * width;
  const y = (row) => TOP + row * rowHeight;
  const timeAt = (pixel) => from + (Math.min(Math.max(pixel - left, 0), width) / width) * (to - from);
  const visible = (stint) => stint.end >= from && stint.start <= to;

  function draw() {
    pen = prepare(canvas, height);
    width = Math.max(canvas.clientWidth - left - 2, 1);
    drawAxes();
    pen.save();
    pen.beginPath();
    pen.rect(left, 0, width, height);
    pen.clip();
    drawAbsences();
    drawOutages();
    layers.forEach(drawLayer);
    drawNames();
    drawMoves();
    drawMarks();
    pen.restore();
    const busy = averages((add) => {
      stints.forEach((stint) => add(stint.start, stint.end, stint.place.size));
      run.overlaps.forEach(([start, end]) => add(start, end, -1));
    });
    const queued = averages((add) => run.waits.forEach(([start, end]) => add(start, end, 1)));
    drawStrip(bottom + GAP, "Busy nodes", busy, rows, "accent");
    drawStrip(bottom + STRIP + 2 * GAP, "Queued jobs", queued, Math.ceil(Math.max(...queued, 1) - 1e-6), "requeued");
    picture = null;
    byId("unzoom").disabled = from === WHOLE[0] && to === WHOLE[1];
  }

  function drawAxes() {
    pen.fillStyle = colour("idle");
    pen.fillRect(left, TOP, width, bottom - TOP);
    pen.fillStyle = colour("quiet");
    pen.textAlign = "right";
    const every = 2 ** Math.max(Math.ceil(Math.log2(14 / rowHeight)), 0);
    for (let row = 0; row < run.nodes.length; row += every) pen.fillText(run.nodes[row], left - 6, y(row + 0.5));
    const least = ((to - from) * 110) / width, unit = least < 1 ? 1 : 86400;
    const decade = unit * 10 ** Math.floor(Math.log10(least / unit));
    const step = (least >= 1 && STEPS.find((s) => s >= least)) || [1, 2, 5, 10].map((n) => n * decade).find((s) => s >= least);
    pen.textAlign = "left";
    for (let tick = Math.ceil(from / step); tick * step <= to; tick++) {
      const at = x(tick * step), text = span(tick * step, step);
      pen.fillRect(at, height - AXIS, 1, 14);
      if (at + pen.measureText(text).width + 4 < left + width) pen.fillText(text, at + 4, height - AXIS + 11);
    }
  }

  // A job narrower than a pixel is drawn as narrow as it is, so that a crowd of them shows its true density.
  // Only failures are widened, so that none is lost.
  function drawLayer(layer, name) {
    const least = name === "failed" || name === "timeout" ? 2 : 0, seam = rowHeight >= 4 ? 1 : 0;
    pen.fillStyle = colour(name);
    for (const matches of [false, true]) {
      pen.globalAlpha = matches ? 1 : 0.15;
      pen.beginPath();
      let pending = 0;
      for (const stint of layer) {
        if (stint.job.matches !== matches || !visible(stint)) continue;
        const start = Math.max(x(stint.start), 0), length = Math.min(x(stint.end), left + width + 2) - start;
        const drawn = length > 4 ? length - 1 : Math.max(length, stint.job.rare ? 2 : least);
        for (const [first, count] of stint.place.rows) pen.rect(start, y(first), drawn, count * rowHeight - seam);
        if (++pending % 256 === 0) {
          pen.fill();
          pen.beginPath();
        }
      }
      pen.fill();
    }
  }

  function drawNames() {
    pen.fillStyle = "#10161f";
    for (const stint of stints) {
      const start = Math.max(x(stint.start), left) + 4, room = Math.min(x(stint.end), left + width) - start - 3;
      if (room < 28 || !stint.job.matches || stint.borrowed) continue;
      let text = stint.job.name.slice(-room / 2);  // The cases of a sweep differ at the end.
      while (pen.measureText(text).width > room) text = `…${text.slice(2)}`;
      for (const [first, count] of stint.place.rows) {
        if (count * rowHeight >= 13) pen.fillText(text, start, y(first + count / 2));
      }
    }
  }

  // The rows are those of the largest launch. A smaller one had only the first of them.
  function drawAbsences() {
    for (const { nodes, start, end } of run.launches.filter((launch) => launch.nodes < rows)) {
      const first = Math.max(x(start), left), last = Math.min(x(end), left + width);
      if (last <= first) continue;
      pen.clearRect(first, y(nodes), last - first, bottom - y(nodes));
      pen.fillStyle = colour("quiet");
      const text = "not in this launch", room = last - first - pen.measureText(text).width;
      if (room > 8 && bottom - y(nodes) >= 13) pen.fillText(text, first + room / 2, (y(nodes) + bottom) / 2);
    }
  }

  function drawOutages() {
    for (const { row, state, start, end } of run.outages) {
      const first = Math.max(x(start), left), last = Math.min(x(end), left + width), tall = Math.max(rowHeight - 1, 1.5);
      pen.fillStyle = colour(state === "down" ? "failed" : "timeout");
      for (let at = first; at < last; at += 5) pen.fillRect(at, y(row), 1.5, tall);
    }
  }

  function middle(place, other) {
    const own = place.rows.find(([first]) => !other.rows.some(([start]) => start === first)) ?? place.rows[0];
    return y(own[0] + own[1] / 2);
  }

  function drawMoves() {
    const shown = landings.filter((stint) => stint.start >= from && stint.start <= to && stint.job.matches);
    const crowded = shown.length > width / 10;  // Arrows would hide the jobs; the marks above remain.
    pen.fillStyle = pen.strokeStyle = colour("move");
    pen.lineWidth = 2;
    for (const { start, place, before } of crowded ? [] : shown) {
      const at = x(start), tail = middle(before.place, place), head = middle(place, before.place);
      const back = Math.sign(tail - head) * 8;
      pen.stroke(new Path2D(`M${at},${tail} V${head + back}`));
      pen.fill(new Path2D(`M${at},${head} l-5,${back} h10 z M${at - 3},${tail} a3,3 0 1 0 0,-0.01`));
    }
  }

  function drawMarks() {
    const colours = { launch: colour("quiet"), move: colour("move"), fault: colour("failed"), node: colour("failed"), requeue: colour("requeued") };
    pen.strokeStyle = colours.fault;
    const drawn = new Set();  // Thousands of jobs may be queued again at one moment.
    for (const { time, kind, rows } of marks) {
      const at = x(time), key = `${kind} ${Math.round(at)} ${rows}`;
      if (time < from || time > to || drawn.has(key)) continue;
      drawn.add(key);
      pen.fillStyle = colours[kind];
      pen.fill(new Path2D(`M${at},${TOP - 2} l-4,-8 h8 z`));
      if (kind === "launch" && time > 0 && time < run.duration) pen.fillRect(at, TOP, 1, bottom - TOP);
      for (const row of rows) pen.stroke(new Path2D(`M${at - 4},${y(row + 0.5) - 4} l8,8 m0,-8 l-8,8`));
    }
  }

  // For each pixel, the mean over its time of the summed weights of some spans.
  function averages(forEachSpan) {
    const count = Math.ceil(width), changes = new Float64Array(count + 2);
    const change = (time, weight) => {
      const at = Math.min(Math.max(x(time) - left, 0), count), whole = Math.floor(at);
      changes[whole] += weight * (1 - (at - whole));
      changes[whole + 1] += weight * (at - whole);
    };
    forEachSpan((start, end, weight) => {
      change(start, weight);
      change(end, -weight);
    });
    let level = 0;
    return changes.slice(0, count).map((step) => (level += step));
  }

  function drawStrip(top, title, values, most, name) {
    pen.fillStyle = colour("idle");
    pen.fillRect(left, top, width, STRIP);
    pen.fillStyle = colour(name);
    values.forEach((value, at) => pen.fillRect(left + at, top + STRIP, 1, -STRIP * Math.min(value / most, 1)));
    pen.fillStyle = colour("quiet");
    pen.textAlign = "left";
    pen.fillText(title, left, top - 8);
    pen.textAlign = "right";
    pen.fillText(number(most), left - 6, top + 5);
    pen.fillText("0", left - 6, top + STRIP - 5);
  }

  function stintAt({ offsetX, offsetY }) {
    const time = timeAt(offsetX), row = Math.floor((offsetY - TOP) / rowHeight);
    const distance = (stint) => Math.max(stint.start - time, time - stint.end, 0);
    const near = stints.filter((stint) => distance(stint) <= (2 * (to - from)) / width
      && stint.place.rows.some(([first, count]) => row >= first && row < first + count));
    return offsetX < left ? undefined : near.sort((a, b) => distance(a) - distance(b) || b.start - a.start)[0];
  }

  function tipAt(event) {
    if (event.offsetY < TOP) {
      const near = marks.filter((mark) => Math.abs(x(mark.time) - event.offsetX) < 6);
      return near.slice(0, 8).map((mark) => `${span(mark.time)}: ${mark.text}`).join("\n");
    }
    const stint = stintAt(event);
    return stint ? `Job ${stint.job.id}: ${stint.job.name}\n${describeStint(stint)}` : "";
  }

  function zoom(start, end) {
    if (end - start >= SHORTEST) [from, to] = [start, end];
    draw();
  }

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    dragged = event.offsetX;
    picture ??= pen.getImageData(0, 0, canvas.width, canvas.height);
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    showTip(event, dragged === null ? tipAt(event) : "");
    if (dragged === null || !picture) return;
    pen.putImageData(picture, 0, 0);
    pen.fillStyle = `${colour("accent")}44`;
    pen.fillRect(dragged, TOP, event.offsetX - dragged, height - TOP - AXIS);
  });
  canvas.addEventListener("pointerup", (event) => {
    if (dragged === null) return;
    const [start, end] = [dragged, event.offsetX].sort((a, b) => a - b), stint = stintAt(event);
    dragged = null;
    showTip(event, "");
    if (end - start > 4) return zoom(timeAt(start), timeAt(end));
    if (picture) pen.putImageData(picture, 0, 0);
    if (stint) showDetails(stint.job);
  });
  canvas.addEventListener("pointercancel", () => {
    dragged = null;
    draw();
  });
  canvas.addEventListener("pointerleave", (event) => showTip(event, ""));
  byId("unzoom").addEventListener("click", () => zoom(...WHOLE));
  onRestyle(draw);

  const addToLegend = (symbol, name, text) => byId("legend").append(legendItem(symbol, `var(--${name})`, text));

  for (const [name, layer] of layers) {
    const sizes = run.places.filter((place) => place.colour === name).map((place) => place.size).sort((a, b) => a - b);
    const [least, most] = [sizes[0], sizes.at(-1)];
    if (sizes.length) addToLegend("■", name, (least < most ? `${least}–` : "") + counted(most, "node"));
    else if (layer.length) addToLegend("■", name, { requeued: "requeued or cancelled", timeout: "timed out", borrowed: "on its parent's nodes" }[name] ?? name);
  }
  if (run.launches.some((launch) => launch.nodes < rows)) addToLegend("□", "quiet", "not in this launch");
  if (landings.length) addToLegend("↓", "move", "migration");
  if (marks.some((mark) => mark.rows.length)) addToLegend("✕", "failed", "link fault");
  for (const state of new Set(run.outages.map((outage) => outage.state))) {
    addToLegend("||||", state === "down" ? "failed" : "timeout", `node ${state}`);
  }
  return draw;
})();
