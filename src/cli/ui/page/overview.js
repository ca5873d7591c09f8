// A job's graph and timeline, and all that is known of one of its steps.

import { h } from "./dom.js";
import { bytes, duration, number } from "./format.js";
import { graph } from "./graph.js";
import { card, emptyState, phaseBadge, table } from "./parts.js";
import { address, hereWith } from "./place.js";

const MAX_ATTEMPTS = 50;
/** Use that was measured for less of an attempt than this says for how long. */
const ENOUGH_COVERAGE = 0.9;
/** @type {import("./parts.js").Column<Attempt>[]} */
const GPU_COLUMNS = [
  { title: "GPU busy", kind: "number", cell: utilization },
  { title: "Peak GPU memory", kind: "number", cell: ({ gpu }) => gpuMemory(gpu) },
];

/**
 * @param {JobPage} job
 * @param {Step | undefined} step
 */
export function overviewTab(job, step) {
  const { steps, parameters, gpuReceipt } = job.report;
  if (!step) return h("section.card", {}, emptyState("No steps to show yet", "The line above says why."));
  const key = legend([
    ["Waiting", "waiting"],
    ["Running", "running"],
    ["Failed", "failed or stopped"],
  ]);
  return [
    steps.length > 1 && card("Steps", "", graph(steps, step)),
    card("Timeline", key, timeline(job)),
    gpuReceipt && receiptCard(gpuReceipt, job.report),
    stepCard(step, job.timeline[steps.indexOf(step)]?.liveTasks ?? 0, gpuReceipt ?? []),
    parameters && card("Parameters", "", texts(parameters)),
  ];
}

/**
 * @param {string[]} lines
 * @param {JobReport} report
 */
function receiptCard(lines, { name, steps }) {
  const isRunning = steps.some((step) => step.gpu && step.gpu.runningTasks > 0);
  const hint = isRunning && ["For what the GPUs are doing now: ", h("code", {}, `gpujob top ${name}`)];
  const items = lines.map((line) => h("li", {}, line));
  return card("GPU use", hint, h("ul.body", { id: "receipt" }, items));
}

/** @param {[string, string][]} entries Each is the phase that gives the colour, and a text. */
function legend(entries) {
  return h(
    "ul.legend",
    {},
    entries.map(([phase, text]) => h("li", { "data-phase": phase }, text)),
  );
}

/** @param {JobPage} job */
function timeline({ report, span, timeline }) {
  const seconds = Math.max(1, span.to - span.from);
  /** @type {(part: Span, phase: string) => Child} */
  const bar = ({ from, to }, phase) => {
    const style = `--from:${(from - span.from) / seconds}; --length:${(to - from) / seconds}`;
    return h("i", { "data-phase": phase, style, title: duration(to - from) });
  };
  const rows = report.steps.map((step, position) => {
    const times = timeline[position];
    const hasBegun = times && (step.waitingSeconds > 0 || times.runningPeriods.length > 0);
    const bars = hasBegun && [
      bar(times.span, "Waiting"),
      times.runningPeriods.map((period) => bar(period.span, period.isWasted ? "Failed" : "Running")),
    ];
    const text = hasBegun
      ? `waited ${duration(step.waitingSeconds)}, ran ${duration(step.runningSeconds)}`
      : step.phase;
    const name = h("a", { href: hereWith({ step: step.name }) }, step.name);
    return h("li", {}, name, h("div.track", {}, bars), h("small", {}, text));
  });
  return h("ol.timeline", {}, rows);
}

/**
 * @param {Step} step
 * @param {number} liveTasks
 * @param {string[]} jobReceipt In a job of many steps, this has no line for the smaller ones.
 */
function stepCard(step, liveTasks, jobReceipt) {
  const isInJobReceipt = jobReceipt.some((line) => line === step.gpuReceipt || line.startsWith(`${step.name}: `));
  const ownReceipt = !isInJobReceipt && step.gpuReceipt;
  const hasRun = step.attempts.length > 0 || (step.array?.succeeded ?? 0) > 0;
  const logs = hasRun && h("a", { href: address(location.pathname, { tab: "logs", step: step.name }) }, "Show its log");
  return card(
    [step.name, phaseBadge(step.phase)],
    logs,
    h(
      "div.body",
      {},
      h("p", {}, step.reason && h("code.tag", {}, step.reason), step.message ?? "It waits for the steps before it."),
      ownReceipt && h("p", {}, ownReceipt),
      step.array && arrayBar(step.array, liveTasks),
      step.logTail && [h("h3", {}, "The end of its output"), h("pre.tail", {}, step.logTail)],
    ),
    step.outputs && [h("h3.inset", {}, "Outputs"), texts(step.outputs)],
    step.attempts.length > 0 && attempts(step),
    step.array?.values && values(step, step.array),
  );
}

