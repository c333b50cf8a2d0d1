// Starts the page, and draws the open tab after each change of the state.

const TABS = {
  errors: [drawRates, drawErrors, drawPlots],
  map: [drawMap, drawNeighbours],
  labels: [drawLabels],
};

function update(changes) {
  Object.assign(state, changes);
  for (const part of document.querySelectorAll("[data-tab]"))
    part.hidden = part.dataset.tab !== state.tab;
  for (const tab of byId("tabs").children)
    tab.setAttribute("aria-pressed", tab.value === state.tab);
  byId("mark-count").textContent = marks.size || "";
  refill(
    "models",
    models.map((one) => choice(one === state.model, () => chooseModel(one), modelName(one))),
  );
  for (const draw of TABS[state.tab]) draw();
  drawPair();
}

function chooseModel(model) {
  const rival = state.rival === model ? state.model : state.rival;
  update({ model, rival, page: 0 });
  if (state.print !== null) choosePrint(state.print);
}

/** Lets the arrow keys open the next or the previous pair of a list. */
function stepThroughList(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step || !event.target.matches("button.item")) return;
  event.preventDefault();
  const items = [...event.target.parentElement.querySelectorAll("button.item")];
  const next = items[items.indexOf(event.target) + step];
  next?.focus();
  next?.click();
}

function start() {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const setDark = (isDark) => document.documentElement.classList.toggle("dark", isDark);
  setDark(prefersDark.matches);
  prefersDark.onchange = () => {
    setDark(prefersDark.matches);
    update({});
  };
  byId("theme").onclick = () => {
    setDark();
    update({});
  };
  for (const tab of byId("tabs").children) tab.onclick = () => update({ tab: tab.value });
  addEventListener("keydown", stepThroughList);
  addEventListener("resize", () => update({}));
  startErrors();
  startMap();
  startLabels();
  startThreshold();
  if (!state.open.errors) update({ list: "accepts" });
}

start();
