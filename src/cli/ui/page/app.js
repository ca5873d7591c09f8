// Chooses the screen for the URL, and keeps it up to date.

import { asProblem, rememberToken } from "./api.js";
import { clusterView } from "./cluster.js";
import { h, update } from "./dom.js";
import { jobView } from "./job.js";
import { jobsView, servicesView } from "./lists.js";
import { describe, emptyState, namespaceEntry, problemState } from "./parts.js";
import { address, chosen, go } from "./place.js";

const POLL_MILLISECONDS = 1000;
const SECTIONS = { "/": "Jobs", "/services": "Services", "/cluster": "Cluster" };

const main = /** @type {HTMLElement} */ (document.getElementById("screen"));
const banner = /** @type {HTMLElement} */ (document.getElementById("banner"));
const sections = /** @type {HTMLElement} */ (document.getElementById("sections"));

/** @type {string | undefined} */
let shownPath;
/** @type {(() => Child) | undefined} */
let draw;
let lastNamespace = "";
let latestLoad = 0;
let timer = 0;

/** @returns {View} */
function currentView() {
  const [, section, namespace = "", name = ""] = location.pathname.split("/");
  if (section === "jobs") return jobView(namespace, name);
  if (section === "services") return servicesView;
  if (section === "cluster") return clusterView;
  return jobsView;
}

/** The links keep the chosen namespace, since a user may be allowed no other. */
function drawSections() {
  const isSection = location.pathname in SECTIONS;
  const namespace = isSection ? chosen("namespace") : lastNamespace;
  lastNamespace = namespace;
  const links = Object.entries(SECTIONS).map(([path, title]) => {
    const isCurrent = path === (isSection ? location.pathname : "/");
    return h("a", { href: address(path, { namespace }), "aria-current": isCurrent && "page" }, title);
  });
  update(sections, links);
}

/** @param {View} view */
function enter(view) {
  document.title = `${view.title} · gpujob`;
  main.replaceChildren(h("div.loading", {}, emptyState("Loading…")));
  if (shownPath !== undefined) {
    main.focus();
    scrollTo(0, 0);
  }
  shownPath = location.pathname;
  draw = undefined;
}

/** @param {ProblemData} problem */
function showProblem(problem) {
  if (draw && (problem.kind === "Disconnected" || problem.kind === "Stopped")) {
    const { title, advice } = describe(problem);
    update(banner, h("p.wrap", {}, h("strong", {}, `${title}, so this is out of date. `), advice));
    return;
  }
  draw = undefined;
  update(banner, []);
  const isAboutNamespace = problem.kind === "Forbidden" || problem.kind === "Failed";
  const other = location.pathname in SECTIONS && isAboutNamespace && namespaceEntry(chosen("namespace"));
  update(main, h("section.card", { "data-key": "problem" }, problemState(problem, other)));
}

async function load() {
  clearTimeout(timer);
  latestLoad += 1;
  const thisLoad = latestLoad;
  const view = currentView();
  drawSections();
  if (shownPath !== location.pathname) enter(view);
  const outcome = await view.load().catch(asProblem);
  if (thisLoad !== latestLoad) return;
  timer = setTimeout(() => document.hidden || load(), POLL_MILLISECONDS);
  if (typeof outcome === "function") {
    draw = outcome;
    update(banner, []);
    update(main, draw());
  } else {
    showProblem(outcome);
  }
}

/** Draws the data that is loaded already before it loads more, so that a click shows at once. */
function refresh() {
  if (draw && shownPath === location.pathname) update(main, draw());
  void load();
}

/** @param {MouseEvent} event */
function followLink(event) {
  const link = event.target instanceof Element ? event.target.closest("a") : null;
  const wantsNewTab = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
  if (link?.href && !link.hasAttribute("download") && !wantsNewTab) {
    event.preventDefault();
    go(link.href);
  }
}

/** @param {KeyboardEvent} event */
function focusSearch(event) {
  const search = document.getElementById("search");
  if (event.key === "/" && search && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    search.focus();
  }
}

rememberToken();
addEventListener("click", followLink);
addEventListener("keydown", focusSearch);
addEventListener("popstate", refresh);
addEventListener("refresh", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
