// DOM helpers. A string always becomes a text node, with its control characters escaped.

const CONTROL = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069\p{Surrogate}]/gu;

const RTL_LETTERS = "\\u0590-\\u08ff\\ufb1d-\\ufdff\\ufe70-\\ufefc";
const RTL_RUN = new RegExp(`([${RTL_LETTERS}](?:[${RTL_LETTERS} ]*[${RTL_LETTERS}])?)`);

export const byId = (id) => document.getElementById(id);

export const escapeCodeUnits = (text) => text.replace(/./gs, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`);
export const escapeControlCharacters = (text) => text.replace(CONTROL, escapeCodeUnits);

/** Isolates each right-to-left run, which would otherwise reorder the numbers and punctuation around it. */
function createTextNodes(text) {
  const parts = escapeControlCharacters(text).split(RTL_RUN);
  return parts.map((part, position) => (position % 2 ? Object.assign(document.createElement("bdi"), { textContent: part }) : part));
}

/** `name` is a tag and its classes, as in "span.badge". An attribute that is a function is a listener. */
export function h(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(key, value);
    else if (value != null) element.setAttribute(key, value);
  }
  return setChildren(element, ...children);
}

/** Replaces the children. Those that are null or false are left out. */
export function setChildren(element, ...children) {
  const present = children.flat(Infinity).filter((child) => child != null && child !== false);
  const fragment = document.createDocumentFragment();
  for (const node of present.flatMap((child) => (child instanceof Node ? child : createTextNodes(String(child))))) {
    if (node !== "") fragment.append(node);
  }
  element.replaceChildren(fragment);
  return element;
}

const renderedData = new WeakMap();

/** Renders only if `data` has changed, to preserve text selection. Restores the focus by `data-key`. */
export function redraw(element, data, draw) {
  const text = JSON.stringify(data);
  if (renderedData.get(element) === text) return;
  renderedData.set(element, text);
  const key = element.contains(document.activeElement) ? document.activeElement.dataset.key : undefined;
  setChildren(element, draw());
  if (key !== undefined) element.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

export const renderNote = (...text) => h("p.note", {}, ...text);
export const renderBadge = (status) => h("span.badge", { "data-status": status }, status);

export const renderButton = (key, label, click) => h("button", { type: "button", "data-key": key, click }, label);

/** Each cell has its column's title as `data-label`, which a narrow window shows beside it. */
export function renderTable(columns, rows) {
  const renderRow = (cells) => h("tr", {}, cells.map((cell, position) => h("td", { "data-label": columns[position] }, cell)));
  return h("table", {}, h("thead", {}, h("tr", {}, columns.map((title) => h("th", {}, title)))), h("tbody", {}, rows.map(renderRow)));
}

export function renderChip(key, label, amount, pressed, click, attributes = {}) {
  const all = { type: "button", "data-key": key, "aria-pressed": pressed, click, ...attributes };
  return h("button.chip", all, label, h("span.amount", {}, formatCount(amount)));
}

export const formatCount = (number) => number.toLocaleString("en");
export const formatDateTime = (iso) => new Date(iso).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

export function formatTimeOfDay(iso) {
  const options = { hour: "2-digit", minute: "2-digit", second: "2-digit", fractionalSecondDigits: 3 };
  return new Date(iso).toLocaleTimeString("en-GB", options);
}

const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1], ["ms", 0.001]];

export function formatDuration(seconds) {
  const [unit, size] = UNITS.find(([, size]) => seconds >= size) ?? UNITS.at(-1);
  return `${(seconds / size).toFixed(seconds < 10 * size ? 1 : 0)} ${unit}`;
}
