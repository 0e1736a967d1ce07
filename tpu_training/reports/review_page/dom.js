// The page's data, its embedded images, and the elements that every view uses.

export const data = JSON.parse(document.getElementById("data").textContent);
export const getElement = (id) => document.getElementById(id);
const THUMBNAIL_POLL_MILLISECONDS = 100;

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// `key` is "q" and a row of the season, or "g" and a row of the gallery.
export function describeThumbnail(key) {
  return (key[0] === "q" ? data.images : data.galleryImages)[key.slice(1)];
}

export function createImage(key) {
  const image = createElement("img", { alt: describeThumbnail(key).id, draggable: false });
  const loadSource = () => {
    const holder = getElement(key);
    if (holder?.nextSibling) image.src = holder.textContent;
    else if (document.readyState === "loading") setTimeout(loadSource, THUMBNAIL_POLL_MILLISECONDS);
    else image.alt = "No image";
  };
  loadSource();
  return image;
}

export function createTile({ id, keys, title, note, isPressed, onclick }) {
  const tile = createElement("button", { id, className: "tile", title, onclick }, ...keys.map(createImage));
  tile.append(createElement("span", {}, title), createElement("span", { className: "note" }, note || "\u00a0"));
  tile.setAttribute("aria-pressed", isPressed);
  tile.setAttribute("aria-label", note ? `${title}, ${note}` : title);
  return tile;
}

// The second click of a double click would land on the next case.
export function ignoreRepeatedClicks(action) {
  return (event) => {
    if (event.detail < 2) action();
  };
}

export function formatPercent(probability) {
  return probability === null || probability === undefined ? "" : `${Math.min(99, Math.round(100 * probability))}%`;
}

export function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

export function showMessage(text, isError = false) {
  getElement("status").textContent = isError ? "" : text;
  getElement("error").textContent = isError ? text : "";
  getElement("overwrite").hidden = true;
}
