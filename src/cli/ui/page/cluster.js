// The agents and their GPUs, the queue, and past use.

import { request } from "./api.js";
import { h } from "./dom.js";
import { counted, duration, moment, number } from "./format.js";
import { card, emptyState, figures, table } from "./parts.js";
import { address, chosen, hereWith, jobPath } from "./place.js";
import { namespaceColours, usageCard } from "./usage.js";

const FIRST_AGENTS = 24;
const MAX_SQUARES = 64;
/** @type {Record<string, string>} */
const NO_ESTIMATE = {
  CannotStart: "never, with these agents and quotas",
  NoTimeLimit: "unknown: a task in its way has no time limit",
  TooFarBack: "unknown: too far back in the queue",
  ClusterNotSeen: "unknown: the whole cluster cannot be seen",
};

/** @typedef {(namespace: string) => string} ColourOf */

/** @type {View} */
export const clusterView = {
  title: "Cluster",
  async load() {
    /** @type {ClusterPage} */
    const cluster = await request(address("/cluster", { namespace: chosen("namespace") }));
    return () => draw(cluster);
  },
};

/** @param {ClusterPage} cluster */
function draw(cluster) {
  const { agents, queue, onlyNamespace, problems } = cluster;
  const colourOf = namespaceColours(
    cluster.usage,
    queue.running.map((step) => step.namespace),
  );
  /** @param {"total" | "held" | "free"} field */
  const sum = (field) => (agents ? number(agents.reduce((total, agent) => total + agent[field], 0)) : "–");
  const notes = onlyNamespace ? [`Only the jobs of namespace ${onlyNamespace} may be listed.`, ...problems] : problems;
  return [
    h(
      "div.heading",
      {},
      h("h1", {}, "Cluster"),
      figures([
        ["GPUs", sum("total")],
        ["Held", sum("held")],
        ["Free", sum("free")],
        ["Steps waiting", number(cluster.waitingSteps)],
      ]),
    ),
    h(
      "div.stack",
      {},
      notes.length > 0 &&
        h(
          "ul.notes",
          {},
          notes.map((note) => h("li", {}, note)),
        ),
      agentsCard(agents, colourOf),
      card(
        "Waiting",
        "Starts assume that every task uses its whole time limit",
        waiting(queue.waiting, cluster.waitingSteps),
      ),
      card("Running", "", running(queue.running, cluster.runningSteps)),
      usageCard(cluster.usage, cluster.usageDays, colourOf),
    ),
  ];
}

/** @param {StepName} name */
function stepLink({ namespace, job, step }) {
  return h("a.name", { href: address(jobPath(namespace, job), { step }) }, job);
}

/** @param {StepName} name */
function stepCell(name) {
  return [stepLink(name), h("small", {}, `${name.namespace} · ${name.step}`)];
}

/** @param {StepName} name */
function keyOf({ namespace, job, step }) {
  return `${namespace}/${job}/${step}`;
}

/**
 * @param {AgentCard[] | null} agents
 * @param {ColourOf} colourOf
 */
function agentsCard(agents, colourOf) {
  if (!agents) {
    const advice =
      "Agents are listed by the Mesos master. Start gpujob ui with --mesos-master, where that can be reached.";
    return card("Agents", "", emptyState("The agents cannot be seen", advice));
  }
  if (agents.length === 0) {
    return card("Agents", "", emptyState("No agent has a GPU", "The command gpujob doctor checks the agents."));
  }
  const shown = chosen("agents") === "all" ? agents : agents.slice(0, FIRST_AGENTS);
  const all =
    shown.length < agents.length && h("a", { href: hereWith({ agents: "all" }) }, `Show all ${number(agents.length)}`);
  return card(
    "Agents",
    all,
    h(
      "ul.agents",
      {},
      shown.map((agent) => agentTile(agent, colourOf)),
    ),
  );
}

/**
 * @param {AgentCard} agent
 * @param {ColourOf} colourOf
 */
