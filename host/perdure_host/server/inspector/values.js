// Renders JSON losslessly, as a tree whose nodes are created when they are expanded.

import { escapeCodeUnits, formatCount, h, setChildren } from "./dom.js";

const INVISIBLE = /(?! )[\p{Default_Ignorable_Code_Point}\p{Cf}\p{Z}]/gu;
const PLAIN_KEY = /^[\w.-]+$/;
const ITEM_BATCH_SIZE = 100;
const CHARACTER_BATCH_SIZE = 2000;
const MAX_EXPANDED_DEPTH = 2;
const MAX_EXPANDED_ITEMS = 20;

/** Parses JSON, prefixing strings and keys with "s" and turning numbers into "n" strings, to keep digits and key order. */
export function parseExact(text) {
  const [parts, tokenStart] = [[], /"|-?\d[\d.eE+-]*/g];
  let end = 0;
  for (let match; (match = tokenStart.exec(text)); tokenStart.lastIndex = end) {
    parts.push(text.slice(end, match.index));
    const isString = match[0] === '"';
    end = isString ? findStringEnd(text, match.index) : tokenStart.lastIndex;
    parts.push(isString ? `"s${text.slice(match.index + 1, end)}` : `"n${match[0]}"`);
  }
  return JSON.parse(parts.join("") + text.slice(end));
}

/** Returns the index after the closing quote. A regular expression would overflow the stack on millions of escapes. */
function findStringEnd(text, start) {
  let index = start + 1;
  while (index < text.length && text[index] !== '"') index += text[index] === "\\" ? 2 : 1;
  return index + 1;
}

/** Returns a JSON string literal that escapes invisible characters, and the combining marks of text that is not NFC. */
function quoteText(text) {
  const literal = JSON.stringify(text).replace(INVISIBLE, escapeCodeUnits);
  return text === text.normalize() ? literal : literal.replace(/\p{M}/gu, escapeCodeUnits);
}

export const getMember = (object, name) => object[`s${name}`];
export const getMembers = (object) => Object.entries(object).map(([key, value]) => [key.slice(1), value]);
export const getText = (scalar) => scalar.slice(1);

/** `expandedPaths` records which nodes the user has expanded or collapsed, so that a redraw preserves them. */
export function renderTree(value, expandedPaths = new Map()) {
  const children = getChildren(value);
  return h("div.tree", {}, children?.length ? renderItems(children, [], expandedPaths) : renderLeaf(value));
}

function getChildren(value) {
  if (value === null || typeof value !== "object") return null;
  return Array.isArray(value) ? [...value.entries()] : getMembers(value);
}

function renderItems(all, path, expandedPaths, from = 0) {
  const rows = all.slice(from, from + ITEM_BATCH_SIZE).map(([key, value]) => renderItem(key, value, [...path, key], expandedPaths));
  const rest = from + ITEM_BATCH_SIZE;
  if (rest >= all.length) return rows;
  return [rows, renderMoreButton(`${formatCount(all.length - rest)} more`, () => renderItems(all, path, expandedPaths, rest))];
}

function renderMoreButton(label, draw) {
  function click(event) {
    const rest = h("span", { tabindex: -1 }, draw());
    event.target.replaceWith(rest);
    rest.focus({ preventScroll: true });
  }
  return h("button.more", { type: "button", click }, label);
}

function renderItem(key, value, path, expandedPaths) {
  const label = h("span.key", {}, renderLongText(PLAIN_KEY.test(key) ? String(key) : quoteText(key)), ": ");
  const children = getChildren(value);
  if (!children?.length) return h("div.leaf", {}, label, renderLeaf(value));
  const id = JSON.stringify(path);
  const size = Array.isArray(value) ? `[${formatCount(children.length)}]` : `{${formatCount(children.length)}}`;
  const body = h("div.branch");
  const details = h("details", { toggle }, h("summary", { "data-key": id }, label, h("span.size", {}, size)), body);
  function toggle() {
    expandedPaths.set(id, details.open);
    if (details.open && !body.firstChild) setChildren(body, renderItems(children, path, expandedPaths));
  }
  details.open = expandedPaths.get(id) ?? (path.length <= MAX_EXPANDED_DEPTH && children.length <= MAX_EXPANDED_ITEMS);
  toggle();
  return details;
}

function renderLeaf(value) {
  if (typeof value !== "string") return h("span.constant", {}, JSON.stringify(value));
  if (value[0] === "n") return h("span.number", {}, renderLongText(getText(value)));
  return h("span.string", {}, renderLongText(quoteText(getText(value))));
}

/** Renders the first `size` characters of `text`, and a button that shows ten times as many. */
export function renderLongText(text, size = CHARACTER_BATCH_SIZE) {
  const end = text.codePointAt(size - 1) > 0xffff ? size + 1 : size;
  if (text.length <= end) return text;
  const rest = renderMoreButton(`${formatCount(text.length - end)} more characters`, () => renderLongText(text.slice(end), 10 * size));
  return [text.slice(0, end), rest];
}
