// Which individual a typed name means, and the names of new ones. `gallery confirm` reads names alike.
import { galleryNames, getName, groupRowsByName } from "./decisions.js";
import { data, showMessage } from "./dom.js";

const PLACEHOLDER_PATTERN = new RegExp(`^(?:${data.placeholderPattern})$`, "iu");
const AUTOMATIC_NAME_PATTERN = /^new-[0-9a-f]{6}-\d+$/;

const normalizeName = (text) => text.normalize("NFC").replace(/[\u200b\u200e\u200f\u2060\ufeff\u00ad]/g, "").replace(/\s+/g, " ").trim();
export const isAutomaticName = (name) => AUTOMATIC_NAME_PATTERN.test(name);
export const isPlaceholder = (name) => !galleryNames.has(name) && PLACEHOLDER_PATTERN.test(name);
export const listNames = () => [...new Set([...galleryNames, ...groupRowsByName().keys()])];
export const foldSpelling = (name) => normalizeName(name).toLowerCase().replace(/^0+(?=\d+$)/, "");

// Returns the known names that `text` can mean, or else `text` itself as a new one.
export function findSpellings(text, knownNames = listNames()) {
  const typed = normalizeName(text);
  const folded = foldSpelling(typed);
  const variants = knownNames.filter((name) => foldSpelling(name) === folded);
  return variants.includes(typed) || !variants.length ? [typed] : variants;
}

// Returns null, with a message, for text that does not name one individual.
export function resolveTypedName(text) {
  const spellings = findSpellings(text);
  if (spellings.length > 1) showMessage(`"${text}" could be ${spellings.join(" or ")}.`, true);
  else if (isPlaceholder(spellings[0])) showMessage(`"${text}" is a placeholder, not a name. Skip, or mark a new animal.`, true);
  else return spellings[0];
  return null;
}

// It follows from an image's digest, so two tabs, reviewers or seasons never give two animals one name.
export function makeAutomaticName(rows) {
  const ownRows = new Set(rows);
  const usedNames = new Set([...data.images.keys()].filter((row) => !ownRows.has(row)).map(getName));
  const { nameSeed } = data.images[rows[0]];
  for (let number = parseInt(nameSeed.slice(6), 16); ; number++) {
    const name = `new-${nameSeed.slice(0, 6)}-${number}`;
    if (!usedNames.has(name) && !galleryNames.has(name)) return name;
  }
}
