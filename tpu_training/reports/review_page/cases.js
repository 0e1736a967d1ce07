// One case at a time, beside a candidate.
import { CandidateFinder } from "./candidates.js";
import { LEFT_OUT, SKIPPED, applyChanges, assignName, getDecision, getName, isCaseDecided, makeDecision } from "./decisions.js";
import { createElement, createTile, data, describeThumbnail, formatCount, formatPercent, getElement, ignoreRepeatedClicks, showMessage } from "./dom.js";
import { makeAutomaticName, resolveTypedName } from "./names.js";
import { Viewer } from "./viewer.js";

const MAX_CASE_PHOTOS = 100;

export class CaseView {
  constructor(redraw) {
    this.redraw = redraw;
    this.viewer = new Viewer(getElement("pair"));
    this.actions = {
      accept: () => this.acceptSelection(),
      new: () => this.decideName(makeAutomaticName(this.getIncludedRows())),
      skip: () => this.skipCase(),
      back: () => this.moveBy(-1),
      next: () => this.moveBy(1),
    };
    for (const id of ["accept", "new", "skip"]) getElement(id).onclick = ignoreRepeatedClicks(this.actions[id]);
    for (const id of ["back", "next"]) getElement(id).onclick = this.actions[id];
    getElement("name").oninput = redraw;
    getElement("name").onkeydown = (event) => this.handleNameKey(event);
    this.openCase(Math.max(0, data.cases.findIndex((each) => !isCaseDecided(each))));
  }

  openCase(position) {
    this.position = Math.max(0, Math.min(data.cases.length - 1, position));
    this.current = data.cases[this.position];
    // `chosenName` stays null until the reviewer picks a candidate.
    [this.chosenName, this.shownKey, this.shownRow] = [null, null, this.current.photos[0]];
    getElement("name").value = "";
  }

  moveBy(step) {
    this.openCase(this.position + step);
    showMessage("");
    this.redraw();
  }

  getIncludedRows() {
    const included = this.current.photos.filter((row) => !getDecision(row)?.isLeftOut);
    return included.length ? included : this.current.photos;
  }

  getDecidedNames() {
    return [...new Set(this.current.photos.map(getName))].filter(Boolean);
  }

  // Empty for a new animal.
  getSelectedName() {
    return this.chosenName ?? this.getDecidedNames()[0] ?? this.current.suggestion;
  }

  acceptSelection() {
    const decidedNames = this.getDecidedNames();
    if (this.chosenName !== null || !decidedNames.length) {
      this.decideName(this.getSelectedName() || makeAutomaticName(this.getIncludedRows()));
      return;
    }
    // Earlier answers stay, also where the board has split the case. Its other images were not given that name.
    const unnamedRows = this.getIncludedRows().filter((row) => !getName(row));
    if (unnamedRows.length) assignName(unnamedRows, makeAutomaticName(unnamedRows));
    this.advance(`Kept ${decidedNames.join(", ")}`);
  }

  decideName(name) {
    assignName(this.getIncludedRows(), name);
    this.advance(`Saved ${name}`);
  }

  skipCase() {
    applyChanges(this.getIncludedRows().map((row) => [row, SKIPPED]));
    this.advance("Skipped");
  }

  advance(outcome) {
    showMessage(`${outcome} for case ${this.position + 1}.`);
    const later = data.cases.findIndex((each, position) => position > this.position && !isCaseDecided(each));
    const undecided = later >= 0 ? later : data.cases.findIndex((each) => !isCaseDecided(each));
    this.openCase(undecided >= 0 ? undecided : this.position);
    this.redraw();
    getElement("accept").focus({ preventScroll: true });
  }

  chooseName(name) {
    [this.chosenName, this.shownKey, getElement("name").value] = [name, null, ""];
    this.redraw();
    getElement("accept").focus({ preventScroll: true });
  }

  toggleLeftOut(row) {
    const others = this.getIncludedRows().filter((each) => each !== row);
    if (getDecision(row)?.isLeftOut) {
      const name = this.getDecidedNames()[0];
      applyChanges([[row, name ? makeDecision(name) : undefined]]);
    } else if (others.length) applyChanges([[row, LEFT_OUT]]);
    else showMessage("A case keeps at least one image. Skip it instead.", true);
    this.redraw();
  }

  handleNameKey(event) {
    if (event.key === "Escape") getElement("accept").focus();
    if (event.key === "ArrowDown") getElement("results").firstChild?.focus();
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    const name = event.target.value.trim() && resolveTypedName(event.target.value);
    if (name) this.decideName(name);
  }

  findKeyAction(event) {
    const viewerAction = this.viewer.findKeyAction(event);
    if (viewerAction) return viewerAction;
    const candidate = /^[1-9]$/.test(event.key) && this.candidates[event.key - 1];
    if (candidate) return () => this.chooseName(candidate.name);
    const { accept, back, next, skip } = this.actions;
    const actions = { enter: accept, n: this.actions.new, s: skip, arrowleft: back, arrowright: next, t: () => getElement("name").focus() };
    return actions[event.key.toLowerCase()];
  }

