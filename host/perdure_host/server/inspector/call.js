// The dialog that calls a method.

import { requestJson, requestText } from "./admin.js";
import { Dialog, renderLabel } from "./dialog.js";
import { h, setChildren } from "./dom.js";
import { createField } from "./fields.js";
import { parseExact, renderTree } from "./values.js";

const createKey = () => `inspector-${crypto.getRandomValues(new BigUint64Array(2)).join("-")}`;

export async function openCallDialog({ id }) {
  const dialog = new Dialog("Call a method", id);
  const select = h("select", { name: "method-name", change: showMethod });
  const parameters = h("div.fields");
  let description;
  let fields = [];
  /** The call whose outcome is unknown. Repeating it reuses its idempotency key, so that it runs once. */
  let unanswered = null;

  function showMethod() {
    const method = description.methods[select.selectedIndex];
    fields = method.parameters.map((parameter) => createField(parameter, description.schemas));
    setChildren(parameters, method.doc && h("p", {}, method.doc), fields.map((field) => field.element));
    dialog.setResult();
    dialog.setAction(method.query ? "Query" : "Call", callMethod);
  }

  async function callMethod() {
    const values = fields.map((field) => [JSON.stringify(field.name), field.readJson()]).filter(([, json]) => json !== null);
    const named = values.map((pair) => pair.join(":")).join(",");
    const call = `"target":${description.target_json},"method":${JSON.stringify(select.value)},"arguments":{"named":{${named}}}`;
    if (unanswered?.call !== call) unanswered = { call, key: createKey() };
    dialog.setResult(h("p", {}, "Waiting for the result. Closing this dialog does not cancel the call."));
    try {
      const result = JSON.parse(await requestText("call", `{${call},"key":"${unanswered.key}"}`, dialog.signal));
      unanswered = null;
      dialog.setResult(h("b", {}, "Result"), renderTree(parseExact(result)));
    } catch (error) {
      if (error.status >= 400 && error.status < 500) unanswered = null;
      throw error;
    }
  }

  await dialog.run(async () => {
    description = await requestJson("methods", { agent: id });
    if (!description.methods.length) return dialog.finish("The agent has no methods.");
    setChildren(select, description.methods.map(({ name }) => h("option", { value: name }, name)));
    dialog.setBody(renderLabel("Method", select), parameters);
    showMethod();
  });
  select.focus();
}