function agentTile(agent, colourOf) {
  const { address, model, total, held, free, holders, reservedFor, takesWork } = agent;
  const heldByOthers = held - holders.reduce((sum, holder) => sum + holder.gpus, 0);
  const users = holders.map((holder) => ({
    gpus: holder.gpus,
    style: `--colour:${colourOf(holder.namespace)}`,
    text: [stepLink(holder), h("small", {}, holder.namespace)],
  }));
  if (heldByOthers > 0)
    users.push({ gpus: heldByOthers, style: "--colour:var(--other)", text: [h("span", {}, "Other work")] });
  /** @type {(count: number, square: () => Child) => Child[]} */
  const repeat = (count, square) => Array.from({ length: Math.min(count, MAX_SQUARES) }, square);
  const taken = users.flatMap(({ gpus, style }) => repeat(gpus, () => h("i.held", { style })));
  const squares = [...taken, ...repeat(total - taken.length, () => h(free > 0 ? "i" : "i.closed"))];
  return h(
    "li",
    { "data-key": address },
    h("header", {}, h("b", {}, address), h("small", {}, model === "unknown" ? "model unknown" : model)),
    h("div.gpus", { role: "img", "aria-label": `${held} of ${counted(total, "GPU")} held` }, squares),
    h(
      "ul.holders",
      {},
      users.map(({ gpus, style, text }) => h("li", { style }, text, h("b", {}, gpus))),
    ),
    users.length === 0 && free > 0 && h("p.muted", {}, `${counted(free, "GPU")} free`),
    reservedFor && h("p.flag", { "data-phase": "Pending" }, "Reserved for ", stepLink(reservedFor)),
    quarantineFlag(agent),
    !takesWork && h("p.flag", { "data-phase": "Suspended" }, "Takes no work: cordoned, drained or away"),
  );
}

/** @param {AgentCard} agent */
function quarantineFlag({ quarantinedUntil, quarantinedFor, quarantineCause }) {
  if (!quarantinedUntil) return null;
  const whom = quarantinedFor ? ` for ${quarantinedFor.join(", ")}` : "";
  const text = `Quarantined until ${moment(quarantinedUntil)}${whom}: ${quarantineCause}`;
  return h("p.flag", { "data-phase": "Failed" }, text);
}

/** @param {QueuedStep} step */
function expectedStart({ expectedStart, noEstimate }) {
  if (!expectedStart) return noEstimate ? NO_ESTIMATE[noEstimate] : "it waits for something other than room";
  const seconds = (Date.parse(expectedStart) - Date.now()) / 1000;
  return seconds < 5 ? "now" : `in ${duration(seconds)}`;
}

/**
 * @param {number} shown
 * @param {number} all
 */
function rest(shown, all) {
  return shown < all && h("p.more", {}, `These are the first ${shown} of ${number(all)}. gpujob queue lists them all.`);
}

/**
 * @param {QueuedStep[]} steps
 * @param {number} all
 */
function waiting(steps, all) {
  if (all === 0) return h("p.body.muted", {}, "Nothing waits.");
  const rows = table(steps, keyOf, [
    { title: "Job", kind: "main", cell: stepCell },
    { title: "Place", kind: "number", cell: (step) => step.place ?? "–" },
    { title: "GPUs", kind: "number", cell: (step) => step.gpus },
    { title: "For", kind: "number", cell: (step) => duration(step.seconds) },
    { title: "Reason", cell: (step) => [h("code.tag", {}, step.reason), step.urgent && h("code.tag", {}, "urgent")] },
    { title: "Starts", cell: expectedStart },
  ]);
  return [rows, rest(steps.length, all)];
}

/**
 * @param {RunningStep[]} steps
 * @param {number} all
 */
function running(steps, all) {
  if (all === 0) return h("p.body.muted", {}, "Nothing runs.");
  /** @param {RunningStep} step */
  const timeLeft = ({ secondsLeft, stopping, preemptible }) => [
    stopping ? "stopping" : secondsLeft === null ? "no limit" : duration(secondsLeft),
    preemptible && h("small", {}, "preemptible"),
  ];
  const rows = table(steps, keyOf, [
    { title: "Job", kind: "main", cell: stepCell },
    { title: "GPUs", kind: "number", cell: (step) => step.gpus },
    { title: "For", kind: "number", cell: (step) => duration(step.seconds) },
    { title: "Time left", kind: "number", cell: timeLeft },
    { title: "On", cell: ({ hosts }) => (hosts.length > 3 ? counted(hosts.length, "agent") : hosts.join(", ")) },
  ]);
  return [rows, rest(steps.length, all)];
}
