// Draws the score distributions and the DET curves, and lets the user move the threshold on them.

const MARGIN = { l: 62, r: 16, t: 8, b: 36 };

/** Moves the chosen model's threshold. The others follow, to no more false accepts than it has. */
function setLevel(level) {
  const allowed = state.model.falseAccepts[level];
  for (const model of models) model.level = levelWith(model, allowed);
  state.model.level = level;
  update({ page: 0 });
}

function levelWith(model, falseAccepts) {
  return firstWhere(model.thresholds.length, (level) => model.falseAccepts[level] <= falseAccepts);
}

function setThreshold(score) {
  const { thresholds } = state.model;
  setLevel(firstWhere(thresholds.length, (level) => thresholds[level] >= score));
}

/** Returns the logarithm of a rate. A rate of zero lies on the frame, at half an error. */
const logRate = (errors, pairs) => Math.log10(Math.max(errors, 0.5) / pairs);

function detPoint(model, level) {
  const x = logRate(model.falseAccepts[level], model.impostorPairs);
  return [x, logRate(model.falseRejects[level], model.genuinePairs)];
}

/** Describes an axis whose values are logarithms of rates. */
function rateAxis(title, least, mostTicks) {
  const every = Math.ceil(-least / mostTicks);
  const tickvals = Array.from({ length: Math.floor(-least / every) + 1 }, (_, i) => -i * every);
  const ticktext = tickvals.map((power) => percent(10 ** power));
  return { title: { text: title, standoff: 4 }, range: [least, 0], tickvals, ticktext };
}

function drawScores() {
  const { model } = state;
  const [low, high] = [model.thresholds[0], model.thresholds.at(-1)];
  const least = logRate(0, Math.max(model.impostorPairs, model.genuinePairs));
  const bars = (kind) => {
    const bins = model[`${kind}Bins`];
    const width = (high - low) / bins.length;
    return {
      type: "bar",
      x: bins.map((_, bin) => low + (bin + 0.5) * width),
      y: bins.map((pairs) => (pairs ? logRate(pairs, model[`${kind}Pairs`]) - least : 0)),
      base: least,
      width,
      marker: { color: colour(kind), opacity: 0.7, line: { width: 0 } },
    };
  };
  const xaxis = { title: { text: "Score", standoff: 4 }, range: [low, high], showgrid: false };
  const layout = layoutOf(byId("scores"), MARGIN, xaxis, rateAxis("Share of pairs", least, 4));
  const x = thresholdOf(model);
  const line = { color: colour("text"), width: 2 };
  layout.barmode = "overlay";
  layout.shapes = [{ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line }];
  Plotly.react("scores", [bars("impostor"), bars("genuine")], layout, { staticPlot: true });
}

function drawDet() {
  const trace = (model, levels, style) => {
    const points = levels.map((level) => detPoint(model, level));
    return { x: points.map(([x]) => x), y: points.map(([, y]) => y), cliponaxis: false, ...style };
  };
  const curves = models.map((model) => {
    const line = { color: colour(`model-${model.number}`), width: model === state.model ? 2 : 1.2 };
    return trace(model, [...model.thresholds.keys()], { mode: "lines", line });
  });
  const dots = models.map((model) => {
    const marker = { color: colour(`model-${model.number}`), size: model === state.model ? 12 : 8 };
    marker.line = { color: colour("card"), width: 1.5 };
    return trace(model, [model.level], { mode: "markers", marker });
  });
  const { impostorPairs, genuinePairs } = state.model;
  const mostTicks = Math.max(2, byId("det").clientWidth / 65);
  const xaxis = rateAxis("False accept rate", logRate(0, impostorPairs) - 0.03, mostTicks);
  const yaxis = rateAxis("False reject rate", logRate(0, genuinePairs) - 0.03, 4);
  const layout = layoutOf(byId("det"), MARGIN, xaxis, yaxis);
  Plotly.react("det", [...curves, ...dots], layout, { staticPlot: true });
}

