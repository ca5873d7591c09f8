// The URL holds all that the user has chosen, so that reloading, going back and bookmarks work.

/** @typedef {Record<string, string | number | undefined>} Choices */

/** @param {string} name */
export function chosen(name) {
  return new URLSearchParams(location.search).get(name) ?? "";
}

/**
 * A choice that counts from 0. Anything else in its place reads as 0.
 * @param {string} name
 */
export function chosenNumber(name) {
  return /^\d{1,9}$/.test(chosen(name)) ? Number(chosen(name)) : 0;
}

/**
 * @param {string} path
 * @param {Choices} choices Those that are empty are left out.
 */
export function address(path, choices = {}) {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(choices)) {
    if (value !== undefined && value !== "") query.set(name, String(value));
  }
  return query.size > 0 ? `${path}?${query}` : path;
}

/** @param {Choices} changes */
export function hereWith(changes) {
  return address(location.pathname, { ...Object.fromEntries(new URLSearchParams(location.search)), ...changes });
}

/**
 * @param {string} namespace
 * @param {string} name
 */
export function jobPath(namespace, name) {
  return `/jobs/${encodeURIComponent(namespace)}/${encodeURIComponent(name)}`;
}

/** @param {string} url */
export function go(url) {
  history.pushState(null, "", url);
  refresh();
}

/**
 * Writes defaults into the URL, so that what the user is reading stays when the job moves on.
 * @param {Choices} choices
 */
export function pin(choices) {
  const url = hereWith(choices);
  if (url !== hereWith({})) history.replaceState(null, "", url);
}

/** Loads the present screen again at once. */
export function refresh() {
  dispatchEvent(new Event("refresh"));
}
