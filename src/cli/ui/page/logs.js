// A task's output, as it is written. `gpujob ui` has already worked out the colours and the progress bars.

import { openSocket } from "./api.js";
import { h, update } from "./dom.js";
import { card, choice, describe, emptyState, entry } from "./parts.js";
import { chosen, chosenNumber, pin } from "./place.js";

const MAX_LINES = 10_000;
const RECONNECT_MILLISECONDS = 2000;
/** @type {[string, string][]} */
const STREAMS = [
  ["", "stdout and stderr"],
  ["stdout", "stdout"],
  ["stderr", "stderr"],
  ["mesos", "Mesos's own stderr"],
];

/**
 * @param {JobPage} job
 * @param {Step | undefined} step
 */
export function logsTab({ report, timeline, version }, step) {
  if (!step) return h("section.card", {}, emptyState("No output yet", "It shows here once a step starts."));
  const size = timeline[report.steps.indexOf(step)]?.size;
  const wantedIndex = chosen("index") ? chosenNumber("index") : firstIndex(step);
  const index = size ? wantedIndex : undefined;
  const attempts = step.attempts.filter((task) => (task.index ?? index) === index);
  /** @type {[string, string][]} */
  const launches = attempts.map((task) => [
    String(task.launch),
    `${task.attempt}: ${task.reason} (launch ${task.launch})`,
  ]);
  const controls = [
    choice(
      "Step",
      report.steps.map(({ name }) => [name, name]),
      step.name,
      (step) => ({ step, index: "", launch: "" }),
    ),
    size && entry("Index", { type: "number", min: 0, max: size - 1, value: index }, (index) => ({ index, launch: "" })),
    choice("Attempt", [["", "Latest"], ...launches], chosen("launch"), (launch) => ({ launch, step: step.name })),
    choice("Stream", STREAMS, chosen("stream"), (stream) => ({ stream })),
  ];
  pin({ step: step.name, index });
  const launch = chosen("launch") ? chosenNumber("launch") : undefined;
  const stream = chosen("stream") || "both";
  const attributes = {
    "data-key": JSON.stringify({ uid: version.uid, step: step.name, index, launch, stream }),
    "data-command": `gpujob logs -n ${report.namespace} ${report.name} ${step.name}${size ? ` --index ${index}` : ""}`,
    "data-latest": launch ?? attempts.at(-1)?.launch,
  };
  // Status forgets most indexes and ranks once they have ended, so any of them may have output.
  const hasBegun = step.attempts.length > 0 || step.runningSeconds > 0 || step.phase === "Succeeded";
  const nothing = emptyState("No output yet", step.message ?? "This step waits for those before it.");
  if (size && wantedIndex >= size) {
    const advice = `Indexes go from 0 to ${size - 1}. The overview shows the value of each, if they have values.`;
    return card("Output", h("div.controls", {}, controls), emptyState("There is no such index", advice));
  }
  return card("Output", h("div.controls", {}, controls), hasBegun ? h("task-log", attributes) : nothing);
}

/**
 * The index to show by default: one that has failed if there is any, since people come to read failures.
 * @param {Step} step
 */
function firstIndex({ array, attempts, phase }) {
  if (array) return Number.parseInt(array.failedIndexes, 10) || 0;
  return (phase === "Failed" ? attempts.at(-1)?.index : 0) ?? 0;
}

/** @param {Colour} colour */
function cssColour(colour) {
  return Array.isArray(colour) ? `rgb(${colour.join(" ")})` : `var(--terminal-${colour})`;
}

/** @param {TextSpan} span */
function drawSpan({ text, colour, background, inverse, ...effects }) {
  const ink = colour === undefined ? "var(--terminal-text)" : cssColour(colour);
  const paper = background === undefined ? "var(--terminal)" : cssColour(background);
  const classes = Object.keys(effects).join(" ");
  if (colour === undefined && background === undefined && !inverse && !classes) return text;
  const style = inverse ? `color:${paper}; background:${ink}` : `color:${ink}; background:${paper}`;
  return h("span", { class: classes, style }, text);
}

/** @param {TextSpan[]} spans */
function drawLine(spans) {
  return h("div", {}, spans.map(drawSpan));
}

class TaskLog extends HTMLElement {
  static observedAttributes = ["data-latest"];
  #status = h("p.status", { role: "status" });
  #gap = h("p.gap");
  #finished = h("div");
  #open = h("div");
  #terminal = h(
    "div.terminal",
    { tabindex: 0, role: "region", "aria-label": "Output" },
    this.#gap,
    this.#finished,
    this.#open,
  );
  /** @type {WebSocket | undefined} */
  #socket;
  #isLive = true;
  #isNewSocket = true;
  /** @type {number | undefined} */
  #launch;

  connectedCallback() {
    this.append(this.#terminal, this.#status);
    update(this.#status, "Reading…");
    this.#connect();
  }

  disconnectedCallback() {
    this.#socket?.close();
  }

  /** Goes on to the next attempt when there is one. */
  attributeChangedCallback() {
    if (this.#launch === undefined || Number(this.dataset.latest ?? 0) <= this.#launch) return;
    for (const part of [this.#gap, this.#finished, this.#open]) part.replaceChildren();
    this.#connect();
  }

  #connect() {
    if (!this.isConnected) return;
    this.#socket?.close();
    this.#launch = undefined;
    this.#isLive = true;
    this.#isNewSocket = true;
    const socket = openSocket(`${location.pathname}/log`, JSON.parse(this.dataset.key ?? ""));
    this.#socket = socket;
    socket.onmessage = (message) => this.#show(JSON.parse(message.data));
    socket.onclose = () => {
      if (!this.#isLive || socket !== this.#socket) return;
      update(this.#status, "The connection to gpujob ui is lost. Still trying.");
      setTimeout(() => this.#connect(), RECONNECT_MILLISECONDS);
    };
  }

  /** @param {LogReport} report */
  #show({ task, lines, problem, isLive, lacksStderr }) {
    this.#launch = task?.launch;
    this.#isLive = isLive;
    if (lines) this.#draw(lines);
    const isEmpty = !this.#finished.hasChildNodes() && !this.#open.hasChildNodes();
    const state = isLive ? "following" : "ended";
    const hint = isEmpty && (isLive ? " · no output yet" : " · no output here; try Mesos's own stderr");
    const usual = task && [
      `Attempt ${task.attempt} on ${task.host} · ${state}`,
      hint,
      lacksStderr && " · stdout only, as for every image's entrypoint",
    ];
    this.#status.classList.toggle("trouble", problem !== null);
    update(this.#status, problem ? `${problem.message}. ${describe(problem).advice}` : usual);
  }

  /** @param {LogLines} lines */
  #draw({ finished, skipped, open }) {
    const terminal = this.#terminal;
    const wasAtEnd = terminal.scrollHeight - terminal.scrollTop - terminal.clientHeight < 24;
    if (skipped || this.#isNewSocket) this.#finished.replaceChildren();
    this.#isNewSocket = false;
    this.#finished.append(...finished.map(drawLine));
    const excess = this.#finished.childElementCount - MAX_LINES;
    for (let removed = 0; removed < excess; removed += 1) this.#finished.firstChild?.remove();
    if (skipped || excess > 0)
      update(this.#gap, `Earlier lines are not shown. For all of them: ${this.dataset.command}`);
    update(this.#open, open.map(drawLine));
    if (wasAtEnd) terminal.scrollTop = terminal.scrollHeight;
  }
}

customElements.define("task-log", TaskLog);
