// The tab that shows an agent's state, now or at a selected index.

import { requestText, serializeCalls } from "./admin.js";
import { h, redraw, renderNote } from "./dom.js";
import { replaceRoute } from "./route.js";
import { parseExact, renderTree } from "./values.js";

// The host computes a state by replay. Refreshing a busy agent may use at most this fraction of its time.
const MAX_REPLAY_DUTY_CYCLE = 0.1;
const MAX_THROTTLE_MS = 60_000;

export class State {
  #outline;
  #runningCall;
  /** Whether the state on display has the changes of the running call. */
  #isAtWait = false;
  /** Undefined for the latest state. */
  #at;
  #lastIndex = 1;
  #version;
  #throttledUntil = 0;
  #expandedPaths = new Map();
  #notice = h("p.notice", { hidden: "" });
  #body = h("div.scroll.state", { tabindex: 0 }, renderNote("Replaying…"));
  #number = h("input.jump", { type: "number", min: 1, placeholder: "latest", "aria-label": "State at index" });
  #slider = h("input", { type: "range", min: 1, "aria-label": "State at index" });

  constructor(outline, at) {
    [this.#outline, this.#at] = [outline, at];
    for (const input of [this.#number, this.#slider]) {
      input.addEventListener("change", () => this.#selectIndex(Math.trunc(input.valueAsNumber) || undefined));
    }
    this.#slider.addEventListener("input", () => (this.#number.value = this.#slider.value));
    this.#number.value = at ?? "";
    const latest = h("button", { type: "button", click: () => this.#selectIndex(undefined) }, "Latest");
    const tools = h("div.tools", {}, h("span", {}, "After the last invocation finished by index"), this.#number, this.#slider, latest);
    this.element = h("div.panel", {}, tools, this.#notice, this.#body);
  }

  refresh({ entries, invocations, revision, calls }) {
    this.#runningCall = calls.find((call) => call.running);
    this.#drawNotice();
    if (entries !== this.#lastIndex) [this.#slider.max, this.#slider.value] = [entries, this.#at ?? entries];
    this.#lastIndex = entries;
    const version = this.#at ? "fixed" : JSON.stringify([invocations, revision, this.#outline.reverted, this.#runningCall && entries]);
    if (version === this.#version) return;
    this.#body.setAttribute("aria-busy", true);
    if (performance.now() < this.#throttledUntil) return;
    [this.#version, this.#throttledUntil] = [version, Infinity];
    this.#load();
  }

  #drawNotice() {
    const call = this.#runningCall;
    this.#notice.hidden = !call || this.#at < call.index;
    const detail = this.#isAtWait ? "This is the state at its latest wait." : "Its changes are not shown.";
    const text = `${call?.method} has not finished. ${detail}`;
    redraw(this.#notice, text, () => text);
  }

  #selectIndex(at) {
    this.#at = at && Math.max(1, Math.min(at, this.#lastIndex));
    [this.#number.value, this.#slider.value] = [this.#at ?? "", this.#at ?? this.#lastIndex];
    replaceRoute({ at: this.#at });
    this.#drawNotice();
    this.#load();
  }

  #load = serializeCalls(async () => {
    const startTime = performance.now();
    this.#body.setAttribute("aria-busy", true);
    try {
      const { agent } = this.#outline;
      // A call that has reached no wait, or runs on an old revision, has only the state before it.
      const atWait = this.#runningCall && !this.#at && (await requestText("query_state", { agent }).catch(() => ""));
      const text = atWait || (await requestText("state", { agent, at: this.#at }));
      this.#isAtWait = Boolean(atWait);
      this.#drawNotice();
      redraw(this.#body, text, () => renderTree(parseExact(text), this.#expandedPaths));
    } catch (error) {
      if ([0, 401, 409].includes(error.status) || error.status >= 500) this.#version = undefined;
      redraw(this.#body, [error.message], () => renderNote(error.message));
    }
    this.#body.removeAttribute("aria-busy");
    this.#throttledUntil = startTime + Math.min((performance.now() - startTime) / MAX_REPLAY_DUTY_CYCLE, MAX_THROTTLE_MS);
  });
}
