// The panel that shows all fields of the selected entry.

import { requestText, serializeCalls } from "./admin.js";
import { formatDateTime, h, renderButton, renderNote, setChildren } from "./dom.js";
import { openRevertDialog } from "./revert.js";
import { buildLink } from "./route.js";
import { getMember, getMembers, getText, parseExact, renderLongText, renderTree } from "./values.js";

const HEADING = ["index", "time", "kind"];
/** Fields that hold the index of another entry. */
const REFERENCES = ["start", "call", "snapshot", "baseline", "promise"];
/** The fields of an invocation or a host call that are shown with its outcome too. */
const ORIGIN_FIELDS = ["method", "arguments", "function", "request"];

export class Details {
  element = h("aside.details", { "aria-label": "Entry", tabindex: 0 }, renderNote("Choose an entry to see all of it."));
  #outline;
  #index;
  #hasFailed = false;

  constructor(outline) {
    this.#outline = outline;
  }

  show(index) {
    this.#index = index;
    setChildren(this.element, renderNote(`Loading entry ${index}…`));
    return this.#load();
  }

  /** Repeats the request if it has failed. */
  refresh() {
    if (this.#hasFailed) this.#load();
  }

  #load = serializeCalls(async () => {
    const index = this.#index;
    let content;
    this.#hasFailed = false;
    try {
      content = await this.#renderEntry(this.#outline.agent, index);
    } catch (error) {
      this.#hasFailed = true;
      content = renderNote(`Entry ${index} could not be loaded. ${error.message}`);
    }
    if (index === this.#index) setChildren(this.element, content);
  });

  async #renderEntry(agent, index) {
    const entry = await fetchEntry(agent, index);
    if (!entry) return renderNote(`Entry ${index} was dropped by compaction.`);
    const originIndex = Number(getText(getMember(entry, "call") ?? getMember(entry, "start") ?? "n0"));
    const origin = originIndex ? await fetchEntry(agent, originIndex) : null;
    const fields = [
      ...getMembers(origin ?? {}).filter(([name]) => ORIGIN_FIELDS.includes(name)),
      ...getMembers(entry).filter(([name, value]) => !HEADING.includes(name) && value !== null),
      ...(getMember(entry, "streamed") ? [await fetchItems(agent, originIndex, index)] : []),
    ];
    const stateLink = h("a", { href: buildLink({ agent, tab: "state", at: index }) }, "State here");
    const isRevertible = !this.#outline.isReverted(index) && index >= this.#outline.compacted;
    return [
      h("h2", { "data-group": this.#outline.getGroup(index) }, h("span.kind", {}, getText(getMember(entry, "kind"))), ` ${index}`),
      h("p.when", {}, formatDateTime(getText(getMember(entry, "time"))), index >= this.#outline.compacted && stateLink),
      h("dl", {}, fields.map(([name, value]) => [h("dt", {}, name), h("dd", {}, renderField(agent, name, value))])),
      isRevertible && renderButton("revert-here", "Revert to here…", () => openRevertDialog({ id: agent }, index)),
    ];
  }
}

/** Returns null for an entry that compaction has dropped, in place of which `oplog` returns a later one. */
async function fetchEntry(agent, index) {
  const [entry] = parseExact(await requestText("oplog", { agent, first: index, limit: 1 }));
  return entry && getMember(entry, "index") === `n${index}` ? entry : null;
}

/** Returns the label and the value of a field with the first page of the items that the invocation `call` yielded. */
async function fetchItems(agent, call, last) {
  const page = parseExact(await requestText("find_entries", { agent, first: call, last, kinds: ["yielded"] }));
  const isItem = (entry) => getMember(entry, "call") === `n${call}` && !getMember(entry, "reverted");
  const items = getMember(page, "entries").filter(isItem).map((entry) => getMember(entry, "item"));
  return [getMember(page, "done") ? "items" : "first items", items];
}

/** Returns the traceback of a failed invocation, or of a host call's outcome `["err", [code, type, message, traceback]]`. */
function findTraceback(name, value) {
  if (name === "error") return getMember(value, "traceback");
  if (name !== "outcome") return null;
  return value[0] === "serr" ? Array.isArray(value[1]) && value[1][3] : getMember(getMember(value, "error") ?? {}, "traceback");
}

function renderField(agent, name, value) {
  if (REFERENCES.includes(name) && /^n[1-9]/.test(value)) {
    return h("a", { href: buildLink({ agent, at: getText(value) }) }, `entry ${getText(value)}`);
  }
  if (name === "text" || (name === "request" && typeof value === "string" && value.length > 1)) return h("pre", {}, renderLongText(getText(value)));
  const traceback = findTraceback(name, value);
  return typeof traceback === "string" && getText(traceback) ? h("pre", {}, renderLongText(getText(traceback))) : renderTree(value);
}
