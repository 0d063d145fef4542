import { post, subscribe } from "./events.js";

const server = `http://127.0.0.1:${Number(new URLSearchParams(location.search).get("port") ?? 9881)}`;
const agent = `Support/${(sessionStorage.conversation ??= crypto.randomUUID())}`;
const [history, turn, status, form, input, send, stop] = "#history #turn #status form input #send #stop"
  .split(" ")
  .map((selector) => document.querySelector(selector));
const reportRetry = () => (status.textContent = "Reconnecting…");

function createParagraph(className, textContent) {
  return Object.assign(document.createElement("p"), { className, textContent });
}

function createAnswerButton(textContent, promiseId, isApproved) {
  const onclick = () => post(`${server}/promise/${promiseId}`, { body: JSON.stringify(isApproved) }, reportRetry);
  return Object.assign(document.createElement("button"), { textContent, onclick });
}

function renderTurn(question, items) {
  const paragraphs = [createParagraph("user", question)];
  for (const item of items) {
    const { kind, text, promise_id: promiseId } = item.data;
    if (kind === "text" && paragraphs.at(-1).className === "assistant") {
      paragraphs.at(-1).textContent += text;
    } else {
      paragraphs.push(createParagraph(kind === "text" ? "assistant" : kind, text));
    }
    if (kind === "approval" && item === items.at(-1)) {
      paragraphs.at(-1).append(createAnswerButton("Approve", promiseId, true), createAnswerButton("Decline", promiseId, false));
    }
  }
  turn.replaceChildren(...paragraphs);
}

async function showHistory() {
  const response = await post(`${server}/call/${agent}/list_messages`, {}, reportRetry);
  const messages = await response.json();
  history.replaceChildren(...messages.map(({ role, content }) => createParagraph(role, content)));
  turn.replaceChildren();
}

async function runTurn({ question, key }) {
  // With the same key, a reloaded page joins the call and gets all of its items again.
  sessionStorage.turn = JSON.stringify({ question, key });
  [send.disabled, stop.hidden, status.textContent] = [true, false, ""];
  stop.onclick = () => post(`${server}/cancel/${agent}`, { headers: { "Idempotency-Key": key } }, reportRetry);
  let items = [];
  let problem = "";
  renderTurn(question, items);
  for await (const event of subscribe(`${server}/call/${agent}/ask`, { question }, key, reportRetry)) {
    if (event.name === "item") items.push(event);
    if (event.name === "reset") items = items.filter((item) => item.id <= event.data);
    if (event.name === "error") problem = event.data.error.code === "cancelled" ? "Stopped." : event.data.error.message;
    status.textContent = "";
    renderTurn(question, items);
  }
  sessionStorage.removeItem("turn");
  await showHistory();
  [send.disabled, stop.hidden, status.textContent] = [false, true, problem];
}

form.onsubmit = (event) => {
  event.preventDefault();
  runTurn({ question: input.value, key: crypto.randomUUID() });
  form.reset();
};

await showHistory();
status.textContent = "";
if (sessionStorage.turn) await runTurn(JSON.parse(sessionStorage.turn));
