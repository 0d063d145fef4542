// The page of one agent: its summary, its current activity, and the selected tab.

import { openInterruptDialog, openPromiseDialog, openResumeDialog } from "./actions.js";
import { requestJson, serializeCalls } from "./admin.js";
import { openCallDialog } from "./call.js";
import { formatCount, formatDateTime, h, redraw, renderBadge, renderButton, renderNote, setChildren } from "./dom.js";
import { Logs } from "./logs.js";
import { Outline } from "./outline.js";
import { Pending } from "./pending.js";
import { openRevertDialog } from "./revert.js";
import { buildLink, getRoute } from "./route.js";
import { State } from "./state.js";
import { Snapshots, Timeline } from "./timeline.js";
import { openUpdateDialog } from "./update.js";
import { Updates } from "./updates.js";
import { renderActivity } from "./waiting.js";

const LOADING_REDRAW_INTERVAL_MS = 1000;

/** A tab's constructor takes the outline, an index and the route. It has an `element`, and `refresh` takes the result of `get`. */
const TABS = new Map([
  ["timeline", Timeline],
  ["state", State],
  ["pending", Pending],
  ["snapshots", Snapshots],
  ["updates", Updates],
  ["logs", Logs],
]);

export class AgentPage {
  #heading = h("header");
  #actions = h("div.actions", { role: "group", "aria-label": "Actions" });
  #waiting = h("div");
  #tabs = h("nav.tabs", { "aria-label": "Views" });
  #content = h("div.panel");
  element = h("article.panel", {}, this.#heading, this.#actions, this.#waiting, this.#tabs, this.#content);
  #outline;
  #created;
  #entryCount = 0;
  #tab;
  #view;

  constructor(id) {
    this.id = id;
    this.#outline = new Outline(id);
  }

  open(route) {
    const name = TABS.has(route.tab) ? route.tab : "timeline";
    this.#tab = new (TABS.get(name))(this.#outline, /^[1-9]\d*$/.test(route.at) ? Number(route.at) : undefined, route);
    setChildren(this.#content, this.#tab.element);
    redraw(this.#tabs, name, () =>
      [...TABS.keys()].map((tab) => {
        return h("a", { href: buildLink({ agent: this.id, tab }), "data-key": tab, "aria-current": tab === name }, tab);
      }),
    );
  }

  refresh = serializeCalls(async () => {
    const view = await this.#fetchView();
    if (!view || !this.element.isConnected) return;
    const isRecreated = view.created !== (this.#created ?? view.created) || view.entries < this.#entryCount;
    if (isRecreated || (this.#created && view.compacted !== this.#outline.compacted)) {
      this.#outline = new Outline(this.id);
      this.open(getRoute());
    }
    [this.#view, this.#outline.compacted] = [view, view.compacted];
    redraw(this.#actions, view.status === "interrupted", () => this.#renderActions());
    [this.#created, this.#entryCount] = [view.created, view.entries];
    redraw(this.#heading, view, () => renderHeading(view));
    const outline = this.#outline;
    let drawAt = 0;
    while (outline.marks.length < view.entries && this.element.isConnected && !(await outline.loadPage())) {
      if (performance.now() < drawAt) continue;
      await this.#tab.refresh(view);
      drawAt = performance.now() + LOADING_REDRAW_INTERVAL_MS;
    }
    const awaited = view.waiting_for.map((call) => call.index);
    while (await outline.loadSummaries(awaited));
    if (!this.element.isConnected) return;
    redraw(this.#waiting, view, () => renderActivity(view, outline));
    await this.#tab.refresh(view);
  });

  #renderActions() {
    const actions = [
      ["call", "Call…", openCallDialog],
      ["promise", "Complete a promise…", openPromiseDialog],
      this.#view.status === "interrupted" ? ["run", "Resume…", openResumeDialog] : ["run", "Interrupt…", openInterruptDialog],
      ["update", "Update…", openUpdateDialog],
      ["revert", "Revert…", openRevertDialog],
    ];
    return actions.map(([key, label, openDialog]) => renderButton(key, label, () => openDialog(this.#view)));
  }

  /** Returns the result of `get`, or shows the error and returns null. */
  async #fetchView() {
    let view = null;
    try {
      view = await requestJson("get", { agent: this.id });
    } catch (error) {
      if ([0, 401].includes(error.status)) throw error;
      redraw(this.#heading, error.message, () => [h("h1", {}, this.id), renderNote(error.message)]);
    }
    for (const part of [this.#actions, this.#waiting, this.#tabs, this.#content]) part.hidden = !view;
    return view;
  }
}

function renderHeading(view) {
  const newestSuffix = view.newest_revision > view.revision ? ` (the newest is ${view.newest_revision})` : "";
  const fields = {
    Revision: `${view.revision}${newestSuffix}`,
    Invocations: formatCount(view.invocations),
    Entries: formatCount(view.entries),
    Created: formatDateTime(view.created),
    ...(view.compacted > 0 && { Compacted: `history before index ${view.compacted} was dropped` }),
  };
  return [
    h("div.title", {}, h("h1", {}, view.id), renderBadge(view.status)),
    h("dl.facts", {}, Object.entries(fields).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)))),
  ];
}
