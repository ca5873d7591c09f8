// What several screens are made of.

import { fieldValue, h } from "./dom.js";
import { go, hereWith } from "./place.js";

/** @type {Record<ProblemData["kind"], {title: string, advice: string}>} */
const PROBLEMS = {
  WrongToken: { title: "This page has no valid token", advice: "Open the whole address that gpujob ui has printed." },
  SignedOut: {
    title: "The cluster refuses your credentials",
    advice: "Sign in again so that kubectl works, and then start gpujob ui anew.",
  },
  Forbidden: {
    title: "Your account is not allowed to do this",
    advice: "Ask an administrator for the role view in this namespace, or edit to change jobs.",
  },
  NotFound: {
    title: "There is no such job",
    advice: "It may have been deleted. The list of jobs shows what there is.",
  },
  NotInstalled: {
    title: "gpujob is not installed in this cluster",
    advice: "Check the context of your kubeconfig. The command gpujob doctor says what is missing.",
  },
  Disconnected: {
    title: "The cluster cannot be reached",
    advice: "Check your network, and that kubectl works. This page keeps trying, and jobs run on meanwhile.",
  },
  Unreachable: {
    title: "The job's agent cannot be reached",
    advice: "That often passes, so try again. If it lasts, the command gpujob doctor says what is wrong.",
  },
  Stopped: {
    title: "gpujob ui has stopped",
    advice: "Run gpujob ui again, and open the address that it prints. Jobs run on meanwhile.",
  },
  StillListing: {
    title: "Still listing",
    advice: "A large cluster takes a while. The list shows as soon as it arrives.",
  },
  Failed: { title: "That did not work", advice: "" },
};

/** @param {ProblemData} problem */
export function describe({ kind }) {
  return PROBLEMS[kind];
}

/**
 * Fills a place where there is nothing to show.
 * @param {string} title
 * @param {Child} [advice]
 * @param {Child[]} more
 */
export function emptyState(title, advice, ...more) {
  return h("div.empty", {}, h("h2", {}, title), advice !== undefined && h("p", {}, advice), more);
}

/**
 * @param {ProblemData} problem
 * @param {Child[]} more
 */
export function problemState(problem, ...more) {
  const { title, advice } = describe(problem);
  return emptyState(title, advice, problem.message && h("p.detail", {}, problem.message), more);
}

/**
 * Each phase has a shape as well as a colour.
 * @param {string} phase
 */
export function phaseMark(phase) {
  return h("span.mark", { "data-phase": phase, "aria-hidden": "true" });
}

/** @param {string} phase */
export function phaseBadge(phase) {
  return h("span.badge", { "data-phase": phase }, phaseMark(phase), phase);
}

/**
 * @param {Child} title
 * @param {Child} aside
 * @param {Child[]} content
 */
export function card(title, aside, ...content) {
  return h("section.card", {}, h("header", {}, h("h2", {}, title), aside && h("div.aside", {}, aside)), content);
}

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: Row) => Child} cell
 * @property {"number" | "wide" | "main"} [kind]
 */

/**
 * At a phone's width each row becomes a block, in which the cells carry their titles.
 * @template Row
 * @param {Row[]} rows
 * @param {(row: Row) => string} keyOf
 * @param {Column<Row>[]} columns
 */
export function table(rows, keyOf, columns) {
  const head = columns.map(({ title, kind }) => h("th", { scope: "col", class: kind }, title));
  const body = rows.map((row) => {
    const cells = columns.map(({ title, kind, cell }) => h("td", { class: kind, "data-title": title }, cell(row)));
    return h("tr", { "data-key": keyOf(row) }, cells);
  });
  return h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
}

/** @param {[string, Child][]} figures Each is a label and its value. */
export function figures(figures) {
  return h(
    "dl.figures",
    {},
    figures.map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, value))),
  );
}

/**
 * A drop-down list whose choice is kept in the URL.
 * @param {string} label
 * @param {[string, string][]} options Each is a value and its text.
 * @param {string} present
 * @param {(value: string) => import("./place.js").Choices} changes
 */
export function choice(label, options, present, changes) {
  const items = options.map(([value, text]) => h("option", { value, selected: value === present }, text));
  const select = h("select", { onchange: (event) => go(hereWith(changes(fieldValue(event)))) }, items);
  return h("label.field", { "data-key": label }, h("span", {}, label), select);
}

/**
 * A field whose text goes into the URL on Enter.
 * @param {string} label
 * @param {import("./dom.js").Attributes} attributes
 * @param {(value: string) => import("./place.js").Choices} changes
 */
export function entry(label, attributes, changes) {
  const input = h("input", { ...attributes, onchange: (event) => go(hereWith(changes(fieldValue(event).trim()))) });
  return h("label.field", { "data-key": label }, h("span", {}, label), input);
}

/** @param {string} present */
export function namespaceEntry(present) {
  return entry("Namespace", { value: present, spellcheck: "false" }, (namespace) => ({ namespace, page: "" }));
}
