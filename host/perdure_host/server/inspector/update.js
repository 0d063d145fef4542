// The dialog that updates an agent. It offers the update only after a dry run of the same update has succeeded.

import { requestJson } from "./admin.js";
import { Dialog, renderLabel } from "./dialog.js";
import { h, renderBadge } from "./dom.js";

const MODES = { auto: "auto: replay the history on the new code", manual: "manual: load a snapshot into the new code" };

function renderOutcome(label, { status, to, code, details }) {
  return [h("p", {}, `${label} to revision ${to}: `, renderBadge(status)), code && h("pre.error", {}, code, "\n", details)];
}

export function openUpdateDialog({ id, revision, newest_revision }) {
  const dialog = new Dialog("Update", id);
  const target = h("input", { name: "revision", type: "number", min: 1, required: "", value: newest_revision, input: reset });
  const options = Object.entries(MODES).map(([value, label]) => h("option", { value }, label));
  const mode = h("select", { name: "mode", change: reset }, options);

  function reset() {
    dialog.setResult();
    dialog.setAction("Dry run", tryUpdate);
  }

  async function tryUpdate() {
    const parameters = { agent: id, to: target.valueAsNumber, mode: mode.value };
    const result = await requestJson("try_update", parameters, dialog.signal);
    const isPossible = result.status === "succeeded";
    const effect = `Nothing has changed yet. The update replaces the code of revision ${revision}, and undoes no invocation.`;
    dialog.setResult(renderOutcome("Dry run of the update", result), isPossible && h("p", {}, effect));
    const update = async () => dialog.finish(renderOutcome("Update", await requestJson("update", parameters, dialog.signal)));
    if (isPossible) dialog.setAction("Update", update, { isDestructive: true });
  }

  dialog.setBody(renderLabel("To revision", target, `now ${revision}, newest ${newest_revision}`), renderLabel("Mode", mode));
  reset();
}
