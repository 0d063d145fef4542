// The entry point: sign-in, navigation and periodic refresh.

import { RequestError, getUnresponsiveMs, isSignedIn, serializeCalls, signIn, signOut } from "./admin.js";
import { AgentPage } from "./agent.js";
import { AgentList } from "./agents.js";
import { byId, escapeControlCharacters, renderNote, setChildren } from "./dom.js";
import { FailuresPage } from "./failures.js";
import { getRoute, replaceRoute, updateLinks } from "./route.js";

const REFRESH_MS = 1000;
const UNRESPONSIVE_MS = 3000;
const VIEW_KEY = "perdure-view";
const THEME_KEY = "perdure-theme";

const list = new AgentList();
let page = null;
let live = true;

async function refresh() {
  showSignIn();
  if (!isSignedIn()) return;
  try {
    await Promise.all([list.refresh(), page?.refresh()]);
    setChildren(byId("problem"));
  } catch (error) {
    reportError(error);
  }
}

function showSignIn() {
  byId("sign-in").hidden = isSignedIn();
  byId("workspace").hidden = byId("skip").hidden = !isSignedIn();
  // The sign-in link replaces the whole fragment.
  if (!isSignedIn()) sessionStorage.setItem(VIEW_KEY, location.hash);
}

function reportError(error) {
  if (!(error instanceof RequestError)) console.error(error);
  if (error.status === 401) signOut();
  setChildren(byId("problem"), error.status === 401 ? "The server refused the token." : `${error.message} The page may be out of date.`);
  showSignIn();
}

function readTokenFromRoute() {
  const { token, ...view } = getRoute();
  if (!token) return;
  const savedView = !isSignedIn() && !Object.keys(view).length && sessionStorage.getItem(VIEW_KEY);
  signIn(token);
  // Removes the token from the URL, so that it is neither in the history nor in a shared link.
  replaceRoute({ ...Object.fromEntries(new URLSearchParams(savedView ? savedView.slice(1) : "")), token: null });
}

function navigate() {
  readTokenFromRoute();
  const [route, focused] = [getRoute(), document.activeElement];
  const isFailures = route.view === "failures";
  if (isFailures ? !(page instanceof FailuresPage) : !route.agent || route.agent !== page?.id) {
    document.querySelector("dialog")?.close();
    page = isFailures ? new FailuresPage() : route.agent ? new AgentPage(route.agent) : null;
    setChildren(byId("agent"), page?.element ?? renderNote("Choose an agent."));
  }
  list.open(route);
  page?.open(route);
  updateLinks();
  document.body.dataset.view = isFailures ? "failures" : page ? "agent" : "list";
  byId("failures").setAttribute("aria-current", isFailures);
  document.title = page ? `${isFailures ? "Failures" : escapeControlCharacters(page.id)} · Perdure` : "Perdure";
  showSignIn();
  if (!focused.checkVisibility()) (byId("agent").querySelector(".entries, .scroll") ?? byId("agent")).focus({ preventScroll: true });
  refresh();
}

function checkResponsiveness() {
  const elapsedMs = getUnresponsiveMs();
  if (elapsedMs > UNRESPONSIVE_MS) {
    const since = new Date(Date.now() - elapsedMs).toLocaleTimeString();
    const text = `The server has not answered since ${since}. The page may be out of date.`;
    if (!byId("problem").textContent.startsWith("The server has not answered")) setChildren(byId("problem"), text);
  }
}

const darkModeQuery = matchMedia("(prefers-color-scheme: dark)");

function applyTheme() {
  const theme = localStorage.getItem(THEME_KEY) ?? (darkModeQuery.matches ? "dark" : "light");
  document.documentElement.dataset.theme = theme;
  setChildren(byId("theme"), theme === "dark" ? "Light" : "Dark");
}

function changeTheme() {
  applyTheme();
  refresh();
}

byId("theme").addEventListener("click", () => {
  localStorage.setItem(THEME_KEY, document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  changeTheme();
});
darkModeQuery.addEventListener("change", changeTheme);

byId("live").addEventListener("click", () => {
  live = !live;
  byId("live").setAttribute("aria-pressed", live);
});

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(byId("token").value);
  event.target.reset();
  navigate();
});

byId("skip").addEventListener("click", () => (byId("agent").querySelector('.tabs [aria-current="true"]') ?? byId("agent")).focus());
addEventListener("actionend", () => {
  list.invalidate();
  refresh();
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, select, dialog")) return;
  event.preventDefault();
  byId("search").focus();
});
addEventListener("hashchange", navigate);
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  reportError(event.reason);
});

const tick = serializeCalls(refresh);
setInterval(() => live && !document.hidden && tick(), REFRESH_MS);
setInterval(checkResponsiveness, REFRESH_MS);
applyTheme();
navigate();
