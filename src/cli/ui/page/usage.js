// GPU-hours by namespace: a column for each day, and the held and idle totals beside them.

import { h } from "./dom.js";
import { hours } from "./format.js";
import { card, emptyState } from "./parts.js";

/** The style sheet has this many colours for namespaces, and the rest share one. */
const COLOURS = 7;
const DAY_MILLISECONDS = 86_400_000;
const OTHERS = "All others";

/** @param {Usage} usage */
function byUse({ namespaces }) {
  return Object.entries(namespaces).sort(([, one], [, other]) => other - one);
}

/**
 * The heaviest users get a colour each. Colours go by name, so that they stay when the ranking changes.
 * @param {Usage} usage
 * @param {string[]} present Namespaces that hold GPUs now, and may not have been counted yet.
 * @returns {(namespace: string) => string}
 */
export function namespaceColours(usage, present) {
  const names = [...new Set([...byUse(usage).map(([name]) => name), ...present])].slice(0, COLOURS).sort();
  return (namespace) => (names.includes(namespace) ? `var(--series-${names.indexOf(namespace)})` : "var(--other)");
}

/**
 * @param {Usage} usage
 * @param {number} dayCount
 * @param {(namespace: string) => string} colourOf
 */
export function usageCard(usage, dayCount, colourOf) {
  const title = "GPU-hours by namespace";
  if (usage.rows.length === 0) {
    return card(title, "", emptyState("No use has been counted", "It shows within a minute of a task with GPUs."));
  }
  const totals = byUse(usage).slice(0, COLOURS);
  const named = totals.map(([name]) => name);
  const remainder = byUse(usage)
    .slice(COLOURS)
    .reduce((sum, [, used]) => sum + used, 0);
  if (remainder > 0) totals.push([OTHERS, remainder]);

  const highest = Math.max(...Object.values(usage.days));
  const rowsByDay = Map.groupBy(usage.rows, (row) => row.day);
  const days = Array.from({ length: dayCount }, (_, offset) => {
    return new Date(Date.parse(usage.since) + offset * DAY_MILLISECONDS).toISOString().slice(0, 10);
  });
  const columns = days.map((day) => {
    const byName = Map.groupBy(rowsByDay.get(day) ?? [], (row) =>
      named.includes(row.namespace) ? row.namespace : OTHERS,
    );
    const pieces = totals.map(([name]) => {
      const used = (byName.get(name) ?? []).reduce((sum, row) => sum + row.gpuSeconds / 3600, 0);
      const style = `height:${(100 * used) / highest}%; --colour:${colourOf(name)}`;
      return used > 0 && h("i", { style, title: `${day}, ${name}: ${hours(used)} GPU-hours` });
    });
    return h("div", {}, pieces);
  });
  const chart = h(
    "figure",
    {},
    h("small", {}, `${hours(highest)} a day`),
    h("div.columns", { role: "img", "aria-label": `GPU-hours on each day, up to ${hours(highest)}` }, columns),
    h("figcaption", {}, h("small", {}, days[0]), h("small", {}, `${days.at(-1)} (UTC)`)),
  );
  const idleByName = Map.groupBy(Object.entries(usage.idle.namespaces), ([name]) =>
    named.includes(name) ? name : OTHERS,
  );
  const list = totals.map(([name, used]) => {
    const idle = idleByName.get(name)?.reduce((sum, [, part]) => sum + part, 0);
    const label = h("span", {}, name, idle !== undefined && h("small", {}, ` ${hours(idle)} idle`));
    return h("li", { style: `--colour:${colourOf(name)}` }, label, h("b", {}, hours(used)));
  });
  const idleTotal =
    usage.idle.gpuHours === null
      ? "No idle time was measured."
      : `At least ${hours(usage.idle.gpuHours)} GPU-hours were idle.`;
  return card(
    title,
    `${hours(usage.gpuHours)} in ${dayCount} days`,
    h("div.usage", {}, chart, h("ul.holders", {}, list)),
    h("p.more", {}, `${idleTotal} Time that was not measured never counts as idle.`),
  );
}