let drawnPlots;

/** Draws both plots, unless only the lists have changed. */
function drawPlots() {
  const shown = String([
    state.model.number,
    state.model.level,
    colour("card"),
    byId("det").clientWidth,
  ]);
  if (shown === drawnPlots) return;
  drawnPlots = shown;
  drawScores();
  drawDet();
}

function drawThresholdField() {
  byId("threshold").value = scoreText(state.model, thresholdOf(state.model));
}

function drawRates() {
  const { model } = state;
  const { level, impostorPairs, genuinePairs } = model;
  if (document.activeElement !== byId("threshold")) drawThresholdField();
  const range = { min: model.thresholds[0], max: model.thresholds.at(-1), step: model.step };
  Object.assign(byId("slider"), range, { value: thresholdOf(model) });
  const presets = model.presets.map(([name, value]) => html("option", { value }, name));
  refill("preset", [html("option", { value: "", hidden: "" }, "Set to…"), ...presets]);
  byId("preset").value = model.presets.some(([, value]) => value === level) ? level : "";

  byId("far").textContent = percent(model.falseAccepts[level] / impostorPairs);
  byId("frr").textContent = percent(model.falseRejects[level] / genuinePairs);
  byId("far-count").textContent = `${count(model.falseAccepts[level])} of ${count(impostorPairs)}`;
  byId("frr-count").textContent = `${count(model.falseRejects[level])} of ${count(genuinePairs)}`;
  const [low, high] = model.eerInterval.map(percent);
  byId("eer").textContent = `EER ${percent(model.eer)} (${low} to ${high})`;
  const ratesOf = (other) => {
    const far = percent(other.falseAccepts[other.level] / impostorPairs);
    const frr = percent(other.falseRejects[other.level] / genuinePairs);
    return html("p", { class: "quiet" }, modelName(other), ` has FRR ${frr} at FAR ${far}`);
  };
  refill("others", models.filter((other) => other !== model).map(ratesOf));
}

/** Calls `move` with the pointer's place on a plot's axes, while it is pressed there. */
function onDrag(id, move) {
  const plot = byId(id);
  const follow = (event) => {
    if (!plot.hasPointerCapture(event.pointerId)) return;
    const box = plot.getBoundingClientRect();
    const across = (event.clientX - box.left - MARGIN.l) / (box.width - MARGIN.l - MARGIN.r);
    const up = (box.bottom - MARGIN.b - event.clientY) / (box.height - MARGIN.t - MARGIN.b);
    const along = ({ range: [low, high] }, share) => low + share * (high - low);
    move(along(plot.layout.xaxis, across), along(plot.layout.yaxis, up));
  };
  plot.onpointerdown = (event) => {
    plot.setPointerCapture(event.pointerId);
    follow(event);
  };
  plot.onpointermove = follow;
}

function nearestOnDet(x, y) {
  const gaps = Array.from(state.model.thresholds, (_, level) => {
    const [atX, atY] = detPoint(state.model, level);
    return Math.hypot(atX - x, atY - y);
  });
  return gaps.indexOf(Math.min(...gaps));
}

function startThreshold() {
  onDrag("scores", setThreshold);
  onDrag("det", (x, y) => setLevel(nearestOnDet(x, y)));
  byId("slider").oninput = ({ target }) => setThreshold(target.valueAsNumber);
  byId("preset").onchange = ({ target }) => setLevel(Number(target.value));
  // Waiting for the change event would redraw the lists under a click that leaves the field.
  byId("threshold").oninput = ({ target }) => target.value && setThreshold(target.valueAsNumber);
  byId("threshold").onblur = drawThresholdField;
  const presets = new Map(state.model.presets);
  setLevel(presets.get("FAR 0.1%") ?? presets.get("FAR 1%") ?? presets.get("EER"));
}
