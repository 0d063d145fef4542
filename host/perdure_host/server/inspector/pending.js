// The tab that lists an agent's pending work: awaited host calls, unfinished invocations and schedules.

import { openCancelDialog, openPromiseDialog } from "./actions.js";
import { formatCount, formatDateTime, h, redraw, renderButton, renderNote, renderTable } from "./dom.js";
import { buildLink } from "./route.js";

const formatZonedTime = (iso, timeZone) => new Date(iso).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "long", timeZone });

export class Pending {
  #outline;
  #body = h("div.scroll", { tabindex: 0 }, renderNote("Loading…"));
  element = h("div.panel", {}, this.#body);

  constructor(outline) {
    this.#outline = outline;
  }

  refresh(view) {
    const summaries = view.waiting_for.map((call) => this.#outline.summaries.get(call.index));
    redraw(this.#body, [view, summaries], () => {
      const sections = renderSections(view, summaries).filter(Boolean);
      return sections.length ? sections : renderNote("The agent has no unfinished call and no schedule.");
    });
  }
}

function renderSections(view, summaries) {
  const renderLink = (index) => h("a", { href: buildLink({ agent: view.id, at: index }), "data-key": index }, index);
  const renderCancel = (call) => call.key !== null && renderButton(`cancel-${call.index}`, "Cancel…", () => openCancelDialog(view, call));
  const awaited = view.waiting_for.map((call, position) => [
    renderLink(call.index),
    summaries[position]?.subject ?? call.function,
    h("code", {}, summaries[position]?.text),
    call.function === "promises.join" && renderButton(`complete-${call.index}`, "Complete…", () => openPromiseDialog(view, call.request)),
  ]);
  const calls = view.calls.map((call) => [renderLink(call.index), call.method, call.running ? "running" : "queued", renderCancel(call)]);
  const timers = view.scheduled.map((call) => [renderLink(call.index), call.method, formatDateTime(call.due), renderCancel(call)]);
  const schedules = view.schedules.map(({ method, expression, timezone, next }) => {
    return [method, h("code", {}, expression), timezone, next ? formatZonedTime(next, timezone) : "after the constructor succeeds"];
  });
  return [
    renderSection("Waiting for", ["Entry", "Host call", "Request", "Action"], awaited),
    renderSection("Invocations", ["Entry", "Method", "Status", "Action"], calls, view.pending),
    renderSection("Timers", ["Entry", "Method", "Due", "Action"], timers, view.timers),
    renderSection("Schedules", ["Method", "Expression", "Time zone", "Next"], schedules),
  ];
}

function renderSection(title, columns, rows, total = rows.length) {
  const suffix = total > rows.length && ` (the first ${rows.length} of ${formatCount(total)})`;
  return rows.length > 0 && h("section", {}, h("h2", {}, title, suffix), renderTable(columns, rows));
}
