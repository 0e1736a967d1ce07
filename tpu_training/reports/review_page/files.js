// The decisions as a CSV for `gallery confirm`, and loading such a file again.
import { applyChanges, galleryNames, getDecision, makeDecision, reloadDecisions } from "./decisions.js";
import { createElement, data, formatCount, getElement, showMessage } from "./dom.js";
import { findSpellings, isPlaceholder, listNames } from "./names.js";

// An apostrophe keeps a spreadsheet from running a name as a formula.
const formatCell = (text) => `"${text.replace(/^('*[=+\-@\t\r])/, "'$1").replaceAll('"', '""')}"`;
const unescapeCell = (text) => text.replace(/^'('*[=+\-@\t\r])/, "$1");

export function downloadDecisions() {
  reloadDecisions();
  const lines = data.images.flatMap(({ id, digest }, row) => {
    const { name, isNew, galleryVersion } = getDecision(row) ?? {};
    const newMark = isNew && !galleryNames.has(name) ? "yes" : "";
    return name ? `${[id, name, newMark, digest, galleryVersion, data.embeddings].map(formatCell).join(",")}\n` : [];
  });
  const file = new Blob(["\ufeffimage,answer,new,digest,gallery_version,embeddings\n", ...lines], { type: "text/csv" });
  createElement("a", { href: URL.createObjectURL(file), download: "decisions.csv" }).click();
  showMessage(`Downloaded ${formatCount(lines.length, "named image")}.`);
}

// Adds the file's answers. One that differs from an answer given here waits for the reviewer's consent.
export function importDecisions(text, onChange) {
  const records = parseTable(text);
  if (!records.length || "suggested" in records[0]) {
    showMessage("That file is not a download of this page: it needs the columns answer and digest, and no suggestions.", true);
    return;
  }
  reloadDecisions();
  const rowsByDigest = new Map(data.images.map(({ digest }, row) => [digest, row]));
  const [knownNames, spellingsByAnswer, additions, conflicts] = [listNames(), new Map(), [], []];
  let [absentCount, unnamedCount] = [0, 0];
  for (const { answer, digest, new: newMark, gallery_version: galleryVersion } of records) {
    if (!spellingsByAnswer.has(answer)) spellingsByAnswer.set(answer, findSpellings(answer, knownNames));
    const [row, [name, ...otherNames]] = [rowsByDigest.get(digest), spellingsByAnswer.get(answer)];
    if (row === undefined) absentCount++;
    else if (otherNames.length || isPlaceholder(name)) unnamedCount++;
    else if (getDecision(row)?.name !== name) {
      const decision = { ...makeDecision(name), isNew: Boolean(newMark), galleryVersion: galleryVersion ?? "" };
      (getDecision(row) ? conflicts : additions).push([row, decision]);
    }
  }
  applyChanges(additions);
  const messages = [[absentCount, "for images that are not on this page"], [unnamedCount, "without a clear name"], [conflicts.length, "that differ from yours"]];
  const omissions = messages.filter(([count]) => count).map(([count, cause]) => ` Not loaded: ${count} ${cause}.`);
  showMessage(`Loaded ${formatCount(additions.length, "decision")}.${omissions.join("")} `);
  Object.assign(getElement("overwrite"), {
    hidden: !conflicts.length,
    textContent: `Use the file's ${formatCount(conflicts.length, "answer")}`,
    onclick() {
      applyChanges(conflicts);
      showMessage(`Replaced ${formatCount(conflicts.length, "decision")}.`);
      onChange();
    },
  });
  onChange();
}

// A spreadsheet may have saved it with another separator, or a title above the header.
function parseTable(text) {
  for (const separator of ",;\t|") {
    const rows = parseRows(text, separator);
    const headers = rows.map((cells) => cells.map((cell) => cell.toLowerCase()));
    const start = headers.findIndex((cells) => cells.includes("answer") && cells.includes("digest"));
    if (start < 0) continue;
    const body = rows.slice(start + 1).filter((cells) => cells.some(Boolean));
    return body.map((cells) => Object.fromEntries(headers[start].map((heading, index) => [heading, unescapeCell(cells[index] ?? "")])));
  }
  return [];
}

function parseRows(text, separator) {
  const rows = [[]];
  const cellPattern = new RegExp(` *(?:"((?:[^"]|"")*)" *|([^${separator}\\r\\n]*))([${separator}]|\\r\\n?|\\n|$)`, "gy");
  for (const [, quoted, plain, ending] of text.matchAll(cellPattern)) {
    rows.at(-1).push((quoted?.replaceAll('""', '"') ?? plain).trim());
    if (ending !== separator) rows.push([]);
  }
  return rows;
}
