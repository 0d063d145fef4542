// The two tabs that list entries: all of them, and the snapshots.

import { Details } from "./details.js";
import { formatCount, h, redraw, renderChip, setChildren } from "./dom.js";
import { EntryList } from "./entries.js";
import { Overview } from "./overview.js";
import { replaceRoute } from "./route.js";

export class Timeline {
  #outline;
  #list;
  #overview;
  #details;
  #notice = h("p.notice", { role: "status" });
  #legend = h("div.chips", { role: "group", "aria-label": "Show only" });
  /** If it is empty, all groups are shown. */
  #selectedGroups;
  #predicate = (group) => group !== "compacted" && (!this.#selectedGroups.size || this.#selectedGroups.has(group));
  /** The index to select once the outline has loaded it. */
  #pendingIndex;

  constructor(outline, at, { groups }) {
    const details = (this.#details = new Details(outline));
    this.#selectedGroups = new Set(groups?.split(","));
    [this.#outline, this.#pendingIndex] = [outline, at];
    this.#list = new EntryList(outline, "Entries", (index) => {
      replaceRoute({ at: index });
      setChildren(this.#notice);
      details.show(index);
    });
    this.#list.filter(this.#predicate);
    this.#overview = new Overview(outline, (index) => this.#list.select(index));
    this.#list.onScroll = (first, last) => this.#overview.setViewport(first, last);
    const change = (event) => event.target.value && this.#goToIndex(event.target.valueAsNumber);
    const jump = h("input.jump", { type: "number", min: 1, placeholder: "Go to index", "aria-label": "Go to index", change });
    this.element = h(
      "div.panel",
      {},
      h("div.tools", {}, this.#legend, jump),
      this.#notice,
      this.#overview.element,
      h("div.split", {}, this.#list.element, details.element),
    );
  }

  refresh({ entries }) {
    this.#list.refresh();
    this.#details.refresh();
    if (this.#pendingIndex && this.#outline.marks.length >= Math.min(this.#pendingIndex, entries)) {
      // A link to an entry that the filter hides has no filter, so this one was selected before the filter was set.
      this.#goToIndex(this.#pendingIndex, { keepFilter: true });
      this.#pendingIndex = undefined;
    }
    this.#drawGroups();
  }

  /** Selects exactly the entry at `index`, or says why it cannot. */
  #goToIndex(index, { keepFilter = false } = {}) {
    const group = this.#outline.getGroup(index);
    if (!group) return setChildren(this.#notice, `There is no entry ${index}. The last is ${this.#outline.marks.length}.`);
    if (group === "compacted") return setChildren(this.#notice, `Entry ${index} was dropped by compaction.`);
    const isHidden = !this.#predicate(group);
    if (isHidden && keepFilter) return this.#details.show(index);
    if (isHidden) this.#toggleGroup(group);
    this.#list.select(index);
    setChildren(this.#notice, isHidden && `The filter now includes ${group}, to show entry ${index}.`);
  }

  #drawGroups() {
    const { groups, counts } = this.#outline;
    this.#overview.paint(this.#predicate);
    redraw(this.#legend, [counts, [...this.#selectedGroups]], () =>
      groups.map((group, mark) => {
        const attributes = { "data-group": group };
        const [isSelected, toggle] = [this.#selectedGroups.has(group), () => this.#toggleGroup(group)];
        return group !== "compacted" && (mark in counts || isSelected) && renderChip(group, group, counts[mark] ?? 0, isSelected, toggle, attributes);
      }),
    );
  }

  #toggleGroup(group) {
    if (!this.#selectedGroups.delete(group)) this.#selectedGroups.add(group);
    replaceRoute({ groups: [...this.#selectedGroups].join(",") });
    this.#list.filter(this.#predicate);
    this.#drawGroups();
  }
}

export class Snapshots {
  #outline;
  #list;
  #facts = h("div.tools");
  #details;
  #initialIndex;

  constructor(outline, at) {
    const details = (this.#details = new Details(outline));
    [this.#outline, this.#initialIndex] = [outline, at ?? Infinity];
    this.#list = new EntryList(outline, "Snapshots", (index) => {
      replaceRoute({ at: index });
      details.show(index);
    });
    this.#list.filter((group) => group === "snapshot");
    this.element = h("div.panel", {}, this.#facts, h("div.split.snapshots", {}, this.#list.element, details.element));
  }

  refresh({ snapshots, recovery, entries }) {
    this.#list.refresh();
    if (this.#list.selected === null && this.#outline.marks.length >= entries) this.#list.select(this.#initialIndex);
    this.#details.refresh();
    const start = recovery.snapshot ? `the snapshot at index ${recovery.snapshot}` : "the beginning";
    const facts = [
      snapshots.usable.length ? `Recovery can start at index ${snapshots.usable.join(" or ")}.` : "No automatic snapshot is usable.",
      snapshots.baseline && `The baseline is at index ${snapshots.baseline}.`,
      snapshots.skipped && `The latest snapshot was skipped: ${snapshots.skipped}.`,
      `The latest start was from ${start}. Invocations replayed: ${formatCount(recovery.replayed)}.`,
    ];
    redraw(this.#facts, facts, () => facts.filter(Boolean).join(" "));
  }
}
