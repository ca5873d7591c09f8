// A task's output, as it is written. `gpujob ui` has already worked out the colours and the progress bars.

import { openSocket } from "./api.js";
import { h, update } from "./dom.js";
import { card, choice, describe, emptyState, entry } from "./parts.js";
import { chosen, chosenNumber } from "./place.js";

const MAX_LINES = 10_000;
const RECONNECT_MILLISECONDS = 2000;
/** @type {[string, string][]} */
const STREAMS = [
  ["", "stdout and stderr"],
  ["stdout", "stdout"],
  ["stderr", "stderr, with Mesos's notes"],
];

/**
 * @param {JobPage} job
 * @param {Step | undefined} step
 */
export function logsTab({ report, timeline, version }, step) {
  if (!step) return h("section.card", {}, emptyState("No output yet", h("p", {}, "It shows here once a step starts.")));
  const size = timeline[report.steps.indexOf(step)]?.size;
  const index = chosen("index") ? chosenNumber("index") : firstIndex(step);
  const attempts = step.attempts.filter((task) => (task.index ?? index) === index);
  /** @type {[string, string][]} */
  const launches = attempts.map((task) => [String(task.launch), `${task.attempt}: ${task.reason}`]);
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
  // Status forgets an index that has succeeded, so then `gpujob ui` has to look for its launch.
  const isForgotten = step.array && step.array.succeeded > 0 && !isStillOpen(attempts.at(-1), step);
  const launch = chosen("launch") ? chosenNumber("launch") : isForgotten ? undefined : attempts.at(-1)?.launch;
  const query = JSON.stringify({
    uid: version.uid,
    step: step.name,
    index,
    launch,
    stream: chosen("stream") || "both",
  });
  const command = `gpujob logs -n ${report.namespace} ${report.name} ${step.name}${size ? ` --index ${index}` : ""}`;
  const content =
    launch === undefined && !isForgotten
      ? emptyState("No output yet", h("p", {}, step.message ?? "This step waits for those before it."))
      : h("task-log", { "data-key": query, "data-command": command });
  return card("Output", h("div.controls", {}, controls), content);
}

/**
 * That of a failure, if there is one, since that is what people come to read.
 * @param {Step} step
 */
function firstIndex({ array, attempts, phase }) {
  if (array) return Number.parseInt(array.failedIndexes, 10) || 0;
  return (phase === "Failed" ? attempts.at(-1)?.index : 0) ?? 0;
}

/**
 * @param {Attempt | undefined} task
 * @param {Step} step
 */
function isStillOpen(task, { phase }) {
  return phase !== "Succeeded" && ["Launching", "Running", "Unreachable"].includes(task?.reason ?? "");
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

  connectedCallback() {
    this.append(this.#terminal, this.#status);
    update(this.#status, "Reading…");
    this.#connect();
  }

  disconnectedCallback() {
    this.#socket?.close();
  }

  #connect() {
    if (!this.isConnected) return;
    this.#isNewSocket = true;
    this.#socket = openSocket(`${location.pathname}/log`, JSON.parse(this.dataset.key ?? ""));
    this.#socket.onmessage = (message) => this.#show(JSON.parse(message.data));
    this.#socket.onclose = () => {
      if (!this.#isLive) return;
      update(this.#status, "The connection to gpujob ui is lost. Still trying.");
      setTimeout(() => this.#connect(), RECONNECT_MILLISECONDS);
    };
  }

  /** @param {LogReport} report */
  #show({ task, lines, problem, isLive }) {
    this.#isLive = isLive;
    if (lines) this.#draw(lines);
    const isEmpty = !this.#finished.hasChildNodes() && !this.#open.hasChildNodes();
    const state = isLive ? "following" : "ended";
    const hint = isEmpty && (isLive ? " · no output yet" : " · no output; if it never started, stderr may say why");
    const usual = task && [`Attempt ${task.attempt} on ${task.host} · ${state}`, hint];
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
