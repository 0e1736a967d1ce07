// The header, the keyboard, and which view is shown.
import { BoardView } from "./board.js";
import { CaseView } from "./cases.js";
import { canUndo, galleryNames, getName, groupRowsByName, isCaseDecided, openDecisions, undoLastChange } from "./decisions.js";
import { data, formatCount, getElement, showMessage } from "./dom.js";
import { downloadDecisions, importDecisions } from "./files.js";
import { GridView } from "./grid.js";

const REPEATABLE_KEY_PATTERN = /^(Arrow.*|[-+=])$/;

openDecisions(redrawPage);
const views = { cases: new CaseView(redrawPage), grid: new GridView(redrawPage), board: new BoardView(redrawPage) };
let viewName = data.kind === "cluster" ? "board" : "cases";

function redrawPage() {
  const { id: focusedId, value: typedText } = document.activeElement ?? {};
  for (const name of Object.keys(views)) {
    getElement(name).hidden = name !== viewName;
    getElement(`show-${name}`).setAttribute("aria-current", name === viewName);
  }
  views[viewName].render();
  const decidedCount = data.cases.filter(isCaseDecided).length;
  getElement("progress").textContent = `${decidedCount} of ${data.cases.length} decided`;
  getElement("undo").disabled = !canUndo();
  renderFinishedState(decidedCount === data.cases.length);
  restoreFocus(focusedId && getElement(focusedId), typedText);
}

// Rendering replaces the focused element. If its successor is disabled, a neighbour keeps the keyboard's position.
function restoreFocus(element, typedText) {
  if (!element || element === document.activeElement) return;
  if (element.type === "text") element.value = typedText;
  (element.disabled ? element.parentElement.querySelector(":enabled") : element)?.focus({ preventScroll: true });
}

function renderFinishedState(isFinished) {
  getElement("finished").hidden = !isFinished;
  if (!isFinished) return;
  const namedCount = [...data.images.keys()].filter(getName).length;
  const newCount = [...groupRowsByName().keys()].filter((name) => !galleryNames.has(name)).length;
  getElement("finished").textContent =
    `Every case is decided: ${formatCount(namedCount, "image")} named, ${data.images.length - namedCount} skipped or left out, ` +
    `${formatCount(newCount, "new individual")}. Download the decisions, and pass them to "gallery confirm".`;
}

function undoAndShow() {
  const [row] = undoLastChange();
  if (row !== undefined) views.cases.openCase(data.cases.findIndex(({ photos }) => photos.includes(row)));
  showMessage(row === undefined ? "Nothing to undo." : "Undone.");
  redrawPage();
}

document.addEventListener("keydown", (event) => {
  // A held key would decide one case after another.
  if (event.repeat && event.key === "Enter") event.preventDefault();
  const isForControl = event.target.matches("input:not([type=checkbox]), select") || (event.key === "Enter" && event.target.matches("button, input"));
  if (isForControl || event.ctrlKey || event.metaKey || event.altKey) return;
  const action = event.key.toLowerCase() === "u" ? undoAndShow : views[viewName].findKeyAction?.(event);
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || REPEATABLE_KEY_PATTERN.test(event.key)) action();
});
for (const name of Object.keys(views)) {
  getElement(`show-${name}`).onclick = () => {
    viewName = name;
    redrawPage();
    if (name === "cases") getElement("accept").focus({ preventScroll: true });
  };
}
getElement("show-grid").hidden = !data.cases.some(({ suggestion, probability }) => suggestion && probability !== null);
getElement("undo").onclick = undoAndShow;
getElement("download").onclick = downloadDecisions;
getElement("import").onclick = () => getElement("file").click();
getElement("file").onchange = async ({ target }) => {
  importDecisions(await target.files[0].text(), redrawPage);
  target.value = "";
};
redrawPage();
