// The paginated list of agents, filtered by status and by a substring of the id.

import { requestJson, serializeCalls } from "./admin.js";
import { byId, h, redraw, renderBadge, renderChip, renderNote } from "./dom.js";
import { buildLink, getRoute, replaceRoute } from "./route.js";

const PAGE_SIZE = 50;
// Counting reads every agent's row.
const COUNT_INTERVAL_MS = 5000;
// A search or a filter may also scan every row, which blocks the host. So a slow query is repeated less often.
const BACKOFF_FACTOR = 20;

export class AgentList {
  #status = null;
  /** The `after` cursor of each page up to the current one. */
  #pageCursors = [""];
  #agents = [];
  #cache = { query: "", until: 0 };
  #counts = {};
  #countedAt = -Infinity;

  constructor() {
    byId("search").addEventListener("input", () => this.#showPages([""]));
    byId("previous").addEventListener("click", () => this.#showPages(this.#pageCursors.slice(0, -1)));
    byId("next").addEventListener("click", () => {
      // Until the current page has loaded, its last id is unknown.
      if (this.#isLoaded() && this.#agents.length > PAGE_SIZE) this.#showPages([...this.#pageCursors, this.#agents[PAGE_SIZE - 1].id]);
    });
    byId("agents").closest("nav").addEventListener("keydown", moveFocus);
  }

  open({ search = "", status = null, pages }) {
    byId("search").value = search;
    this.#status = status;
    this.#pageCursors = ["", ...(pages?.split("\n") ?? [])];
  }

  /** Makes the next refresh skip the caches. */
  invalidate() {
    [this.#cache.until, this.#countedAt] = [0, -Infinity];
  }

  refresh = serializeCalls(async () => {
    const [query, startTime] = [this.#buildQuery(), performance.now()];
    if (!this.#isLoaded() || startTime > this.#cache.until) {
      this.#agents = await requestJson("agents", query);
      const scanned = query.status || query.contains;
      this.#cache = { query: JSON.stringify(query), until: scanned ? startTime + BACKOFF_FACTOR * (performance.now() - startTime) : 0 };
    }
    const isCountTooLow = this.#agents.length > this.#getTotal();
    if (isCountTooLow || performance.now() - this.#countedAt > COUNT_INTERVAL_MS) {
      this.#counts = await requestJson("counts");
      this.#countedAt = performance.now();
    }
    if (this.#isLoaded()) this.#draw();
  });

  #buildQuery() {
    return { after: this.#pageCursors.at(-1), limit: PAGE_SIZE + 1, status: this.#status, contains: normalizeSearch(byId("search").value) };
  }

  #isLoaded() {
    return JSON.stringify(this.#buildQuery()) === this.#cache.query;
  }

  #showPages(pages) {
    this.#pageCursors = pages.length ? pages : [""];
    // An id has no line break.
    replaceRoute({ search: byId("search").value, status: this.#status, pages: pages.slice(1).join("\n") });
    byId("agents").scrollTop = 0;
    this.refresh();
  }

  #draw() {
    const [agents, selected] = [this.#agents.slice(0, PAGE_SIZE), getRoute().agent];
    let emptyText = this.#status || byId("search").value ? "No agent matches." : "No agents yet. An agent's first call creates it.";
    if (this.#pageCursors.length > 1) emptyText = "This page is empty now. Go to the previous page.";
    // The list is one tab stop, and the arrow keys move within it.
    const tabStop = agents.find((agent) => agent.id === selected) ?? agents[0];
    redraw(byId("statuses"), [this.#counts, this.#status], () => this.#renderChips());
    redraw(byId("agents"), [agents, selected, emptyText], () => {
      if (agents.length) return agents.map((agent) => renderRow(agent, agent.id === selected, agent === tabStop));
      return h("li", {}, renderNote(emptyText));
    });
    byId("previous").disabled = this.#pageCursors.length === 1;
    byId("next").disabled = this.#agents.length <= PAGE_SIZE;
    byId("page").textContent = `Page ${this.#pageCursors.length}`;
  }

  #getTotal() {
    return Object.values(this.#counts).reduce((sum, amount) => sum + amount, 0);
  }

  #renderChips() {
    const statuses = Object.keys(this.#counts).filter((status) => this.#counts[status]);
    return [...new Set([null, ...statuses.sort(), this.#status])].map((status) => {
      const selectStatus = () => {
        this.#status = status;
        this.#showPages([""]);
      };
      const [label, amount] = status ? [status, this.#counts[status] ?? 0] : ["all", this.#getTotal()];
      return renderChip(label, label, amount, status === this.#status, selectStatus, { "data-status": label });
    });
  }
}

/** Trims `text`, and gives its string literals the double quotes that ids have. An apostrophe in a word is kept. */
function normalizeSearch(text) {
  const literal = /"(?:\\.|[^"\\])*"?|(?<=^|[(\[{,:] ?)'([^']*)('?)/g;
  const quote = (match, body, end) => (body === undefined ? match : `"${body.replaceAll('"', '\\"')}${end && '"'}`);
  return text.trim().replace(literal, quote);
}

function renderRow(agent, selected, isTabStop) {
  const attributes = { href: buildLink({ agent: agent.id }), title: agent.id, "data-key": agent.id, "aria-current": selected };
  return h("li", {}, h("a", { ...attributes, tabindex: isTabStop ? 0 : -1 }, h("span.id", {}, agent.id), renderBadge(agent.status)));
}

function moveFocus(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const focusable = [byId("search"), ...byId("agents").querySelectorAll("a")];
  if (!step || !focusable.includes(event.target)) return;
  event.preventDefault();
  focusable[focusable.indexOf(event.target) + step]?.focus();
}
