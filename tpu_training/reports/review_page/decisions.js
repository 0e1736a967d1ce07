// Each image's decision. It is stored under the image's digest, so two tabs never write each other's entries.
import { data, getElement } from "./dom.js";

// A decision is { name, isNew, galleryVersion }, or one of these.
export const SKIPPED = { name: "" };
export const LEFT_OUT = { name: "", isLeftOut: true };
export const galleryNames = new Set(data.individuals.map((individual) => individual.name));
const KEY_PREFIX = `tpu-training/${data.kind}/`;
const PROBE_LENGTH = 4096;
const decisionsByDigest = new Map();
const unstoredDigests = new Set();
const undoSteps = [];
let notifyChange = () => {};

export const getDecision = (row) => decisionsByDigest.get(data.images[row].digest);
export const getName = (row) => getDecision(row)?.name ?? "";
export const isCaseDecided = (each) => each.photos.every(getDecision);
export const canUndo = () => undoSteps.length > 0;
export const makeDecision = (name) => ({ name, isNew: !galleryNames.has(name), galleryVersion: data.galleryVersion });

// `changes` holds pairs of a row and its decision; undefined clears one.
export function applyChanges(changes) {
  undoSteps.push(changes.map(([row, decision]) => ({ row, before: getDecision(row), after: decision })));
  for (const [row, decision] of changes) writeDecision(row, decision);
}

export function assignName(rows, name) {
  applyChanges(rows.map((row) => [row, makeDecision(name)]));
}

// Returns the rows that were restored. What another tab has decided since stays.
export function undoLastChange() {
  const steps = (undoSteps.pop() ?? []).filter(({ row, after }) => JSON.stringify(getDecision(row)) === JSON.stringify(after));
  for (const { row, before } of steps) writeDecision(row, before);
  return steps.map(({ row }) => row);
}

export function groupRowsByName() {
  const rowsByName = new Map();
  for (const row of data.images.keys()) {
    const name = getName(row);
    if (name) (rowsByName.get(name) ?? rowsByName.set(name, []).get(name)).push(row);
  }
  return rowsByName;
}

export function reloadDecisions() {
  accessStorage(() => {
    for (const { digest } of data.images) readDecision(digest, localStorage.getItem(KEY_PREFIX + digest));
  });
}

export function openDecisions(onChange) {
  notifyChange = onChange;
  accessStorage(() => {
    localStorage.setItem(KEY_PREFIX, " ".repeat(PROBE_LENGTH));
    localStorage.removeItem(KEY_PREFIX);
  });
  reloadDecisions();
  accessStorage(migrateSeasonEntry);
  let isRedrawPending = false;
  window.addEventListener("storage", ({ key }) => {
    if (key === null || key === KEY_PREFIX || !key.startsWith(KEY_PREFIX)) return;
    readDecision(key.slice(KEY_PREFIX.length), localStorage.getItem(key));
    if (isRedrawPending) return;
    isRedrawPending = true;
    setTimeout(() => {
      isRedrawPending = false;
      notifyChange();
    });
  });
  window.addEventListener("beforeunload", (event) => {
    if (unstoredDigests.size) event.preventDefault();
  });
}

function readDecision(digest, text) {
  if (!unstoredDigests.has(digest)) decisionsByDigest.set(digest, text === null ? undefined : JSON.parse(text));
}

function writeDecision(row, decision) {
  const { digest } = data.images[row];
  decisionsByDigest.set(digest, decision);
  unstoredDigests.add(digest);
  accessStorage(() => {
    if (decision) localStorage.setItem(KEY_PREFIX + digest, JSON.stringify(decision));
    else localStorage.removeItem(KEY_PREFIX + digest);
    unstoredDigests.delete(digest);
  });
}

// Storage can be blocked or full.
function accessStorage(action) {
  try {
    action();
  } catch {
    getElement("storage-warning").hidden = false;
  }
}

// Pages of format version 2 stored one list of [id, name] pairs for the whole season.
function migrateSeasonEntry() {
  const key = `tpu-training-${data.key}`;
  const doneKey = `${key}/${data.kind}`;
  const namesById = new Map(JSON.parse(localStorage.getItem(key) ?? "[]"));
  if (!namesById.size || localStorage.getItem(doneKey)) return;
  for (const [row, { id }] of data.images.entries()) {
    if (namesById.has(id) && !getDecision(row)) writeDecision(row, namesById.get(id) ? makeDecision(namesById.get(id)) : SKIPPED);
  }
  localStorage.setItem(doneKey, "migrated");
}