/**
 * @param {StepArray} array
 * @param {number} running
 */
function arrayBar({ size, succeeded, failed, failedIndexes, skippedIndexes }, running) {
  /** @type {[string, number, string][]} */
  const parts = [
    ["Succeeded", succeeded, "succeeded"],
    ["Failed", failed, "failed"],
    ["Running", running, "under way"],
    ["Waiting", Math.max(0, size - succeeded - failed - running), "not run"],
  ];
  const present = parts.filter(([, count]) => count > 0);
  return [
    h(
      "div.array",
      {},
      present.map(([phase, count]) => h("i", { "data-phase": phase, style: `flex-grow:${count}` })),
    ),
    legend(present.map(([phase, count, word]) => [phase, `${number(count)} ${word}`])),
    failedIndexes && h("p.muted", {}, `Failed indexes: ${failedIndexes}`),
    skippedIndexes && h("p.muted", {}, `Skipped indexes: ${skippedIndexes}`),
  ];
}

/** @param {Record<string, string>} byName */
function texts(byName) {
  const rows = Object.entries(byName).map(([name, text]) => [h("dt", {}, name), h("dd", {}, h("pre", {}, text))]);
  return h("dl.texts", {}, rows);
}

/** @param {number} [mebibytes] */
function memory(mebibytes) {
  return mebibytes === undefined ? "–" : bytes(mebibytes * 2 ** 20);
}

/** @param {Attempt} task */
function utilization({ gpu, gpus, seconds }) {
  if (!gpu?.measuredSeconds) return "–";
  const measured = Math.ceil(gpu.measuredSeconds / Math.max(gpus, 1));
  return [
    `${gpu.meanUtilizationPercent}%`,
    gpu.neverUsed > 0 && h("small", {}, `${gpu.neverUsed} not used`),
    measured < seconds * ENOUGH_COVERAGE && h("small", {}, `measured for ${duration(measured)}`),
  ];
}

/** @param {GpuUse} [gpu] */
function gpuMemory(gpu) {
  if (gpu?.peakMemoryMiB === undefined) return "–";
  return [
    memory(gpu.peakMemoryMiB),
    gpu.totalMemoryMiB !== undefined && h("small", {}, `of ${memory(gpu.totalMemoryMiB)}`),
  ];
}

/** @param {Step} step */
function attempts({ name, attempts }) {
  /** @param {Attempt} task */
  const link = ({ attempt, index, group, launch }) => {
    const href = address(location.pathname, { tab: "logs", step: name, index, launch });
    const title = attempt === 0 ? "Preparation" : `Attempt ${attempt}`;
    return h("a.name", { href }, title, index !== undefined && `, ${group ?? "index"} ${index}`);
  };
  /** @param {Attempt} task */
  const place = ({ host, addresses = {} }) => {
    return [host, Object.entries(addresses).map(([port, at]) => h("small", {}, `${port}: ${at}`))];
  };
  const shown = attempts.slice(-MAX_ATTEMPTS);
  return [
    table(shown, (task) => String(task.launch), [
      { title: "Attempt", kind: "main", cell: link },
      { title: "Host", cell: place },
      { title: "GPUs", kind: "number", cell: (task) => task.gpus },
      ...(shown.some((task) => task.gpus > 0) ? GPU_COLUMNS : []),
      { title: "Peak memory", kind: "number", cell: (task) => memory(task.peakMemoryMiB) },
      { title: "Held", kind: "number", cell: (task) => duration(task.seconds) },
      { title: "Result", cell: (task) => task.reason + (task.exitCode ? ` (${task.exitCode})` : "") },
    ]),
    shown.length < attempts.length && h("p.more", {}, `These are the last ${shown.length} of ${attempts.length}.`),
  ];
}

/**
 * @param {Step} step
 * @param {StepArray} array
 */
function values({ name }, { values = [], size }) {
  /** @param {number} index */
  const link = (index) =>
    h("a.name", { href: address(location.pathname, { tab: "logs", step: name, index }) }, `Index ${index}`);
  return [
    table(values, (row) => String(row.index), [
      { title: "Index", kind: "main", cell: (row) => link(row.index) },
      { title: "Phase", cell: (row) => phaseBadge(row.phase) },
      { title: "Value", kind: "wide", cell: (row) => h("code", {}, row.value) },
    ]),
    values.length < size && h("p.more", {}, `These are ${values.length} of ${number(size)} values, failed ones first.`),
  ];
}
