// The list of jobs, and that of services.

import { request } from "./api.js";
import { fieldValue, h } from "./dom.js";
import { counted, duration, hours, number } from "./format.js";
import { choice, emptyState, namespaceEntry, phaseBadge, phaseMark, table } from "./parts.js";
import { address, chosen, chosenNumber, hereWith, jobPath, refresh } from "./place.js";

/**
 * @template Row
 * @typedef {object} Kind
 * @property {string} title
 * @property {string} noun
 * @property {string[]} phases
 * @property {string} firstCommand How to make the first one.
 * @property {import("./parts.js").Column<Row>[]} columns
 */

/** @type {Kind<JobRow>} */
const JOBS = {
  title: "Jobs",
  noun: "job",
  phases: ["Running", "Pending", "Suspended", "Failed", "Succeeded"],
  firstCommand: "gpujob run --gpu 1 --upload . -- python train.py",
  columns: [
    { title: "Job", kind: "main", cell: (job) => named(job, jobPath(job.namespace, job.name)) },
    { title: "Phase", cell: (job) => phaseBadge(job.phase) },
    { title: "Steps", kind: "number", cell: (job) => job.progress },
    { title: "GPUs", kind: "number", cell: (job) => job.gpus },
    { title: "GPU-hours", kind: "number", cell: (job) => hours(job.gpuHours) },
    { title: "Age", kind: "number", cell: (job) => duration(job.ageSeconds) },
    { title: "Message", kind: "wide", cell: (job) => h("span.muted", {}, job.message) },
  ],
};

/** @type {Kind<ServiceRow>} */
const SERVICES = {
  title: "Services",
  noun: "service",
  phases: ["Ready", "Reconciling", "Stalled"],
  firstCommand: "kubectl apply -f examples/service/embeddings.yaml",
  columns: [
    { title: "Service", kind: "main", cell: (service) => named(service, replicasOf(service)) },
    { title: "Phase", cell: (service) => phaseBadge(service.phase) },
    { title: "Ready", kind: "number", cell: (service) => `${service.readyReplicas}/${service.wantedReplicas}` },
    { title: "Endpoints", cell: endpoints },
    { title: "Message", kind: "wide", cell: (service) => h("span.muted", {}, service.message) },
  ],
};

export const jobsView = listView(JOBS);
export const servicesView = listView(SERVICES);

/**
 * @param {{namespace: string, name: string}} object
 * @param {string} href
 */
function named({ namespace, name }, href) {
  return [h("a.name", { href }, name), h("small", {}, namespace)];
}

/** @param {ServiceRow} service */
function replicasOf({ namespace, name }) {
  return address("/", { namespace, search: `${name}-` });
}

/** @param {ServiceRow} service */
function endpoints(service) {
  const links = service.endpoints.map(({ job, addresses }) => {
    const text = Object.values(addresses).join(", ") || job;
    return h("div", {}, h("a", { href: jobPath(service.namespace, job) }, h("code", {}, text)));
  });
  return links.length > 0 ? links : "none";
}

/**
 * @template {{namespace: string, name: string}} Row
 * @param {Kind<Row>} kind
 * @returns {View}
 */
function listView(kind) {
  return {
    title: kind.title,
    async load() {
      const filter = { namespace: chosen("namespace"), phase: chosen("phase"), search: chosen("search") };
      /** @type {List<Row>} */
      const list = await request(address(`/${kind.noun}s`, { ...filter, page: chosenNumber("page") }));
      return () => [
        h("div.heading", {}, h("h1", {}, kind.title), h("div.controls", {}, searchField(), namespaceField(list))),
        phaseFilter(kind.phases, list.phases),
        h("section.card", {}, list.matching > 0 ? rows(kind, list) : nothing(kind, list)),
      ];
    },
  };
}

function searchField() {
  /** @param {Event} event */
  const oninput = (event) => {
    history.replaceState(null, "", hereWith({ search: fieldValue(event), page: "" }));
    refresh();
  };
  const attributes = { id: "search", type: "search", placeholder: "Name or message  ( / )", value: chosen("search") };
  return h("label.field.grow", {}, h("span", {}, "Search"), h("input", { ...attributes, oninput }));
}

/** @param {List<unknown>} list */
function namespaceField(list) {
  // A user who may not list the whole cluster types the namespace, since the namespaces cannot be listed either.
  if (list.onlyNamespace) return namespaceEntry(list.onlyNamespace);
  const names = [...new Set(["", ...list.namespaces, chosen("namespace")])];
  /** @type {[string, string][]} */
  const options = names.map((name) => [name, name || "All"]);
  return choice("Namespace", options, chosen("namespace"), (namespace) => ({ namespace, page: "" }));
}

/**
 * @param {string[]} phases
 * @param {Record<string, number>} counts
 */
function phaseFilter(phases, counts) {
  const total = Object.values(counts).reduce((sum, count) => sum + count, 0);
  const chips = ["", ...phases].map((phase) => {
    const attributes = { href: hereWith({ phase, page: "" }), "aria-current": phase === chosen("phase") && "true" };
    const count = phase ? (counts[phase] ?? 0) : total;
    return h("a.chip", attributes, phase && phaseMark(phase), phase || "All", h("b", {}, number(count)));
  });
  return h("nav.chips", { "aria-label": "Phase" }, chips);
}

/**
 * @template {{namespace: string, name: string}} Row
 * @param {Kind<Row>} kind
 * @param {List<Row>} list
 */
function rows(kind, { rows, page, pages, matching }) {
  const pager = h(
    "nav.pager",
    { "aria-label": "Pages" },
    h("span.muted", {}, `${counted(matching, kind.noun)} · page ${page + 1} of ${number(pages)}`),
    page > 0 && h("a.button", { href: hereWith({ page: page - 1 || "" }), "data-key": "previous" }, "Previous"),
    page + 1 < pages && h("a.button", { href: hereWith({ page: page + 1 }), "data-key": "next" }, "Next"),
  );
  return [table(rows, (row) => `${row.namespace}/${row.name}`, kind.columns), pages > 1 && pager];
}

/**
 * @template Row
 * @param {Kind<Row>} kind
 * @param {List<Row>} list
 */
function nothing({ noun, firstCommand }, list) {
  if (list.namespaces.length > 0) {
    const href = address(location.pathname, { namespace: list.onlyNamespace ?? "" });
    return emptyState(`No ${noun} matches`, h("a", { href }, "Clear the search and the filters"));
  }
  const where = list.onlyNamespace ? ` in ${list.onlyNamespace}` : "";
  return emptyState(`No ${noun}s${where} yet`, "Start one, and it shows here:", h("pre", {}, firstCommand));
}
