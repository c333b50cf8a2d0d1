// Draws the open pair: both prints, the minutiae that agree, their overlap and each model's heat.
// All lengths are in pixels of the first model's canvas.

const SIZE = data.size;
const FEWEST_TO_ALIGN = 3;
const FEWEST_TO_TRUST = 12;
const HEAT_COLOURS = [
  [40, 10, 90],
  [150, 40, 110],
  [230, 85, 50],
  [250, 175, 30],
  [255, 250, 170],
];
const ON_CPU = { willReadFrequently: true }; // These canvases are too small to gain from a GPU.
let clipCount = 0;

function minutiaeOf(print) {
  const values = unpack(prints[print].minutiae ?? "", Int16Array);
  return Array.from({ length: values.length / 3 }, (_, i) => ({
    x: values[3 * i] / 10,
    y: values[3 * i + 1] / 10,
    degrees: values[3 * i + 2],
  }));
}

/** Returns the minutiae that agree as [left one, right one], or null if they were not paired. */
function partnersOf(left, right, ours, theirs) {
  const packed = data.pairs.partners[pairOf(left, right)];
  if (packed === undefined) return null;
  const numbers = unpack(packed);
  const side = left < right ? 0 : 1;
  const partners = (_, i) => [ours[numbers[2 * i + side]], theirs[numbers[2 * i + 1 - side]]];
  return Array.from({ length: numbers.length / 2 }, partners);
}

/** Finds the turn and shift that best lay the right print's partners on the left one's. */
function alignment(partners) {
  const mean = (side, key) => partners.reduce((sum, p) => sum + p[side][key], 0) / partners.length;
  const [leftX, leftY, rightX, rightY] = [mean(0, "x"), mean(0, "y"), mean(1, "x"), mean(1, "y")];
  let [along, across] = [0, 0];
  for (const [a, b] of partners) {
    const [ax, ay, bx, by] = [a.x - leftX, a.y - leftY, b.x - rightX, b.y - rightY];
    along += ax * bx + ay * by;
    across += ay * bx - ax * by;
  }
  const degrees = (Math.atan2(across, along) * 180) / Math.PI;
  const matrix = new DOMMatrix()
    .translate(leftX, leftY)
    .rotate(degrees)
    .translate(-rightX, -rightY);
  return { matrix, degrees };
}

/** Returns the share of the smaller print's area that the other print covers. */
function overlapShare(left, right, matrix) {
  const context = html("canvas").getContext("2d", ON_CPU);
  const [ours, theirs] = [left, right].map((print) => new Path2D(prints[print].outline));
  const { a, b, c, d, e, f } = matrix;
  const step = SIZE / 40;
  let [leftArea, rightArea, shared] = [0, 0, 0];
  for (let y = step / 2; y < SIZE; y += step) {
    for (let x = step / 2; x < SIZE; x += step) {
      if (context.isPointInPath(ours, x, y)) leftArea++;
      if (!context.isPointInPath(theirs, x, y)) continue;
      rightArea++;
      if (context.isPointInPath(ours, a * x + c * y + e, b * x + d * y + f)) shared++;
    }
  }
  return Math.min(1, shared / Math.max(1, Math.min(leftArea, rightArea)));
}

/** Returns the corners of a print's outline, or of its canvas if it has no outline. */
function cornersOf({ outline, size = SIZE }) {
  const points = [...(outline ?? "").matchAll(/([-\d.]+) ([-\d.]+)/g)];
  if (!points.length) return [new DOMPoint(0, 0), new DOMPoint(size, size)];
  return points.map(([, x, y]) => new DOMPoint(x, y));
}

/** Returns a square around each group of points. All have one side, so that the scale is one. */
function squaresAround(groups) {
  const span = (points, key) =>
    [Math.min, Math.max].map((end) => end(...points.map((p) => p[key])));
  const boxes = groups.map((points) => [span(points, "x"), span(points, "y")]);
  const side = 1.08 * Math.max(...boxes.flat().map(([low, high]) => high - low));
  const start = ([low, high]) => (low + high - side) / 2;
  return boxes.map(([across, down]) => ({ x: start(across), y: start(down), side }));
}

const drawing = (box, ...children) =>
  svg("svg", { class: "drawing", viewBox: box.join(" ") }, ...children);

/** Makes a square drawing that just holds some points. */
function closeUp(points, ...children) {
  const [{ x, y, side }] = squaresAround([points]);
  return drawing([x, y, side, side], ...children);
}

const notice = (text) =>
  svg("text", { transform: `translate(${SIZE / 2} ${SIZE / 2}) scale(${SIZE / 224})` }, text);
const blank = (text) => drawing([0, 0, SIZE, SIZE], notice(text));

