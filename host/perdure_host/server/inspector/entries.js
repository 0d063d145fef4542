// A virtualized list of entries. Only the visible rows exist, and only their summaries are fetched.

import { serializeCalls } from "./admin.js";
import { formatDuration, formatTimeOfDay, h, redraw } from "./dom.js";

const ROW_PX = 26;
// Browsers limit an element's height. Beyond this height, scroll offsets are scaled.
const MAX_HEIGHT_PX = 8_000_000;

export class EntryList {
  indexes = [];
  selected = null;
  /** Called with the first and last visible index. */
  onScroll = () => {};
  #outline;
  #onSelect;
  #predicate = () => true;
  #scannedCount = 0;
  /** Whether the list is scrolled to its end, and so follows new entries. */
  #isFollowing = true;
  #scrollTop = 0;
  #pressedIndex = null;
  #rows = h("div.rows");
  #spacer = h("div.spacer", {}, this.#rows);

  constructor(outline, label, onSelect) {
    this.#outline = outline;
    this.#onSelect = onSelect;
    const listeners = {
      scroll: () => this.#handleScroll(),
      keydown: (event) => this.#handleKey(event),
      // A refresh may replace the row between the press and the click. A scroll by touch fires no `pointerup`.
      pointerdown: (event) => (this.#pressedIndex = Number(event.target.closest(".row")?.dataset.index) || null),
      pointerup: () => {
        this.select(this.#pressedIndex);
        if (this.#pressedIndex) this.element.parentElement.scrollIntoView({ block: "nearest" });
        this.#pressedIndex = null;
      },
    };
    this.element = h("div.entries", { role: "listbox", tabindex: 0, "aria-label": label, ...listeners }, this.#spacer);
    new ResizeObserver(() => this.refresh()).observe(this.element);
  }

  filter(predicate) {
    const anchor = this.#isFollowing ? null : this.#getVisibleIndexes()[0];
    [this.#predicate, this.indexes, this.#scannedCount] = [predicate, [], 0];
    this.refresh();
    if (anchor) this.reveal(anchor);
  }

  /** Appends the outline's new entries. */
  refresh() {
    this.#outline.findIndexes(this.#predicate, this.#scannedCount + 1, this.indexes);
    this.#scannedCount = this.#outline.marks.length;
    this.#spacer.style.height = `${Math.min(this.indexes.length * ROW_PX, MAX_HEIGHT_PX)}px`;
    if (this.#isFollowing) this.element.scrollTop = this.element.scrollHeight;
    this.#scrollTop = this.element.scrollTop;
    this.#draw();
  }

  /** Selects the entry at `index`, or the nearest one in the list. */
  select(index) {
    if (index === null || !this.indexes.length) return;
    const before = this.selected;
    this.selected = this.indexes[this.#findPosition(index)];
    this.reveal(this.selected);
    if (this.selected !== before) this.#onSelect(this.selected);
  }

  reveal(index) {
    const [top, height] = [this.#findPosition(index) * ROW_PX, this.element.clientHeight];
    const overshoot = Math.min(top - this.#getOffset(), 0) || Math.max(top + ROW_PX - height - this.#getOffset(), 0);
    const target = Math.abs(overshoot) > 2 * ROW_PX ? top - height / 2 : this.#getOffset() + overshoot;
    this.element.scrollTop = target / this.#getScale();
    this.#handleScroll();
  }

  #findPosition(index) {
    let [low, high] = [0, this.indexes.length - 1];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.indexes[middle] < index) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  #getScale() {
    const [full, height] = [this.indexes.length * ROW_PX, this.element.clientHeight];
    return full > MAX_HEIGHT_PX ? (full - height) / (MAX_HEIGHT_PX - height) : 1;
  }

  #getOffset() {
    return Math.max(this.element.scrollTop, 0) * this.#getScale();
  }

  #getVisibleIndexes() {
    const top = this.#getOffset();
    return this.indexes.slice(Math.floor(top / ROW_PX), Math.ceil((top + this.element.clientHeight) / ROW_PX));
  }

  #handleScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.element;
    // Resizing can also hide the end, so only scrolling up stops following.
    if (scrollTop < this.#scrollTop) this.#isFollowing = false;
    if (scrollHeight - scrollTop - clientHeight < 2) this.#isFollowing = true;
    this.#scrollTop = scrollTop;
    this.#draw();
  }

  #handleKey(event) {
    const page = Math.floor(this.element.clientHeight / ROW_PX);
    const steps = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity };
    if (!(event.key in steps) || !this.indexes.length) return;
    event.preventDefault();
    const position = this.#findPosition(this.selected ?? this.#getVisibleIndexes().at(-1)) + steps[event.key];
    this.select(this.indexes[Math.max(0, Math.min(position, this.indexes.length - 1))]);
  }

  #draw() {
    const [outline, visible] = [this.#outline, this.#getVisibleIndexes()];
    const loaded = visible.map((index) => outline.summaries.has(index));
    this.#rows.style.top = `${this.element.scrollTop - (this.#getOffset() % ROW_PX)}px`;
    redraw(this.#rows, [visible, loaded, this.selected, outline.reverted], () => visible.map((index) => this.#renderRow(index)));
    this.element.setAttribute("aria-activedescendant", visible.includes(this.selected) ? `entry-${this.selected}` : "");
    this.onScroll(visible[0], visible.at(-1));
    if (loaded.includes(false)) this.#fetchSummaries();
  }

  #fetchSummaries = serializeCalls(async () => {
    if (await this.#outline.loadSummaries(this.#getVisibleIndexes())) this.#draw();
  });

  #renderRow(index) {
    const summary = this.#outline.summaries.get(index);
    const attributes = {
      id: `entry-${index}`,
      role: "option",
      "aria-selected": index === this.selected,
      "data-index": index,
      "data-group": this.#outline.getGroup(index),
      "data-kind": summary?.kind,
    };
    const cells = summary && [
      h("span.time", { title: summary.time }, formatTimeOfDay(summary.time)),
      h("span.kind", {}, summary.kind),
      h("span.preview", {}, summary.subject !== "" && h("b", {}, summary.subject, " "), summary.text),
      h("span.duration", {}, summary.seconds === undefined ? "" : formatDuration(summary.seconds)),
    ];
    const name = this.#outline.isReverted(index) ? "div.row.reverted" : "div.row";
    return h(name, attributes, h("span.index", {}, index), cells);
  }
}
