// A client-side cache of one agent's oplog: the group of every entry, and summaries of those that were shown.

import { requestJson } from "./admin.js";

const MAX_CACHED_SUMMARIES = 5000;
const SUMMARY_BATCH_SIZE = 200;

export class Outline {
  /** The groups' names, the group of each entry (the first has index 1), and how many entries each group has. */
  groups = [];
  marks = [];
  counts = [];
  /** The first and last index of each reverted range. */
  reverted = [];
  /** The index before which history was dropped, or 0. */
  compacted = 0;
  summaries = new Map();

  constructor(agent) {
    this.agent = agent;
  }

  /** Loads the next page. Returns true at the end of the oplog. */
  async loadPage() {
    const page = await requestJson("outline", { agent: this.agent, first: this.marks.length + 1 });
    this.groups = page.groups;
    this.reverted = page.reverted;
    for (const digit of page.marks) {
      this.marks.push(Number(digit));
      this.counts[digit] = (this.counts[digit] ?? 0) + 1;
    }
    return page.done;
  }

  getGroup(index) {
    return this.groups[this.marks[index - 1]];
  }

  isReverted(index) {
    return this.reverted.some(([first, last]) => first <= index && index <= last);
  }

  /** Appends to `indexes` those from `first` whose group satisfies `predicate`, and returns it. */
  findIndexes(predicate, first = 1, indexes = []) {
    const isMatch = this.groups.map((group) => predicate(group));
    for (let index = first; index <= this.marks.length; index++) if (isMatch[this.marks[index - 1]]) indexes.push(index);
    return indexes;
  }

  /** Loads one batch of `indexes` into `summaries`. Returns false if all were already loaded. */
  async loadSummaries(indexes) {
    if (this.summaries.size > MAX_CACHED_SUMMARIES) this.summaries.clear();
    const missing = indexes.filter((index) => !this.summaries.has(index)).slice(0, SUMMARY_BATCH_SIZE);
    if (!missing.length) return false;
    for (const summary of await requestJson("summaries", { agent: this.agent, indexes: missing })) {
      this.summaries.set(summary.index, summary);
    }
    return true;
  }
}