/** Returns a group that shows its children only inside an outline. */
function clipped(outline, ...children) {
  const id = `clip-${clipCount++}`;
  const clip = svg("clipPath", { id }, svg("path", { d: outline }));
  return svg("g", {}, clip, svg("g", { "clip-path": `url(#${id})` }, ...children));
}

function pictureOf({ picture, size = SIZE }, attributes = {}) {
  if (picture === undefined) return null;
  const href = `data:image/webp;base64,${pictures[picture]}`;
  return svg("image", { href, width: size, height: size, ...attributes });
}

/** Draws a print's picture or else its outline. One that failed has its whole image, if any. */
function printShape(print) {
  const { outline } = print;
  if (outline === undefined) return [pictureOf(print) ?? notice("Unusable")];
  return [svg("path", { class: "outline", d: outline }), clipped(outline, pictureOf(print))];
}

/** Draws a minutia as a ring with a tail in its direction. */
function minutiaShape({ x, y, degrees }) {
  const transform = `translate(${x} ${y}) rotate(${degrees}) scale(${SIZE / (data.hasPictures ? 260 : 180)})`;
  return svg("path", { class: "minutia", transform, d: "M2 0a2 2 0 1 0-4 0a2 2 0 1 0 4 0h5" });
}

function bothPrints(left, right, ours, theirs, partners) {
  const [here, there] = squaresAround([left, right].map((print) => cornersOf(prints[print])));
  const [dx, dy] = [here.x + here.side - there.x, here.y - there.y];
  const moved = (minutia) => ({ ...minutia, x: minutia.x + dx, y: minutia.y + dy });
  const paired = new Set(partners.flat());
  const isAlone = (minutia) => !paired.has(minutia);
  const reach = ({ x, y }) => svg("circle", { class: "reach", cx: x, cy: y, r: SIZE / 55 });
  const link = (a, b) => {
    const line = svg("line", { class: "link", x1: a.x, y1: a.y, x2: b.x, y2: b.y });
    return svg("g", { class: "partner" }, line, [a, b].map(minutiaShape), [a, b].map(reach));
  };
  const view = drawing(
    [here.x, here.y, 2 * here.side, here.side],
    printShape(prints[left]),
    svg("g", { transform: `translate(${dx} ${dy})` }, printShape(prints[right])),
    [...ours.filter(isAlone), ...theirs.filter(isAlone).map(moved)].map(minutiaShape),
    partners.map(([a, b]) => link(a, moved(b))),
  );
  view.classList.toggle("pictured", data.hasPictures);
  return view;
}

function overlapView(left, right, ours, theirs, partners) {
  const figure = (shapes, ...caption) =>
    html(
      "figure",
      { class: "overlap" },
      shapes,
      html("figcaption", {}, html("b", {}, "Overlap "), ...caption),
    );
  if (partners.length < FEWEST_TO_ALIGN) {
    return figure(blank("Not aligned"), "needs three minutiae that agree.");
  }
  const { matrix, degrees } = alignment(partners);
  const transform = matrix.toString();
  const [ourOutline, theirOutline] = [prints[left].outline, prints[right].outline];
  const ink = (print, key) =>
    clipped(prints[print].outline, pictureOf(prints[print], { filter: `url(#${key}-ink)` }));
  const edge = (outline, key, minutiae, attributes) =>
    svg(
      "g",
      { class: "layer", style: `--key: var(--${key})`, ...attributes },
      svg("path", { class: "edge", d: outline }),
      data.hasPictures ? [] : minutiae.map((one) => minutiaShape(one)),
    );
  const fill = data.hasPictures
    ? [
        svg("path", { d: theirOutline, transform, fill: "#fff" }),
        ink(left, "first"),
        svg("g", { transform, style: "mix-blend-mode: multiply" }, ink(right, "second")),
      ]
    : [clipped(ourOutline, svg("path", { class: "shared", d: theirOutline, transform }))];
  const edges = [
    edge(ourOutline, "first", ours),
    edge(theirOutline, "second", theirs, { transform }),
  ];
  const share = Math.round(100 * overlapShare(left, right, matrix));
  const caption = `${share}% of the smaller print, at a turn of ${Math.abs(Math.round(degrees))}°.`;
  const doubt = partners.length < FEWEST_TO_TRUST && " So few minutiae may agree by chance.";
  const turned = cornersOf(prints[right]).map((corner) => corner.matrixTransform(matrix));
  return figure(closeUp([...cornersOf(prints[left]), ...turned], fill, edges), caption, doubt);
}

