// Chooses the screen for the URL, and keeps it up to date.

import { asProblem, rememberToken } from "./api.js";
import { clusterView } from "./cluster.js";
import { h, update } from "./dom.js";
import { jobView } from "./job.js";
import { jobsView, servicesView } from "./lists.js";
import { describe, emptyState, namespaceEntry, problemState } from "./parts.js";
import { chosen, go } from "./place.js";

const POLL_MILLISECONDS = 1000;
const SECTIONS = { "/": "Jobs", "/services": "Services", "/cluster": "Cluster" };

const main = /** @type {HTMLElement} */ (document.getElementById("screen"));
const banner = /** @type {HTMLElement} */ (document.getElementById("banner"));
const sections = /** @type {HTMLElement} */ (document.getElementById("sections"));

/** @type {string | undefined} */
let shownPath;
/** @type {(() => Child) | undefined} */
let draw;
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

/** @param {View} view */
function enter(view) {
  document.title = `${view.title} · gpujob`;
  const section = location.pathname in SECTIONS ? location.pathname : "/";
  const links = Object.entries(SECTIONS).map(([href, title]) => {
    return h("a", { href, "aria-current": href === section && "page" }, title);
  });
  update(sections, links);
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
  const isList = location.pathname === "/" || location.pathname === "/services";
  const other =
    isList && (problem.kind === "Forbidden" || chosen("namespace") !== "") && namespaceEntry(chosen("namespace"));
  update(main, h("section.card", { "data-key": "problem" }, problemState(problem, other)));
}

async function load() {
  clearTimeout(timer);
  latestLoad += 1;
  const thisLoad = latestLoad;
  const view = currentView();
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

/** What is at hand is drawn first, so that a click shows at once. */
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
