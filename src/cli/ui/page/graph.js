// Draws a job's steps from left to right, each after those that it needs.

import { h, svg } from "./dom.js";
import { phaseMark } from "./parts.js";
import { hereWith } from "./place.js";

const WIDTH = 156;
const HEIGHT = 52;
const COLUMN = WIDTH + 44;
const ROW = HEIGHT + 14;

/** @typedef {{column: number, row: number}} Spot */

/**
 * Gives each step a spot. A line that passes a column gets a spot in it too, so that it never runs behind a step.
 * @param {Step[]} steps
 */
function layOut(steps) {
  /** @type {Set<number>[]} */
  const takenRows = [];
  /** @type {(column: number, wantedRow: number) => Spot} */
  const take = (column, wantedRow) => {
    const taken = takenRows[column] ?? new Set();
    takenRows[column] = taken;
    let row = wantedRow;
    while (taken.has(row)) row += 1;
    taken.add(row);
    return { column, row };
  };
  /** @type {Map<string, Spot[]>} The step's own spot, and then those of the line that leaves it. */
  const trails = new Map();
  /** @type {Spot[][]} */
  const lines = [];
  const spots = steps.map((step, position) => {
    const needs = step.needs ?? steps.slice(Math.max(0, position - 1), position).map((before) => before.name);
    const sources = needs.map((name) => trails.get(name) ?? []);
    const column = Math.max(0, ...sources.map((trail) => (trail[0]?.column ?? 0) + 1));
    const arrivals = sources.map((trail) => {
      for (let last = trail.at(-1); last && last.column < column - 1; last = trail.at(-1)) {
        trail.push(take(last.column + 1, last.row));
      }
      return trail.filter((spot) => spot.column < column);
    });
    const rows = arrivals.map((trail) => trail.at(-1)?.row ?? 0);
    const spot = take(column, rows.length > 0 ? Math.min(...rows) : 0);
    lines.push(...arrivals.map((trail) => [...trail, spot]));
    trails.set(step.name, [spot]);
    return spot;
  });
  return { spots, lines, columns: takenRows.length, rows: Math.max(...takenRows.flatMap((taken) => [...taken])) + 1 };
}

/** @param {Spot[]} line */
function pathOf(line) {
  const parts = line.map(({ column, row }, position) => {
    const x = column * COLUMN;
    const y = row * ROW + HEIGHT / 2;
    const before = line[position - 1];
    if (!before) return `M${x + WIDTH} ${y}`;
    const bend = x - (COLUMN - WIDTH) / 2;
    const curve = `C${bend} ${before.row * ROW + HEIGHT / 2} ${bend} ${y} ${x} ${y}`;
    return position < line.length - 1 ? `${curve} h${WIDTH}` : curve;
  });
  return parts.join(" ");
}

/**
 * @param {Step[]} steps
 * @param {Step} shown
 */
export function graph(steps, shown) {
  const { spots, lines, columns, rows } = layOut(steps);
  const width = (columns - 1) * COLUMN + WIDTH;
  const height = (rows - 1) * ROW + HEIGHT;
  const boxes = steps.map((step, position) => {
    const { column = 0, row = 0 } = spots[position] ?? {};
    const attributes = {
      href: hereWith({ step: step.name }),
      title: step.name,
      style: `left:${column * COLUMN}px; top:${row * ROW}px; width:${WIDTH}px; height:${HEIGHT}px`,
      "data-phase": step.phase,
      "aria-current": step === shown && "true",
    };
    const count = step.array ? ` · ${step.array.succeeded}/${step.array.size}` : "";
    return h("a.step", attributes, phaseMark(step.phase), h("b", {}, step.name), h("small", {}, step.phase + count));
  });
  const drawing = svg("svg", { width, height, "aria-hidden": "true" }, svg("path", { d: lines.map(pathOf).join(" ") }));
  return h("div.graph", {}, h("div", { style: `width:${width}px; height:${height}px` }, drawing, boxes));
}
