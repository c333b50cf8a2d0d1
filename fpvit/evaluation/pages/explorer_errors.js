// Lists the errors at the threshold, and the pairs that only one of two models gets right.

const PAGE_ROWS = 12;
const sensors = [...new Set(prints.map((print) => print.sensor))].sort();
const searchable = prints.map(({ name }, print) =>
  `${name}\n${fingerOf(print).name}`.toLowerCase(),
);

/** Returns a model's listed errors, those furthest from its threshold first. */
function errorsOf(model) {
  const errors = [];
  for (let pair = 0; pair < firsts.length; pair++) if (!isRight(model, pair)) errors.push(pair);
  const gap = (pair) => Math.min(Math.abs(model.scores[pair] - thresholdOf(model)), 1e9);
  return errors.sort((one, other) => gap(other) - gap(one));
}

/** Returns each list with its title, its pairs, and how many errors it could not look at. */
function errorLists() {
  const { model, rival } = state;
  const errors = errorsOf(model);
  const [rejects, accepted] = [errors.filter(isGenuine), errors.filter((p) => !isGenuine(p))];
  const unlisted = (one, found) =>
    one.falseAccepts[one.level] + one.falseRejects[one.level] - found;
  const lists = {
    rejects: ["False rejects", rejects, model.falseRejects[model.level] - rejects.length],
    accepts: ["False accepts", accepted, model.falseAccepts[model.level] - accepted.length],
  };
  if (rival) {
    const onlyRight = (one, other, theirs) => [
      html("span", {}, "Only ", named(one.name), " right"),
      theirs.filter((pair) => isRight(one, pair)).sort((a, b) => isGenuine(b) - isGenuine(a)),
      unlisted(other, theirs.length),
    ];
    lists.ours = onlyRight(model, rival, errorsOf(rival));
    lists.theirs = onlyRight(rival, model, errors);
  }
  return lists;
}

/** Returns the test that the filters put to a pair. */
function pairFilter() {
  const text = byId("name").value.toLowerCase();
  const sensor = byId("sensor").value;
  const least = Number(byId("least-quality").value || -Infinity);
  const most = Number(byId("most-quality").value || Infinity);
  return (pair) => {
    const [a, b] = [prints[firsts[pair]], prints[seconds[pair]]];
    const quality = Math.min(a.quality, b.quality);
    if (quality < least || quality > most) return false;
    if (sensor === "across") {
      if (a.sensor === b.sensor) return false;
    } else if (sensor !== "all" && a.sensor !== sensors[sensor] && b.sensor !== sensors[sensor]) {
      return false;
    }
    return searchable[firsts[pair]].includes(text) || searchable[seconds[pair]].includes(text);
  };
}

function errorItem(pair) {
  const ends = [firsts[pair], seconds[pair]];
  const score = (model) => {
    const title = `The score of ${model.name}`;
    const text = html("span", { title }, scoreText(model, model.scores[pair]));
    if (state.rival) text.style.color = `var(--model-${model.number})`;
    return text;
  };
  const kind = isGenuine(pair) ? "genuine" : "impostor";
  return pairItem(
    ...ends,
    html("span", { class: `key ${kind}`, title: `A ${kind} pair`, style: "flex: none" }),
    html(
      "span",
      { class: "names" },
      ends.map((print) => named(prints[print].name)),
    ),
    html("span", { class: "figures" }, [state.model, state.rival].filter(Boolean).map(score)),
  );
}

function drawErrors() {
  const passes = pairFilter();
  const lists = Object.entries(errorLists()).map(([key, [title, pairs, unlisted]]) => ({
    key,
    title,
    pairs: pairs.filter(passes),
    unlisted,
  }));
  const listButton = ({ key, title, pairs, unlisted }) => {
    const size = html("b", {}, count(pairs.length) + (unlisted ? "+" : ""));
    return choice(key === state.list, () => update({ list: key, page: 0 }), title, size);
  };
  refill("lists", lists.map(listButton));

  const { pairs, unlisted } = lists.find(({ key }) => key === state.list);
  const start = state.page * PAGE_ROWS;
  const shown = pairs.slice(start, start + PAGE_ROWS);
  if (!state.open.errors || !shown.includes(pairOf(...state.open.errors))) {
    state.open.errors = shown.length ? [firsts[shown[0]], seconds[shown[0]]] : null;
  }
  refill("errors", shown.map(errorItem), "No such pair at this threshold.");
  byId("page").textContent = shown.length
    ? `${count(start + 1)} to ${count(start + shown.length)} of ${count(pairs.length)}`
    : "";
  byId("previous").disabled = start === 0;
  byId("next").disabled = start + PAGE_ROWS >= pairs.length;
  byId("unlisted").textContent = unlisted
    ? `The page holds the worst errors, and lacks ${count(unlisted)} nearer to this threshold.`
    : "";

  const others = models.filter((model) => model !== state.model);
  refill(
    "rival",
    others.map((model) => html("option", { value: model.number }, model.name)),
  );
  byId("rival").value = state.rival?.number;
}

function startErrors() {
  const option = (value, text) => html("option", { value }, text);
  refill("sensor", [
    option("all", "All sensors"),
    option("across", "Pairs across two sensors"),
    ...sensors.map((sensor, number) => option(number, sensor || "Unknown sensor")),
  ]);
  byId("sensor").hidden = sensors.length < 2;
  byId("rival-label").hidden = models.length < 3;
  for (const id of ["name", "sensor", "least-quality", "most-quality"]) {
    byId(id).oninput = () => update({ page: 0 });
  }
  byId("rival").onchange = ({ target }) => update({ rival: models[target.value], page: 0 });
  byId("previous").onclick = () => update({ page: state.page - 1 });
  byId("next").onclick = () => update({ page: state.page + 1 });
}
