// All groups at once, to split, merge, move and name. A group is one name, or the undecided images of one case.
import { LEFT_OUT, applyChanges, assignName, getDecision, getName } from "./decisions.js";
import { createElement, createTile, data, formatCount, getElement, ignoreRepeatedClicks, showMessage } from "./dom.js";
import { isAutomaticName, makeAutomaticName, resolveTypedName } from "./names.js";
import { Viewer } from "./viewer.js";

const [GROUPS_PER_PAGE, PREVIEW_IMAGE_COUNT] = [40, 24];

function listGroups() {
  const groupsByKey = new Map();
  for (const [position, { photos, suggestion }] of data.cases.entries()) {
    for (const row of photos) {
      const [name, isOmitted] = [getName(row), getDecision(row)?.name === ""];
      const key = name ? `name ${name}` : isOmitted ? "omitted" : `case ${position}`;
      const title = name || (isOmitted ? "Skipped or left out" : `Case ${position + 1}, undecided`);
      if (!groupsByKey.has(key)) groupsByKey.set(key, { name, title, isOmitted, suggestion, rows: [] });
      groupsByKey.get(key).rows.push(row);
    }
  }
  return [...groupsByKey.values()].sort((first, second) => first.isOmitted - second.isOmitted);
}

export class BoardView {
  constructor(redraw) {
    this.redraw = redraw;
    this.viewer = new Viewer(getElement("comparison-pair"));
    [this.selectedRows, this.expandedRows, this.page] = [new Set(), new Set(), 0];
    const actions = {
      split: () => this.nameRows([...this.selectedRows]),
      merge: () => this.mergeGroups(),
      "leave-out": () => this.leaveOutSelection(),
      compare: () => this.compareSelection(),
      deselect: () => this.finishAction(""),
      "previous-page": () => this.turnPage(-1),
      "next-page": () => this.turnPage(1),
    };
    for (const [id, action] of Object.entries(actions)) getElement(id).onclick = action;
  }

  turnPage(step) {
    this.page += step;
    this.redraw();
    window.scrollTo(0, 0);
  }

  finishAction(message) {
    this.selectedRows.clear();
    showMessage(message);
    this.redraw();
  }

  nameRows(rows, name = "") {
    const finalName = name || makeAutomaticName(rows);
    assignName(rows, finalName);
    this.finishAction(`Saved ${finalName} for ${formatCount(rows.length, "image")}.`);
  }

  leaveOutSelection() {
    applyChanges([...this.selectedRows].map((row) => [row, LEFT_OUT]));
    this.finishAction(`Left out ${formatCount(this.selectedRows.size, "image")}.`);
  }

  findSelectedGroups() {
    return this.groups.filter(({ rows, isOmitted }) => !isOmitted && rows.some((row) => this.selectedRows.has(row)));
  }

  mergeGroups() {
    const groups = this.findSelectedGroups();
    const names = groups.map(({ name }) => name).filter(Boolean);
    const givenNames = names.filter((name) => !isAutomaticName(name));
    if (givenNames.length > 1) showMessage(`These groups are ${givenNames.join(" and ")}. Type the right name into the others.`, true);
    else this.nameRows(groups.flatMap(({ rows }) => rows), givenNames[0] ?? names[0]);
  }

  compareSelection() {
    this.viewer.showPair([...this.selectedRows].map((row) => ({ key: `q${row}`, title: getName(row) })));
    getElement("comparison").showModal();
  }

  findKeyAction(event) {
    return getElement("comparison").open ? this.viewer.findKeyAction(event) : undefined;
  }

  render() {
    this.groups = listGroups();
    const [pageCount, selectedCount] = [Math.ceil(this.groups.length / GROUPS_PER_PAGE), this.selectedRows.size];
    this.page = Math.max(0, Math.min(pageCount - 1, this.page));
    getElement("board-title").textContent = `${formatCount(this.groups.length, "group")}; ${formatCount(selectedCount, "image")} selected`;
    getElement("page-number").textContent = `${this.page + 1} of ${pageCount}`;
    const enabledById = {
      split: selectedCount, "leave-out": selectedCount, deselect: selectedCount, compare: selectedCount === 2,
      merge: this.findSelectedGroups().length > 1, "previous-page": this.page > 0, "next-page": this.page < pageCount - 1,
    };
    for (const [id, isEnabled] of Object.entries(enabledById)) getElement(id).disabled = !isEnabled;
    const start = this.page * GROUPS_PER_PAGE;
    getElement("groups").replaceChildren(...this.groups.slice(start, start + GROUPS_PER_PAGE).map((group) => this.createGroup(group)));
  }

  createGroup(group) {
    const { name, title, rows, isOmitted } = group;
    const shownRows = this.expandedRows.has(rows[0]) ? rows : rows.slice(-PREVIEW_IMAGE_COUNT);
    const strip = createElement("div", { className: "strip" }, ...shownRows.map((row) => this.createImageTile(row)));
    if (shownRows.length < rows.length) {
      const onclick = () => {
        this.expandedRows.add(rows[0]);
        this.redraw();
      };
      strip.append(createElement("button", { onclick }, `Show all ${rows.length}`));
    }
    const toolbar = createElement("div", { className: "toolbar" }, createElement("h3", {}, title), ...(isOmitted ? [] : this.createControls(group)));
    return createElement("div", { className: name ? "group named" : "group", role: "group", ariaLabel: title }, toolbar, strip);
  }

  createControls({ name, title, rows, suggestion }) {
    const onkeydown = (event) => {
      const typedName = event.key === "Enter" && !event.isComposing && event.target.value.trim() && resolveTypedName(event.target.value);
      if (!typedName) return;
      event.target.value = "";
      this.nameRows(rows, typedName);
    };
    const input = createElement("input", { id: `name-${rows[0]}`, placeholder: "Name, then Enter", ariaLabel: `Name for ${title}`, onkeydown });
    const move = () => this.nameRows([...new Set([...rows, ...this.selectedRows])], name || suggestion);
    const [label, disabled] = this.selectedRows.size ? ["Move here", false] : [name ? "Accepted" : `Accept ${suggestion}`.trim(), Boolean(name)];
    return [input, createElement("button", { id: `group-${rows[0]}`, disabled, onclick: ignoreRepeatedClicks(move) }, label)];
  }

  createImageTile(row) {
    const onclick = () => {
      if (!this.selectedRows.delete(row)) this.selectedRows.add(row);
      this.redraw();
    };
    const { id, sighting } = data.images[row];
    return createTile({ id: `image-${row}`, keys: [`q${row}`], title: id, note: sighting, isPressed: this.selectedRows.has(row), onclick });
  }
}
