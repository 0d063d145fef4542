// A modal form, in which the operator confirms an action.

import { h, setChildren } from "./dom.js";

export class Dialog {
  #body = h("div.fields");
  #result = h("div.result", { role: "status" });
  #submit = h("button.primary", { type: "submit", hidden: "" });
  #dismiss = h("button.dismiss", { type: "button", click: () => this.close() }, "Close");
  #controller = new AbortController();
  /** Aborted when the dialog closes. */
  signal = this.#controller.signal;
  #element;
  #action;

  constructor(title, agent) {
    const submit = (event) => {
      event.preventDefault();
      if (!this.#submit.disabled && !this.#submit.hidden) this.run(this.#action);
    };
    const heading = [h("h2", { id: "dialog-title" }, title), h("p.subject", {}, agent)];
    const form = h("form", { submit }, heading, this.#body, this.#result, h("div.buttons", {}, this.#dismiss, this.#submit));
    const close = () => {
      this.#controller.abort();
      this.#element.remove();
      dispatchEvent(new Event("actionend"));
    };
    this.#element = h("dialog", { "aria-labelledby": "dialog-title", close }, form);
    document.body.append(this.#element);
    this.#element.showModal();
  }

  setBody(...children) {
    setChildren(this.#body, ...children);
    this.#body.querySelector("input, select, textarea")?.focus();
  }

  setResult(...children) {
    setChildren(this.#result, ...children);
  }

  /** Sets the submit button's label, and the async function that it runs. */
  setAction(label, action, { isDestructive = false } = {}) {
    this.#action = action;
    this.#submit.hidden = false;
    this.#submit.classList.toggle("danger", isDestructive);
    setChildren(this.#submit, label);
  }

  /** Replaces the form with the action's outcome. */
  finish(...children) {
    this.setBody();
    this.setResult(...children);
    this.#submit.hidden = true;
  }

  /** Runs `task` with the form disabled, and shows its error. */
  async run(task) {
    this.#submit.disabled = this.#body.inert = true;
    this.#dismiss.focus();
    this.setResult(h("p", {}, "Waiting for the server…"));
    const placeholder = this.#result.firstChild;
    try {
      await task();
      placeholder.remove();
    } catch (error) {
      const hint = error.status === 0 && " The request may have taken effect.";
      this.setResult(h("pre.error", { role: "alert" }, error.traceback || error.message, hint));
    }
    this.#submit.disabled = this.#body.inert = false;
  }

  close() {
    this.#element.close();
  }
}

export const renderLabel = (text, control, hint) => h("label", {}, h("span", {}, text, hint && h("small", {}, " ", hint)), control);
