// The current view is stored in the URL fragment, so that links, a reload and the Back button work.

/** The fields of the agent list, which every link keeps. */
const LIST_FIELDS = ["search", "status", "pages"];

const parseFragment = (fragment) => Object.fromEntries(new URLSearchParams(fragment.slice(1)));
export const getRoute = () => parseFragment(location.hash);

function formatFragment(fields) {
  return `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value != null && value !== ""))}`;
}

export function buildLink(fields) {
  const route = getRoute();
  return formatFragment({ ...fields, ...Object.fromEntries(LIST_FIELDS.map((name) => [name, route[name]])) });
}

/** Copies the current list fields into the links that are already rendered. */
export function updateLinks() {
  for (const link of document.querySelectorAll('a[href^="#"]')) link.setAttribute("href", buildLink(parseFragment(link.hash)));
}

/** Updates the fragment without adding a history entry or firing `hashchange`. */
export function replaceRoute(fields) {
  history.replaceState(null, "", formatFragment({ ...getRoute(), ...fields }));
  if (LIST_FIELDS.some((name) => name in fields)) updateLinks();
}
