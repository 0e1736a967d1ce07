// Many confident answers at once. Only those on the screen are accepted.
import { applyChanges, getDecision, makeDecision } from "./decisions.js";
import { createTile, data, formatCount, formatPercent, getElement, ignoreRepeatedClicks, showMessage } from "./dom.js";

const GRID_SIZE = 24;

export class GridView {
  constructor(redraw) {
    this.redraw = redraw;
    this.uncheckedCases = new Set();
    // Unchecked on an earlier screen, and so left for the view of single cases.
    this.deferredCases = new Set();
    getElement("min-probability").onchange = redraw;
    getElement("accept-grid").onclick = ignoreRepeatedClicks(() => this.acceptChecked());
  }

  getCheckedCases() {
    return this.shownCases.filter((each) => !this.uncheckedCases.has(each));
  }

  acceptChecked() {
    const checked = this.getCheckedCases();
    applyChanges(checked.flatMap(({ photos, suggestion }) => photos.filter((row) => !getDecision(row)).map((row) => [row, makeDecision(suggestion)])));
    for (const each of this.uncheckedCases) this.deferredCases.add(each);
    showMessage(`Accepted ${formatCount(checked.length, "answer")}.`);
    this.redraw();
    window.scrollTo(0, 0);
  }

  render() {
    const minProbability = Number(getElement("min-probability").value);
    const confident = data.cases.filter((each) => each.suggestion && each.probability >= minProbability && !each.photos.some(getDecision) && !this.deferredCases.has(each));
    this.shownCases = confident.sort((first, second) => second.probability - first.probability).slice(0, GRID_SIZE);
    getElement("grid-title").textContent = confident.length ? `${formatCount(confident.length, "confident answer")}. Uncheck any that you doubt.` : "No confident answer is left.";
    Object.assign(getElement("accept-grid"), { textContent: `Accept ${this.getCheckedCases().length} checked`, disabled: !confident.length });
    const tiles = this.shownCases.map((each) => {
      const { photos: [row], candidates: [best] } = each;
      const onclick = () => {
        if (!this.uncheckedCases.delete(each)) this.uncheckedCases.add(each);
        this.redraw();
      };
      const title = `${each.suggestion} (${formatPercent(each.probability)})`;
      return createTile({ id: `grid-${row}`, keys: [`q${row}`, `g${best.photo}`], title, note: data.images[row].id, isPressed: !this.uncheckedCases.has(each), onclick });
    });
    getElement("grid-tiles").replaceChildren(...tiles);
  }
}
