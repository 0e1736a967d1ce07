// Two images side by side, with one zoom and one pan. Positions are [x, y] fractions of an image.
import { createElement, createImage, describeThumbnail } from "./dom.js";

const [MAX_ZOOM, MATCH_ZOOM, ZOOM_STEP, PAN_STEP, WHEEL_PIXELS_PER_E_FOLD] = [16, 4, 1.5, 0.2, 400];
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const computeMedian = (values) => values.toSorted((first, second) => first - second)[values.length >> 1] ?? 0;

export class Viewer {
  constructor(root) {
    this.root = root;
    root.classList.add("viewer");
  }

  // `sides` holds two { key, title }. Each of `points` is a match: [y, x, other y, other x] in percent.
  showPair(sides, points = []) {
    const identity = JSON.stringify([sides, points]);
    if (identity === this.identity) return;
    this.identity = identity;
    this.matches = points.map(([y, x, otherY, otherX]) => [[x / 100, y / 100], [otherX / 100, otherY / 100]]);
    this.stages = [];
    const controls = [["+", "Zoom in", () => this.stepZoom(1)], ["−", "Zoom out", () => this.stepZoom(-1)], ["Fit", "Reset the zoom", () => this.resetZoom()]];
    const buttons = controls.map(([text, ariaLabel, onclick]) => createElement("button", { ariaLabel, onclick }, text));
    this.root.replaceChildren(...sides.map((side, index) => this.createFigure(side, index)), createElement("div", { className: "zoom" }, ...buttons));
    this.resetZoom();
  }

  resetZoom() {
    [this.zoom, this.centre, this.matchIndex] = [1, [0.5, 0.5], -1];
    // The animal is rarely at one position in both images, so the second view follows the matches.
    this.offset = [0, 1].map((axis) => computeMedian(this.matches.map(([first, second]) => second[axis] - first[axis])));
    this.updateTransforms();
  }

  stepZoom(direction) {
    this.zoomAround(ZOOM_STEP ** direction, [0, 0]);
  }

  stepPan(across, down) {
    this.panBy([(across * PAN_STEP) / this.zoom, (down * PAN_STEP) / this.zoom]);
  }

  zoomToNextMatch() {
    if (!this.matches.length) return;
    this.matchIndex = (this.matchIndex + 1) % this.matches.length;
    const [first, second] = this.matches[this.matchIndex];
    [this.zoom, this.centre, this.offset] = [Math.max(this.zoom, MATCH_ZOOM), first, second.map((value, axis) => value - first[axis])];
    this.updateTransforms();
  }

  // `anchor` is the point that stays still, relative to the centre of the view.
  zoomAround(factor, anchor) {
    const previousZoom = this.zoom;
    this.zoom = clamp(this.zoom * factor, 1, MAX_ZOOM);
    this.panBy(anchor.map((value) => value * (1 - previousZoom / this.zoom)));
  }

  panBy(shift) {
    this.centre = this.zoom === 1 ? [0.5, 0.5] : this.centre.map((value, axis) => clamp(value + shift[axis], 0, 1));
    this.updateTransforms();
  }

  updateTransforms() {
    for (const [index, stage] of this.stages.entries()) {
      const offsetWeight = index * Math.min(1, this.zoom - 1);
      const [x, y] = this.centre.map((value, axis) => 100 * (0.5 - value - offsetWeight * this.offset[axis]));
      const zoom = this.zoom * this.computeRelativeScale() ** offsetWeight;
      stage.style.transform = `scale(${zoom}) translate(${x}%, ${y}%)`;
      stage.style.setProperty("--zoom", zoom);
    }
  }

  // By how much the second image must be enlarged for the matched markings to have one size.
  computeRelativeScale() {
    const measureDistance = (side, first, second) => {
      const { offsetWidth, offsetHeight } = this.stages[side];
      return Math.hypot((first[side][0] - second[side][0]) * offsetWidth, (first[side][1] - second[side][1]) * offsetHeight);
    };
    const ratios = this.matches.flatMap((first) => this.matches.map((second) => measureDistance(0, first, second) / measureDistance(1, first, second)));
    return clamp(computeMedian(ratios.filter(Number.isFinite)) || 1, 1 / MATCH_ZOOM, MATCH_ZOOM);
  }

  createFigure({ key, title }, index) {
    const dots = this.matches.map((match, number) => {
      const [x, y] = match[index];
      return createElement("span", { className: "dot", style: `left:${100 * x}%;top:${100 * y}%;color:hsl(${30 * number} 100% 55%)` });
    });
    const image = createImage(key);
    const stage = createElement("div", { className: "stage" }, image, ...dots);
    image.onload = () => stage.style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
    const pane = createElement("div", { className: "pane" }, stage);
    this.stages.push(stage);
    this.listenToPointers(pane, stage);
    const { id, sighting } = describeThumbnail(key);
    const note = createElement("span", { className: "note" }, [sighting, id].filter(Boolean).join(" · "));
    return createElement("figure", {}, pane, createElement("figcaption", {}, createElement("strong", {}, title), " ", note));
  }

  listenToPointers(pane, stage) {
    const positionsByPointer = new Map();
    const toFractions = (across, down) => [across / stage.offsetWidth / this.zoom, down / (stage.offsetHeight || 1) / this.zoom];
    const findAnchor = (event) => {
      const { left, top, width, height } = pane.getBoundingClientRect();
      return toFractions(event.clientX - left - width / 2, event.clientY - top - height / 2);
    };
    pane.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoomAround(Math.exp(-event.deltaY / WHEEL_PIXELS_PER_E_FOLD), findAnchor(event));
    }, { passive: false });
    pane.onpointerdown = (event) => {
      pane.setPointerCapture(event.pointerId);
      positionsByPointer.set(event.pointerId, event);
    };
    pane.onlostpointercapture = (event) => positionsByPointer.delete(event.pointerId);
    pane.onpointermove = (event) => {
      const previous = positionsByPointer.get(event.pointerId);
      if (!previous) return;
      positionsByPointer.set(event.pointerId, event);
      const other = [...positionsByPointer.values()].find(({ pointerId }) => pointerId !== event.pointerId);
      const measureSpan = ({ clientX, clientY }) => Math.hypot(clientX - other.clientX, clientY - other.clientY) || 1;
      if (other) this.zoomAround(measureSpan(event) / measureSpan(previous), findAnchor(other));
      else this.panBy(toFractions(previous.clientX - event.clientX, previous.clientY - event.clientY));
    };
  }

  // Returns the action for a key, if it has one here.
  findKeyAction({ key, shiftKey }) {
    const direction = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[key];
    if (direction && shiftKey) return () => this.stepPan(...direction);
    return {
      "+": () => this.stepZoom(1),
      "=": () => this.stepZoom(1),
      "-": () => this.stepZoom(-1),
      0: () => this.resetZoom(),
      m: () => this.zoomToNextMatch(),
      p: () => this.root.classList.toggle("no-dots"),
    }[key.toLowerCase()];
  }
}
