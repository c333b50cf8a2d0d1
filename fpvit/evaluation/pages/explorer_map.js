// Draws the map of the embeddings, and lists the nearest neighbours of a print.

const placeOf = (print) => [state.model.map[2 * print], state.model.map[2 * print + 1]];

/** Returns a trace through some places, where null lifts the pen. */
const through = (places, style) => ({
  x: places.map((place) => place?.[0] ?? null),
  y: places.map((place) => place?.[1] ?? null),
  hoverinfo: "skip",
  ...style,
});

/** Returns the lines from each print to the middle of its finger. */
function spokes(placed) {
  const byFinger = fingers.map(() => []);
  for (const print of placed) byFinger[prints[print].finger].push(placeOf(print));
  return byFinger.flatMap((own) => {
    const middle = [0, 1].map((axis) => own.reduce((sum, at) => sum + at[axis], 0) / own.length);
    return own.flatMap((place) => [place, middle, null]);
  });
}

function drawMap() {
  const plot = byId("map");
  const placed = [...prints.keys()].filter((print) => !isNaN(placeOf(print)[0]));
  // Fingers that follow each other get hues that are far apart.
  const hues = placed.map(
    (print) => `hsl(${Math.round(prints[print].finger * 137.5) % 360}, 62%, 55%)`,
  );
  const size = placed.length > 600 ? 5 : 8;
  const chosen = state.print === null ? [] : [state.print];
  const near = chosen.flatMap((print) => state.model.neighbours[print]);
  const rings = (some, name, across) =>
    through(some.map(placeOf), {
      mode: "markers",
      marker: { symbol: "circle-open", size: across, color: colour(name), line: { width: 2 } },
    });
  const traces = [
    through(spokes(placed), {
      mode: "lines",
      opacity: 0.55,
      line: { color: colour("quiet"), width: 0.7 },
    }),
    through(placed.map(placeOf), {
      mode: "markers",
      marker: { color: hues, size },
      customdata: placed,
      hoverinfo: "none",
    }),
    rings(near, "text", size + 5),
    rings(chosen, "wrong", size + 11),
  ];
  const margin = { l: 4, r: 4, t: 4, b: 4 };
  const layout = layoutOf(plot, margin, { visible: false }, { visible: false });
  Object.assign(layout, { hovermode: "closest", uirevision: state.model.number + 1 });
  const isNew = !plot.data;
  Plotly.react(plot, traces, layout, {
    displayModeBar: false,
    showTips: false,
    doubleClick: "autosize",
  });
  if (isNew) {
    plot.on("plotly_hover", ({ points, event }) => showTooltip(points[0].customdata, event));
    plot.on("plotly_unhover", () => (byId("tooltip").hidden = true));
    plot.on("plotly_click", ({ points }) => choosePrint(points[0].customdata));
  }
}

function showTooltip(print, pointer) {
  const tooltip = byId("tooltip");
  const finger = html("div", { class: "quiet" }, "Finger ", named(fingerOf(print).name));
  tooltip.replaceChildren(html("b", {}, named(prints[print].name)), finger);
  tooltip.hidden = false;
  const box = tooltip.parentElement.getBoundingClientRect();
  const [x, y] = [pointer.clientX - box.left, pointer.clientY - box.top];
  const isLeft = x < box.width / 2;
  tooltip.style.left = isLeft ? `${x + 14}px` : "auto";
  tooltip.style.right = isLeft ? "auto" : `${box.width - x + 14}px`;
  tooltip.style.top = `${y + 10}px`;
}

function choosePrint(print) {
  const [nearest] = state.model.neighbours[print];
  const map = nearest === undefined ? null : [print, nearest];
  update({ print, open: { ...state.open, map } });
}

function drawNeighbours() {
  const { print, model } = state;
  if (print === null)
    return refill("neighbours", [], "Click a print on the map for its nearest neighbours.");
  byId("neighbours-of").replaceChildren("Nearest to ", named(prints[print].name));
  const item = (other) => {
    const pair = pairOf(print, other);
    const kind = isGenuine(pair)
      ? html("span", { class: "right" }, "Same finger")
      : html("span", { class: "quiet" }, "Finger ", named(fingerOf(other).name));
    return pairItem(
      print,
      other,
      data.hasPictures && closeUp(cornersOf(prints[other]), printShape(prints[other])),
      html("span", { class: "names" }, named(prints[other].name), kind),
      html("span", { class: "figures" }, scoreText(model, model.scores[pair])),
    );
  };
  refill("neighbours", model.neighbours[print].map(item), "This model could not use the print.");
}

function startMap() {
  byId("find").oninput = ({ target }) => {
    const text = target.value.toLowerCase();
    const names = prints.map(({ name }) => name.toLowerCase());
    const found = names.includes(text)
      ? names.indexOf(text)
      : names.findIndex((n) => n.includes(text));
    if (text && found >= 0) choosePrint(found);
  };
}
