const RETRY_MILLISECONDS = 500;

/** Sends a POST until the server gives a response that is not temporary. */
export async function post(url, options, onRetry) {
  for (;;) {
    const response = await fetch(url, { method: "POST", ...options }).catch(() => null);
    if (response && ![429, 502, 503, 504].includes(response.status)) return response;
    onRetry();
    await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
  }
}

/** Yields the events of the call with the idempotency key `key`, up to `end` or `error`, each exactly once. */
export async function* subscribe(url, body, key, onRetry) {
  const headers = { Accept: "text/event-stream", "Idempotency-Key": key };
  for (;;) {
    const response = await post(url, { headers, body: JSON.stringify(body) }, onRetry);
    if (!response.ok) return yield { name: "error", data: await response.json() };
    for await (const event of parseEvents(response.body)) {
      if (event.id) headers["Last-Event-ID"] = event.id;
      yield event;
      if (event.name === "end" || event.name === "error") return;
    }
  }
}

/** Yields the events of one response, and returns if its connection breaks. */
async function* parseEvents(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let incomplete = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const blocks = (incomplete + value).split("\n\n");
    incomplete = blocks.pop();
    for (const block of blocks) {
      const fields = Object.fromEntries([...block.matchAll(/^(\w+): (.*)$/gm)].map((match) => match.slice(1)));
      if (fields.data) yield { name: fields.event ?? "item", id: Number(fields.id), data: JSON.parse(fields.data) };
    }
  }
}