/** Turns a square grid of bytes into a translucent picture, which the browser smooths. */
function heatPicture(cells) {
  const side = Math.sqrt(cells.length);
  const canvas = html("canvas", { width: side, height: side });
  const pixels = new ImageData(side, side);
  cells.forEach((value, cell) => {
    const place = (value / 256) * (HEAT_COLOURS.length - 1);
    const [low, high] = [HEAT_COLOURS[Math.floor(place)], HEAT_COLOURS[Math.floor(place) + 1]];
    const mixed = low.map((part, i) => part + (place % 1) * (high[i] - part));
    pixels.data.set([...mixed, 150 + value / 5], 4 * cell);
  });
  canvas.getContext("2d", ON_CPU).putImageData(pixels, 0, 0);
  return canvas.toDataURL();
}

function heatView(model, ends) {
  const half = (print) => {
    const heat = model.heat[print];
    if (!heat) return blank(model.failed[print] ? "Unusable" : "Not computed");
    const shown = heat.outline === undefined ? prints[print] : heat;
    const { size, outline } = shown;
    const href = heatPicture(unpack(heat.cells));
    const layer = svg("image", { class: "cells", href, width: size, height: size });
    // Attention may rest beside the print, where hiding changes nothing.
    const isWhole = model.heatName === "Attention";
    const over = isWhole
      ? [layer, svg("path", { class: "rim", d: outline })]
      : clipped(outline, layer);
    return closeUp(cornersOf(isWhole ? { size } : shown), printShape(shown), over);
  };
  const hint = ends.every((print) => model.heat[print] || model.failed[print])
    ? ", bright where it is strong"
    : [" is computed for the worst errors. Raise ", html("code", {}, "--saliency"), " for more."];
  return html(
    "figure",
    { class: models.length > 1 ? "heat" : "heat alone" },
    ends.some((print) => model.heat[print]) && html("div", { class: "halves" }, ends.map(half)),
    html("figcaption", {}, html("b", {}, model.heatName), " of ", named(model.name), hint),
  );
}

function aboutPrint(print, other, key) {
  const { name, sensor, quality } = prints[print];
  const facts = ["Finger ", named(fingerOf(print).name), sensor && " · ", sensor && named(sensor)];
  const failures = new Set(models.map((model) => model.failed[print]).filter(Boolean));
  return html(
    "div",
    { class: "about" },
    html("b", { class: "name" }, keyed(key, named(name))),
    html("span", { class: "quiet" }, facts, ` · ${data.qualityName.toLowerCase()} ${quality}`),
    [...failures].map((reason) => html("span", { class: "wrong" }, `Unusable: ${reason}`)),
    markMenu(print, other),
  );
}

function drawVerdicts(pair) {
  const verdict = (model) => {
    const [score, threshold] = [model.scores[pair], thresholdOf(model)].map((s) =>
      scoreText(model, s),
    );
    const outcome = accepts(model, pair) ? "accepts" : "rejects";
    const mark = isRight(model, pair)
      ? html("b", { class: "right" }, ` ✓ ${outcome}`)
      : html("b", { class: "wrong" }, ` ✗ ${outcome}`);
    const figures = html("span", { class: "quiet" }, ` ${score}, threshold ${threshold}`);
    return html("span", { class: "verdict" }, modelName(model), mark, figures);
  };
  const title = html("h2", {}, isGenuine(pair) ? "Genuine pair" : "Impostor pair");
  refill("verdicts", [title, ...models.map(verdict)]);
}

let drawnPair;

/** Draws the open pair. A change of threshold alone needs only new verdicts. */
function drawPair() {
  const ends = state.open[state.tab];
  if (!ends) {
    drawnPair = undefined;
    return refill("pair", [], "Choose a pair to see its prints.");
  }
  const [left, right] = ends;
  if (drawnPair !== String(ends)) {
    drawnPair = String(ends);
    const [ours, theirs] = ends.map(minutiaeOf);
    const found = partnersOf(left, right, ours, theirs);
    const parts = [left, right, ours, theirs, found ?? []];
    const caption = found
      ? [
          html("b", {}, `${found.length} minutiae agree`),
          `, of ${ours.length} and ${theirs.length}. Lines join them.`,
        ]
      : ["The minutiae are paired only for the hardest pairs and the nearest neighbours."];
    const both = html(
      "figure",
      { class: "both" },
      bothPrints(...parts),
      html("figcaption", {}, caption),
      html(
        "div",
        { class: "halves" },
        aboutPrint(left, right, "first"),
        aboutPrint(right, left, "second"),
      ),
    );
    const heats = models.map((model) => heatView(model, ends));
    const views = html("div", { class: "views" }, both, overlapView(...parts), heats);
    refill("pair", [html("div", { id: "verdicts", class: "verdicts" }), views]);
  }
  drawVerdicts(pairOf(left, right));
}
