// The form field for a parameter, made from its JSON Schema. Values stay JSON text, so that no digit is lost.

import { renderLabel } from "./dialog.js";
import { h } from "./dom.js";

const MAX_HINT_DEPTH = 3;

const resolveSchema = (schema, schemas) => (schema.$ref ? (schemas[schema.$ref.split("/").at(-1)] ?? {}) : schema);

function formatSchema(reference, schemas, depth = 0) {
  const schema = resolveSchema(reference, schemas);
  const format = (child) => formatSchema(child, schemas, depth + 1);
  if (depth > MAX_HINT_DEPTH) return "…";
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.anyOf ?? schema.oneOf) return (schema.anyOf ?? schema.oneOf).map(format).join(" | ");
  if (schema.properties) return `{${Object.entries(schema.properties).map(([name, child]) => `"${name}": ${format(child)}`).join(", ")}}`;
  if (schema.prefixItems) return `[${schema.prefixItems.map(format).join(", ")}]`;
  if (schema.items) return `[${format(schema.items)}, …]`;
  return [schema.type ?? "any"].flat().join(" | ");
}

/** Returns `text` if it is one JSON value, and throws otherwise. */
export function requireJson(name, text) {
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Error(`${name} must be JSON, with any text in double quotes: ${error.message}`);
  }
  return text;
}

/** Returns the field's `element`, and `readJson`, which returns null if an optional field is empty. */
export function createField({ name, schema: reference, required }, schemas) {
  const schema = resolveSchema(reference, schemas);
  const choices = schema.enum ?? (schema.type === "boolean" ? [false, true] : null);
  const isText = !choices && schema.type === "string";
  const isNumber = ["integer", "number"].includes(schema.type);
  const attributes = { name, spellcheck: "false", autocapitalize: "off", required: required && !isText ? "" : null };
  const options = choices && ["", ...choices.map((choice) => JSON.stringify(choice))].map((value) => h("option", { value }, value));
  const control = choices ? h("select", attributes, options) : h(isNumber ? "input" : "textarea", attributes);
  const hint = `${choices || isText || isNumber ? "" : "JSON: "}${formatSchema(schema, schemas)}${required ? "" : ", optional"}`;
  function readJson() {
    if (!required && control.value === "") return null;
    return isText ? JSON.stringify(control.value) : requireJson(name, control.value);
  }
  return { name, element: renderLabel(name, control, hint), readJson };
}
