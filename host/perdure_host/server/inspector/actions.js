// The dialogs that take one request: interrupt, resume, cancel, and complete a promise.

import { requestJson } from "./admin.js";
import { Dialog, renderLabel } from "./dialog.js";
import { h } from "./dom.js";
import { requireJson } from "./fields.js";

function confirmOperation(title, explanation, operation, parameters, isDestructive) {
  const dialog = new Dialog(title, parameters.agent);
  dialog.setBody(h("p", {}, explanation));
  async function submit() {
    await requestJson(operation, parameters);
    dialog.close();
  }
  dialog.setAction(title, submit, { isDestructive });
}

export function openInterruptDialog({ id }) {
  const explanation = "The agent stops until it is resumed. Nothing is undone. New calls are queued, and their callers wait.";
  confirmOperation("Interrupt", explanation, "interrupt", { agent: id }, true);
}

export function openResumeDialog({ id }) {
  confirmOperation("Resume", "The agent continues where it stopped, and then runs its queued calls.", "resume", { agent: id }, false);
}

/** If the call has started since `call` was read, the server refuses, because the explanation no longer holds. */
export function openCancelDialog({ id }, { method, index, key, running }) {
  const effect = running
    ? "is running. It gets CancelledError at its next wait. What it has already done is not undone."
    : "has not started. It is dropped and never runs. A caller that waits for it gets an error.";
  confirmOperation("Cancel the call", `${method} (entry ${index}) ${effect}`, "cancel", { agent: id, key, running }, true);
}

export function openPromiseDialog({ id, waiting_for }, promiseId) {
  const dialog = new Dialog("Complete a promise", id);
  const promise = h("input", { name: "promise", required: "", spellcheck: "false" });
  promise.value = promiseId ?? waiting_for.find((call) => call.function === "promises.join")?.request ?? "";
  const value = h("textarea", { name: "value", required: "", spellcheck: "false", autocapitalize: "off" });
  const explanation = h("p", {}, "A promise takes one value and keeps it. Every agent that waits for it continues.");
  dialog.setBody(renderLabel("Promise id", promise), renderLabel("Value", value, 'JSON, such as "yes" or 42'), explanation);
  if (promise.value) value.focus();
  dialog.setAction("Complete", async () => {
    const parameters = { id: promise.value.trim(), value_json: requireJson("The value", value.value) };
    if (!(await requestJson("complete_promise", parameters))) throw new Error("The promise already has a value, and keeps it.");
    dialog.close();
  });
}
