// The page that lists the failed invocations of all agents, or all finished ones, newest first.

import { requestText, serializeCalls } from "./admin.js";
import { renderLabel } from "./dialog.js";
import { formatDateTime, h, redraw, renderBadge, renderNote, renderTable } from "./dom.js";
import { buildLink } from "./route.js";
import { getMember, getText, parseExact, renderLongText } from "./values.js";

const PAGE_SIZE = 50;
const PERIODS = { "1h": "Last hour", "24h": "Last 24 hours", "7d": "Last 7 days", "30d": "Last 30 days", all: "All time" };
const OUTCOMES = { failed: "Failed", all: "All" };

export class FailuresPage {
  #filters;
  #before;
  #expandedKeys = new Set();
  #controls = {
    outcome: renderSelect("outcome", OUTCOMES),
    since: renderSelect("since", PERIODS),
    type: h("input", { name: "type", placeholder: "Any", spellcheck: "false", autocapitalize: "off" }),
  };
  #body = h("div.scroll.failures", { tabindex: 0 });
  element;

  constructor() {
    const { outcome, since, type } = this.#controls;
    const change = () => {
      location.hash = buildLink({ view: "failures", outcome: outcome.value, since: since.value, type: type.value.trim() });
    };
    const labels = [renderLabel("Outcome", outcome), renderLabel("Period", since), renderLabel("Agent type", type)];
    this.element = h("article.panel", {}, h("header", {}, h("h1", {}, "Failures")), h("div.tools", { change }, labels), this.#body);
  }

  open({ outcome, since, type = "", before }) {
    this.#filters = { outcome: outcome === "all" ? "all" : "failed", since: Object.hasOwn(PERIODS, since) ? since : "24h", type };
    this.#before = /^[1-9]\d*,[1-9]\d*$/.test(before) ? before : null;
    for (const [name, control] of Object.entries(this.#controls)) control.value = this.#filters[name];
    redraw(this.#body, null, () => renderNote("Loading…"));
  }

  refresh = serializeCalls(async () => {
    const [filters, before] = [this.#filters, this.#before];
    const text = await requestText("invocations", {
      failed: filters.outcome === "failed",
      since: filters.since === "all" ? null : filters.since,
      type: filters.type || null,
      limit: PAGE_SIZE,
      before: before?.split(",").map((digits) => JSON.rawJSON(digits)),
    });
    if (filters === this.#filters) redraw(this.#body, text, () => this.#renderPage(text));
  });

  #renderPage(text) {
    const { invocations } = JSON.parse(text);
    // A cursor's position can exceed 2 ** 53.
    const next = invocations.length >= PAGE_SIZE || !invocations.length ? getMember(parseExact(text), "next") : null;
    const renderLink = (label, before) => h("a", { href: buildLink({ view: "failures", ...this.#filters, before }), "data-key": label }, label);
    const rows = invocations.map((invocation) => this.#renderRow(invocation));
    const emptyText = `No ${this.#before ? "older " : ""}invocation in the retained history matches these filters.`;
    return [
      rows.length ? renderTable(["Time", "Agent", "Method", "Outcome"], rows) : renderNote(emptyText),
      h("p.pager", {}, this.#before && renderLink("Newest"), next && renderLink("Older", next.map(getText).join(","))),
    ];
  }

  #renderRow({ agent, method, time, index, error }) {
    const key = `${agent} ${index}`;
    const link = h("a", { href: buildLink({ agent, at: index }), "data-key": key }, h("code", {}, agent));
    if (!error) return [formatDateTime(time), link, method, renderBadge("succeeded")];
    const toggle = (event) => this.#expandedKeys[event.target.open ? "add" : "delete"](key);
    const title = `${error.type || error.code}: ${error.message}`;
    const summary = h("summary.error", { "data-key": `${key} error` }, title.slice(0, 200), title.length > 200 && "…");
    const attributes = { toggle, open: this.#expandedKeys.has(key) ? "" : null };
    return [formatDateTime(time), link, method, h("details", attributes, summary, h("pre", {}, renderLongText(error.traceback || title)))];
  }
}

function renderSelect(name, labels) {
  return h("select", { name }, Object.entries(labels).map(([value, label]) => h("option", { value }, label)));
}
