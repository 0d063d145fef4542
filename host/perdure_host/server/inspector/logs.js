// The tab that shows what an agent has written, newest last.

import { requestJson, serializeCalls } from "./admin.js";
import { formatTimeOfDay, h, renderNote, setChildren } from "./dom.js";
import { buildLink } from "./route.js";
import { renderLongText } from "./values.js";

const PAGE_SIZE = 500;

export class Logs {
  #outline;
  /** The indexes of all output entries, how many of them to show, and how many entries have been scanned. */
  #indexes = [];
  #limit = PAGE_SIZE;
  #scannedCount = 0;
  #lines = h("div");
  #empty = renderNote("Loading…");
  #earlier = h("button.more", { type: "button", hidden: "", click: () => this.#showEarlier() }, "Show earlier output");
  #log = h("div.scroll.logs", { role: "log", tabindex: 0 }, this.#earlier, this.#empty, this.#lines);
  element = h("div.panel", {}, this.#log);

  constructor(outline) {
    this.#outline = outline;
  }

  refresh({ entries }) {
    if (this.#outline.marks.length < entries) return;
    const before = this.#indexes.length;
    this.#outline.findIndexes((group) => group === "output", this.#scannedCount + 1, this.#indexes);
    // While the user is scrolled up, new lines must not evict the visible ones.
    if (!this.#isAtEnd()) this.#limit += this.#indexes.length - before;
    this.#scannedCount = this.#outline.marks.length;
    return this.#load();
  }

  #isAtEnd() {
    const { scrollTop, scrollHeight, clientHeight } = this.#log;
    return scrollHeight - scrollTop - clientHeight < 2;
  }

  #showEarlier() {
    this.#limit += PAGE_SIZE;
    this.#load();
  }

  #load = serializeCalls(async () => {
    const visibleIndexes = this.#indexes.slice(-this.#limit);
    const lines = new Map([...this.#lines.children].map((line) => [Number(line.dataset.index), line]));
    for (const first of visibleIndexes) {
      if (lines.has(first)) continue;
      for (const entry of (await requestJson("logs", { agent: this.#outline.agent, first })).output) {
        if (!lines.has(entry.index)) lines.set(entry.index, this.#renderLine(entry));
      }
    }
    const isFollowing = this.#isAtEnd();
    for (const [index, line] of lines) line.classList.toggle("reverted", this.#outline.isReverted(index));
    const visibleLines = new Set(visibleIndexes.map((index) => lines.get(index)).filter(Boolean));
    for (const line of [...this.#lines.children]) if (!visibleLines.has(line)) line.remove();
    [...visibleLines].reduceRight((next, line) => (line.parentNode ? line : this.#lines.insertBefore(line, next)), null);
    const { compacted } = this.#outline;
    setChildren(this.#empty, compacted ? `Output before index ${compacted} was dropped by compaction.` : "The agent has written nothing.");
    this.#empty.hidden = visibleIndexes.length > 0 && !compacted;
    this.#earlier.hidden = visibleIndexes.length === this.#indexes.length;
    if (isFollowing) this.#log.scrollTop = this.#log.scrollHeight;
  });

  #renderLine({ index, time, stream, text }) {
    return h(
      "div.line",
      { "data-index": index, "data-stream": stream },
      h("a.time", { href: buildLink({ agent: this.#outline.agent, at: index }), title: time, tabindex: -1 }, formatTimeOfDay(time)),
      h("span.stream", {}, stream),
      h("pre", {}, renderLongText(text.replace(/\n$/, ""))),
    );
  }
}
