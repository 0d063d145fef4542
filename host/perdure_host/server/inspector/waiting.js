// Describes what an agent is running or waiting for.

import { formatCount, formatDateTime, h } from "./dom.js";
import { buildLink } from "./route.js";

const MAX_LISTED_CALLS = 4;

/** `outline` must have the summaries of the host calls in `view.waiting_for`. */
export function renderActivity(view, outline) {
  const renderEntryLink = (index, ...label) => h("a", { href: buildLink({ agent: view.id, at: index }) }, ...label);
  const renderLine = (label, ...text) => h("p", {}, h("b", {}, label), " ", ...text);

  function renderList(label, calls, total, getLabel) {
    const links = calls
      .slice(0, MAX_LISTED_CALLS)
      .map((call, position) => [position > 0 && ", ", renderEntryLink(call.index, getLabel(call))]);
    return total > 0 && renderLine(label, links, total > links.length && ` and ${formatCount(total - links.length)} more`);
  }

  const [running, awaited] = [view.calls.find((call) => call.running), view.waiting_for];
  const queued = view.calls.filter((call) => !call.running);
  function formatHostCall(call) {
    const summary = outline.summaries.get(call.index);
    return call.function === "promises.join" ? "a promise" : [summary?.subject ?? call.function, " ", summary?.text];
  }
  const lines = [
    view.failure && renderLine("Failed:", view.failure),
    view.problem && renderLine("Cannot start:", view.problem),
    view.status === "interrupted" && renderLine("Interrupted.", "It does nothing until it is resumed."),
    running && renderLine("In", renderEntryLink(running.index, running.method)),
    renderList("Waiting for", awaited, awaited.length, formatHostCall),
    running && view.wake_at && renderLine("Wakes by", formatDateTime(view.wake_at)),
    renderList("Queued:", queued, view.pending - (running ? 1 : 0), (call) => call.method),
    renderList("Scheduled:", view.scheduled, view.timers, (call) => `${call.method} at ${formatDateTime(call.due)}`),
  ].filter(Boolean);
  return lines.length > 0 && h("div.waiting", { "data-status": view.status }, lines);
}