  render() {
    const [finder, name] = [new CandidateFinder(this.current), this.getSelectedName()];
    this.candidates = finder.listCandidates();
    const selected = name ? finder.describeIndividual(name) : null;
    const shown = selected?.keys.length ? selected : this.current.candidates.length ? this.candidates[0] : null;
    this.renderVerdict(name);
    this.renderPair(shown);
    this.renderOtherThumbnails(shown);
    this.renderPhotos();
    const createCandidateTile = (id, title, candidate) =>
      createTile({ id, keys: candidate.keys.slice(0, 1), title, note: candidate.note, isPressed: candidate.name === name, onclick: () => this.chooseName(candidate.name) });
    getElement("candidates").replaceChildren(...this.candidates.map((each, rank) => createCandidateTile(`candidate-${rank}`, `${rank + 1}. ${each.name}`, each)));
    const typed = getElement("name").value.trim();
    const results = finder.searchNames(typed).map((each, rank) => createCandidateTile(`result-${rank}`, each.name, each));
    const hint = createElement("span", { className: "note" }, `Enter saves the name "${typed}"; an unknown one creates an individual.`);
    getElement("results").replaceChildren(...results, ...(typed ? [hint] : []));
  }

  renderVerdict(name) {
    const { photos, candidates, suggestion, probability } = this.current;
    const certainty = formatPercent(probability) && ` (${formatPercent(probability)})`;
    const proposal = candidates.length ? `suggested ${suggestion || "a new animal"}${certainty}` : `${formatCount(photos.length, "image")} of one animal?`;
    getElement("verdict").textContent = `Case ${this.position + 1} of ${data.cases.length}: ${proposal}`;
    const names = this.getDecidedNames();
    getElement("decision").textContent = names.length ? `Decided: ${names.join(", ")}` : isCaseDecided(this.current) ? "Skipped" : "";
    const keepsNames = this.chosenName === null && names.length;
    const remainder = keepsNames && this.getIncludedRows().some((row) => !getName(row)) ? ", and the rest as new" : "";
    getElement("accept").textContent = `${keepsNames ? `Keep ${names.join(", ")}${remainder}` : `Accept ${name || "as new"}`} (Enter)`;
  }

  renderPair(candidate) {
    const { photos } = this.current;
    const [leftKey, leftTitle] = [`q${candidate ? this.shownRow : photos[0]}`, "This case"];
    if (!candidate) {
      const row = this.shownRow === photos[0] ? photos.at(-1) : this.shownRow;
      this.viewer.showPair([{ key: leftKey, title: leftTitle }, { key: `q${row}`, title: row === photos.at(-1) ? "The least alike" : leftTitle }]);
      return;
    }
    const key = candidate.keys.includes(this.shownKey) ? this.shownKey : candidate.keys[0];
    const isMatchedPair = key === candidate.keys[0] && this.shownRow === photos[0];
    this.viewer.showPair([{ key: leftKey, title: leftTitle }, { key, title: `${candidate.name} (${candidate.note})` }], isMatchedPair ? candidate.points : []);
  }

  renderOtherThumbnails(candidate) {
    const keys = candidate?.keys ?? [];
    getElement("others-panel").hidden = keys.length < 2;
    getElement("others-title").textContent = `Images of ${candidate?.name}`;
    const tiles = keys.map((key) => {
      const onclick = () => {
        this.shownKey = key;
        this.redraw();
      };
      const { id, sighting } = describeThumbnail(key);
      return createTile({ id: `other-${key}`, keys: [key], title: id, note: sighting, isPressed: key === (this.shownKey ?? keys[0]), onclick });
    });
    getElement("others").replaceChildren(...tiles);
  }

  renderPhotos() {
    const { photos } = this.current;
    getElement("photos-panel").hidden = photos.length < 2;
    // The least alike come last, and are the ones to check.
    const figures = photos.slice(-MAX_CASE_PHOTOS).map((row) => {
      const onclick = () => {
        this.shownRow = row;
        this.redraw();
      };
      const { id, sighting } = data.images[row];
      const tile = createTile({ id: `photo-${row}`, keys: [`q${row}`], title: id, note: sighting, isPressed: row === this.shownRow, onclick });
      const checked = Boolean(getDecision(row)?.isLeftOut);
      const checkbox = createElement("input", { id: `leave-${row}`, type: "checkbox", checked, ariaLabel: `Leave out ${id}`, onchange: () => this.toggleLeftOut(row) });
      return createElement("div", { className: checked ? "photo left-out" : "photo" }, tile, createElement("label", {}, checkbox, " Leave out"));
    });
    const omittedCount = photos.length - figures.length;
    getElement("photos").replaceChildren(...figures, omittedCount ? `The board shows ${omittedCount} more.` : "");
  }
}
