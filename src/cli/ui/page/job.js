// One job: how it stands, what can be done to it, and its three tabs.

import { asProblem, request } from "./api.js";
import { h } from "./dom.js";
import { filesTab } from "./files.js";
import { duration, hours } from "./format.js";
import { logsTab } from "./logs.js";
import { overviewTab } from "./overview.js";
import { describe, figures, phaseBadge } from "./parts.js";
import { address, chosen, refresh } from "./place.js";

const TABS = [
  { name: "", title: "Overview", draw: overviewTab },
  { name: "logs", title: "Logs", draw: logsTab },
  { name: "files", title: "Files", draw: filesTab },
];
/** By default, the page shows the first step in the earliest of these phases that has one, or else the last step. */
const NEEDING_ATTENTION = ["Failed", "Running", "Pending"];

let isActing = false;

/**
 * @param {string} namespace
 * @param {string} name
 * @returns {View}
 */
export function jobView(namespace, name) {
  return {
    title: name,
    async load() {
      /** @type {JobPage} */
      const job = await request(`/jobs/${namespace}/${name}`);
      return () => draw(job);
    },
  };
}

/** @param {JobPage} job */
function draw(job) {
  const { namespace, name, phase = "Pending", message, steps, seconds, gpuHours } = job.report;
  const tab = TABS.find((tab) => tab.name === chosen("tab")) ?? TABS[0];
  const links = TABS.map((other) => {
    const href = address(location.pathname, { tab: other.name, step: chosen("step") });
    return h("a", { href, "aria-current": other === tab && "page" }, other.title);
  });
  const buttons = job.actions.map((action) => {
    /** @type {(event: Event) => void} Ignores a double click's second click, which would hit the next button shown. */
    const onclick = (event) => {
      if (!(event instanceof MouseEvent) || event.detail < 2) void act(job, action);
    };
    const attributes = { "data-key": action, "data-action": action, onclick };
    return h("button.button", attributes, action);
  });
  const succeeded = steps.filter((step) => step.phase === "Succeeded").length;
  return [
    h("p.crumbs", {}, h("a", { href: address("/", { namespace }) }, `Jobs in ${namespace}`)),
    h(
      "div.heading",
      {},
      h("div.title", {}, h("h1", { tabindex: -1 }, name), phaseBadge(phase)),
      h("div.controls", {}, buttons),
    ),
    h(
      "div.summary",
      { "data-phase": phase },
      h("p", { id: "message" }, message),
      figures([
        ["Steps", `${succeeded}/${steps.length}`],
        ["Time", duration(seconds)],
        ["GPU-hours", hours(gpuHours)],
      ]),
    ),
    h("nav.tabs", { "aria-label": "Parts of the job" }, links),
    h("div.stack", { "data-key": tab?.title }, tab?.draw(job, shownStep(steps))),
  ];
}

/** @param {Step[]} steps */
function shownStep(steps) {
  const named = steps.find((step) => step.name === chosen("step"));
  const urgent = NEEDING_ATTENTION.flatMap((phase) => steps.filter((step) => step.phase === phase))[0];
  return named ?? urgent ?? steps.findLast((step) => step.phase === "Succeeded") ?? steps[0];
}

/**
 * What to ask before an action that can lose or repeat work.
 * @param {JobPage} job
 * @param {Button} action
 */
function warningBefore(job, action) {
  const stop = "Its running tasks are stopped, and lose what they have not saved.";
  if (action === "Cancel") return `${stop} The job fails, and its record and its workspace stay.`;
  if (action === "Suspend" && job.timeline.some((times) => times.liveTasks > 0)) {
    return `${stop} Their steps start again when you resume the job.`;
  }
  if (action !== "Retry") return undefined;
  const { lostByRetry, hasUnreachableTask } = job.version;
  const warnings = [
    lostByRetry && `A retry ${lostByRetry}.`,
    hasUnreachableTask &&
      "A task cannot be reached, and may still be running. A retry gives up on it, so the step could run twice.",
  ];
  return warnings.filter(Boolean).join(" ");
}

/**
 * @param {JobPage} job
 * @param {Button} action
 */
async function act(job, action) {
  if (isActing) return;
  isActing = true;
  const path = location.pathname;
  const warning = warningBefore(job, action);
  try {
    if (!warning || (await ask(`${action} ${job.report.name}?`, warning, `${action} the job`))) {
      await request(path, { version: job.version, action });
    }
  } catch (error) {
    const problem = asProblem(error);
    const { title, advice } = describe(problem);
    await ask(title, [problem.message, h("br"), advice]);
  }
  isActing = false;
  // The focus is moved, since the button that has the focus is about to be removed.
  document.querySelector("h1")?.focus();
  refresh();
}

/**
 * Shows a dialog, and says whether the user has agreed. Without `agreement` it can only be closed.
 * @param {string} title
 * @param {Child} text
 * @param {string} [agreement]
 * @returns {Promise<boolean>}
 */
function ask(title, text, agreement) {
  const buttons = [
    h("button.button", { value: "" }, agreement ? "Go back" : "Close"),
    agreement && h("button.button.danger", { value: "yes" }, agreement),
  ];
  const content = [h("h2", {}, title), h("p", {}, text), h("form.controls", { method: "dialog" }, buttons)];
  const dialog = /** @type {HTMLDialogElement} */ (h("dialog", { "aria-label": title }, content));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}
