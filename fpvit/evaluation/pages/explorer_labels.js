// Keeps the user's corrections of labels, and gives them out as an errata file.

const EXCLUDE = "exclude";
// This maps a print's cell in the errata to its finger's cell. explorer_page.py spells the cells, so
// that a spreadsheet takes none for a formula, and `prepare` reads each back as it was meant.
const marks = new Map(data.earlierErrata);
const earlierMarks = new Map(data.earlierErrata);
let hasUnsavedMarks = false;

/** Corrects a print. Without a finger, it goes back to the label that it came with. */
function mark(cell, finger = earlierMarks.get(cell)) {
  if (finger === undefined) marks.delete(cell);
  else marks.set(cell, finger);
  hasUnsavedMarks = marks.size > 0;
  byId("copied").textContent = "";
  drawnPair = undefined;
  update({});
}

/** Makes the menu below a print of the open pair. The other print's finger is offered first. */
function markMenu(print, other) {
  const { cell } = prints[print];
  const [own, theirs] = [fingerOf(print), fingerOf(other)];
  const option = (finger) => html("option", { value: finger.cell }, `It is finger ${finger.name}`);
  const rest = fingers.filter((finger) => finger !== own && finger !== theirs);
  const onchange = ({ target }) => mark(cell, target.value || undefined);
  const menu = html(
    "select",
    { onchange, "aria-label": "Correct this print's label" },
    html("option", { value: "" }, "Keep this label"),
    html("option", { value: EXCLUDE }, "Leave this print out"),
    own !== theirs && option(theirs),
    html("optgroup", { label: "Other fingers" }, rest.map(option)),
  );
  if (marks.get(cell) !== earlierMarks.get(cell)) {
    menu.value = marks.get(cell);
    menu.className = "marked";
  }
  return menu;
}

function errataText() {
  const quoted = (cell) => `"${cell.replaceAll('"', '""')}"`;
  return ["name,finger\n", ...[...marks].map((cells) => `${cells.map(quoted).join(",")}\n`)].join(
    "",
  );
}

const correction = (finger) =>
  finger === EXCLUDE ? ["Leave it out"] : ["File it under ", named(finger)];

function drawLabels() {
  const markItem = ([cell, finger]) => {
    const undo =
      finger === earlierMarks.get(cell)
        ? html("span", { class: "quiet" }, "From --errata")
        : html("button", { onclick: () => mark(cell) }, "Undo");
    const what = html("span", { class: "quiet" }, correction(finger));
    return html(
      "div",
      { class: "item" },
      html("span", { class: "names" }, named(cell), what),
      undo,
    );
  };
  refill("marks", [...marks].map(markItem), "Mark a wrong label in the menu below any print.");
  byId("errata").value = errataText();
  byId("download").disabled = byId("copy").disabled = marks.size === 0;

  if (data.suspects.length) state.open.labels ??= [data.suspects[0].print, data.suspects[0].other];
  const suspectItems = ({ print, other, reason, finger }) => {
    const { name, cell } = prints[print];
    const why = html("span", { class: "quiet" }, named(reason));
    const item = pairItem(
      print,
      other,
      html("span", { class: "names" }, html("b", {}, named(name)), why),
    );
    if (item.getAttribute("aria-pressed") === "false" || marks.get(cell) === finger) return [item];
    const agree = html(
      "button",
      { class: "agree", onclick: () => mark(cell, finger) },
      correction(finger),
    );
    return [item, agree];
  };
  refill(
    "suspects",
    data.suspects.flatMap(suspectItems),
    "No print's scores speak against its label.",
  );
}

function startLabels() {
  byId("download").onclick = () => {
    // The byte order mark tells a spreadsheet that the text is UTF-8.
    const file = new Blob(["\ufeff", errataText()], { type: "text/csv" });
    html("a", { href: URL.createObjectURL(file), download: "errata.csv" }).click();
    hasUnsavedMarks = false;
  };
  // A sandboxed frame may have neither downloads nor the Clipboard API, but it can copy a selection.
  byId("copy").onclick = () => {
    byId("errata").select();
    byId("copied").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
    hasUnsavedMarks = false;
  };
  addEventListener("beforeunload", (event) => {
    if (hasUnsavedMarks) event.preventDefault();
  });
}
