// Requests to the server's /admin, and the token that they need.

const TOKEN_KEY = "perdure-token";

export class RequestError extends Error {
  constructor(status, message, traceback) {
    super(message);
    this.status = status;
    this.traceback = traceback;
  }
}

export const signIn = (token) => sessionStorage.setItem(TOKEN_KEY, token.trim());
export const signOut = () => sessionStorage.removeItem(TOKEN_KEY);
export const isSignedIn = () => sessionStorage.getItem(TOKEN_KEY) !== null;

/** The start time of each request in flight that should be answered promptly. */
const startTimes = new Map();
let lastResponseTime = 0;

/** Returns for how many milliseconds a request has been in flight while no response has arrived. */
export const getUnresponsiveMs = () => Date.now() - Math.max(lastResponseTime, Math.min(Date.now(), ...startTimes.values()));

/**
 * Returns the response's JSON text. Parse agents' values with values.js, since JSON.parse rounds numbers.
 * `parameters` is an object or its JSON text. A request that may take any length of time has an abort `signal`.
 */
export async function requestText(operation, parameters = {}, signal = undefined) {
  const request = {
    method: "POST",
    headers: { Authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY)}`, "Content-Type": "application/json" },
    body: typeof parameters === "string" ? parameters : JSON.stringify(parameters),
    signal,
  };
  let response, text;
  if (!signal) startTimes.set(request, Date.now());
  try {
    response = await fetch(`admin/${operation}`, request);
    text = await response.text();
  } catch {
    throw new RequestError(0, "The server does not answer.");
  } finally {
    startTimes.delete(request);
  }
  lastResponseTime = Date.now();
  if (response.ok) return text;
  const error = response.headers.get("Content-Type")?.startsWith("application/json") ? JSON.parse(text).error : null;
  throw new RequestError(response.status, error?.message ?? `The server answered with status ${response.status}.`, error?.traceback);
}

export const requestJson = async (operation, parameters, signal) => JSON.parse(await requestText(operation, parameters, signal));

/** Wraps `task` so that its runs never overlap. All calls made during a run are coalesced into one more run. */
export function serializeCalls(task) {
  let running = null;
  let isRequested = false;
  async function drain() {
    try {
      while (isRequested) {
        isRequested = false;
        await task();
      }
    } finally {
      running = null;
    }
  }
  return () => {
    isRequested = true;
    return (running ??= drain());
  };
}
