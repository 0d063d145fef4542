// A minimap of the whole oplog. Each column shows the proportion of each group among its entries.

import { h } from "./dom.js";

const COLUMNS = 300;
const HEIGHT = 40;
// Keeps a single failure among thousands of entries visible.
const MIN_SHARE = 0.15;

export class Overview {
  #outline;
  #canvas = h("canvas", { width: 4 * COLUMNS, height: HEIGHT });
  #frame = h("div.frame");
  #paintedKey = "";

  /** `onSelect` gets the index under the pointer. */
  constructor(outline, onSelect) {
    this.#outline = outline;
    const handlePointer = (event) => {
      const { left, width } = this.element.getBoundingClientRect();
      // A touch may be the start of a scroll, so it selects only once it has become a click.
      const isSelecting = event.pointerType === "touch" ? event.type === "click" : event.buttons === 1;
      if (isSelecting) onSelect(Math.ceil(((event.clientX - left) / width) * outline.marks.length));
    };
    const listeners = { pointerdown: handlePointer, pointermove: handlePointer, click: handlePointer };
    this.element = h("div.overview", { "aria-hidden": true, ...listeners }, this.#canvas, this.#frame);
  }

  setViewport(first = 1, last = 0) {
    const total = this.#outline.marks.length || 1;
    this.#frame.style.left = `${(100 * (first - 1)) / total}%`;
    this.#frame.style.width = `${(100 * (last - first + 1)) / total}%`;
  }

  paint(predicate) {
    const { groups, marks } = this.#outline;
    const style = getComputedStyle(this.element);
    const colours = groups.map((group) => predicate(group) && style.getPropertyValue(`--${group}`));
    const cacheKey = JSON.stringify([marks.length, colours]);
    if (cacheKey === this.#paintedKey) return;
    this.#paintedKey = cacheKey;
    const [context, columns] = [this.#canvas.getContext("2d"), Math.min(COLUMNS, marks.length)];
    const getColumnStart = (column, size) => Math.round((column * size) / columns);
    context.clearRect(0, 0, this.#canvas.width, HEIGHT);
    for (let column = 0; column < columns; column++) {
      const [from, to] = [getColumnStart(column, marks.length), getColumnStart(column + 1, marks.length)];
      const counts = groups.map(() => 0);
      for (let index = from; index < to; index++) counts[marks[index]]++;
      const shares = counts.map((n, group) => (n && colours[group] ? Math.max(n / (to - from), MIN_SHARE) : 0));
      const scale = HEIGHT / Math.max(shares.reduce((sum, share) => sum + share), 1);
      const left = getColumnStart(column, this.#canvas.width);
      const width = getColumnStart(column + 1, this.#canvas.width) - left - (columns < COLUMNS ? 1 : 0);
      let top = HEIGHT;
      shares.forEach((share, group) => {
        top -= share * scale;
        context.fillStyle = colours[group];
        context.fillRect(left, top, width, share * scale);
      });
    }
  }
}
