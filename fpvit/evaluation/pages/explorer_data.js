// Reads the page's data, and holds the state and the helpers that the other scripts share.
// explorer_page.py writes the data, and joins these scripts into one module.
//
// Names are the user's text. They reach the page only as text nodes, and never reach Plotly, which
// would take them for markup.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const pictures = JSON.parse(byId("pictures").textContent);
const { prints, fingers } = data;

/** Decodes base64 into a typed array. */
function unpack(text, Type = Uint8Array) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = letters.charCodeAt(i);
  return new Type(bytes.buffer);
}

// A print is its place in `prints`, and a pair is its place in these two arrays, which are sorted.
const firsts = unpack(data.pairs.first, Uint16Array);
const seconds = unpack(data.pairs.second, Uint16Array);

// A model has a score for each listed pair. Its rising thresholds each have exact counts of errors
// among all pairs, listed or not. A level is a place in those three arrays.
const models = data.models.map((model, number) => ({
  ...model,
  number,
  scores: unpack(model.scores, Float32Array),
  thresholds: unpack(model.thresholds, Float64Array),
  falseAccepts: unpack(model.falseAccepts, Uint32Array),
  falseRejects: unpack(model.falseRejects, Uint32Array),
  map: unpack(model.map, Float32Array),
  level: 0,
}));

const state = {
  tab: "errors",
  model: models[0],
  rival: models[1], // The lists of pairs that only one model gets right are against this one.
  list: "rejects",
  page: 0,
  print: null, // This is the print that is chosen on the map.
  open: { errors: null, map: null, labels: null }, // Each tab has its open pair, as [left, right].
};

const isGenuine = (pair) => prints[firsts[pair]].finger === prints[seconds[pair]].finger;
const thresholdOf = (model) => model.thresholds[model.level];
const accepts = (model, pair) => model.scores[pair] >= thresholdOf(model);
const isRight = (model, pair) => accepts(model, pair) === isGenuine(pair);
const fingerOf = (print) => fingers[prints[print].finger];

/** Returns the first number below `length` that passes a test which all later ones pass too. */
function firstWhere(length, test) {
  let [low, high] = [0, length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (test(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

function pairOf(one, other) {
  const [a, b] = [Math.min(one, other), Math.max(one, other)];
  return firstWhere(firsts.length, (i) => firsts[i] > a || (firsts[i] === a && seconds[i] >= b));
}

const count = new Intl.NumberFormat("en-US").format;
const percent = (rate) => `${Number((100 * rate).toPrecision(3))}%`;
const digitsOf = (model) => Math.max(4, Math.round(-Math.log10(model.step)));
const scoreText = (model, score) => (isFinite(score) ? score.toFixed(digitsOf(model)) : "failed");
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** Gives a new element its attributes, its handlers such as `onclick`, and its children. */
function filled(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element[key] = value;
    else element.setAttribute(key, value);
  }
  element.append(...children.flat().filter((child) => child));
  return element;
}
const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Shows a user's text, so that its direction of writing cannot reorder what stands beside it. */
const named = (text) => html("bdi", {}, text);
const keyed = (key, text) => html("span", { class: "key", style: `--key: var(--${key})` }, text);
const modelName = (model) => keyed(`model-${model.number}`, named(model.name));

/** Replaces the children of an element, and keeps the keyboard's focus at its place among them. */
function refill(id, children, ifEmpty = "") {
  const parent = byId(id);
  const focused = [...parent.children].indexOf(document.activeElement);
  parent.replaceChildren(...children);
  if (!children.length && ifEmpty) parent.append(html("p", { class: "empty" }, ifEmpty));
  parent.children[focused]?.focus({ preventScroll: true });
}

const choice = (isChosen, onclick, ...children) =>
  html("button", { "aria-pressed": isChosen, onclick }, ...children);

/** Makes a row of a list, which opens a pair. */
function pairItem(left, right, ...children) {
  const [openLeft, openRight] = state.open[state.tab] ?? [];
  const open = () => update({ open: { ...state.open, [state.tab]: [left, right] } });
  const item = choice(left === openLeft && right === openRight, open, ...children);
  item.className = "item";
  return item;
}

/** Returns the layout that all plots share. */
function layoutOf(element, margin, xaxis, yaxis) {
  const axis = { gridcolor: colour("line"), zeroline: false, automargin: false };
  return {
    width: element.clientWidth,
    height: element.clientHeight,
    margin,
    showlegend: false,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: "system-ui, sans-serif", size: 11, color: colour("quiet") },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
  };
}
