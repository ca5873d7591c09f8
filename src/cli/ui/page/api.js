// Requests to the `gpujob ui` that has served this page.

import { address, chosen, hereWith } from "./place.js";

export class Problem extends Error {
  /** @param {ProblemData} data */
  constructor({ kind, message }) {
    super(message);
    this.kind = kind;
  }
}

/** Moves the token out of the URL, which people copy and show. Local storage keeps the token for this port alone. */
export function rememberToken() {
  if (chosen("token")) {
    localStorage.setItem("token", chosen("token"));
    history.replaceState(null, "", hereWith({ token: undefined }));
  }
}

function token() {
  return encodeURIComponent(localStorage.getItem("token") ?? "");
}

/**
 * Sends a GET, or a POST if there is a body. Every failure is thrown as a `Problem`.
 * @template Answer
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<Answer>}
 */
export async function request(path, body) {
  let response;
  let text;
  try {
    response = await fetch(`/api${path}`, {
      method: body ? "POST" : "GET",
      headers: { Authorization: `Bearer ${token()}`, "Content-Type": "application/json" },
      body: body ? JSON.stringify(body) : null,
    });
    text = await response.text();
  } catch {
    throw new Problem({ kind: "Stopped", message: "" });
  }
  if (response.headers.get("Content-Type") !== "application/json") throw new Problem({ kind: "Failed", message: text });
  if (!response.ok) throw new Problem(JSON.parse(text));
  return JSON.parse(text);
}

/** @param {unknown} error */
export function asProblem(error) {
  return error instanceof Problem ? error : new Problem({ kind: "Failed", message: String(error) });
}

/**
 * @param {string} path
 * @param {import("./place.js").Choices} query
 */
export function openSocket(path, query) {
  return new WebSocket(`ws://${location.host}/api${address(path, { ...query, token: token() })}`);
}
