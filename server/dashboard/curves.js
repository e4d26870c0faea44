// Turns runs' metrics into the lines of a chart, on the axis and with the smoothing that the address holds.

import { address, choice, get, html } from "./dom.js";

const AXES = { step: "Steps", tokens: "Tokens", seconds: "Training time" };
const SMOOTHING = { 0: "None", 0.6: "Light", 0.9: "Medium", 0.98: "Heavy" };
const MOST_ANCESTORS = 8;

export const curveControls = () =>
  html("div", { class: "row controls" },
    html("nav", {}, html("span", { class: "faint" }, "Axis"), choice("axis", AXES)),
    html("nav", {}, html("span", { class: "faint" }, "Smoothing"), choice("smoothing", SMOOTHING)));

export function axisName() {
  const axis = address().options.get("axis");
  return Object.hasOwn(AXES, axis) ? axis : "step";
}

// A run with its series, and as `parent` the same for the run that it was forked from, unless that has been deleted.
export async function withSeries(run, depth = 0) {
  const series = await get(`runs/${run.id}/series`);
  const from = depth < MOST_ANCESTORS && run.forked_from?.run;
  const parent = from ? await get(`runs/${from}`).catch(() => null) : null;
  return { run, series, parent: parent && (await withSeries(parent, depth + 1)) };
}

function interpolated(points, step) {
  const after = points.findIndex(([own]) => own >= step);
  if (after <= 0) return points.at(after)[1];
  const [[from, low], [to, high]] = [points[after - 1], points[after]];
  return low + ((high - low) * (step - from)) / (to - from);
}

// Where a step lies on the axis. A fork goes on from its parent's tokens and time.
function place(own, step) {
  if (axisName() === "step") return step;
  const start = own.run.forked_from?.step ?? 0;
  const before = own.parent ? place(own.parent, Math.min(step, start)) : 0;
  return before + interpolated([[start, 0], ...(own.series[`@${axisName()}`] ?? [])], step);
}

// A moving average that is divided by its weight so far, so that it does not start from 0.
function smoothed(points, decay) {
  let [sum, weight] = [0, 0];
  return points.map(([at, value]) => {
    [sum, weight] = [decay * sum + value, decay * weight + 1];
    return [at, sum / weight];
  });
}

// The points of a metric from step 0 on, through the run's ancestors.
function lineage(own, metric) {
  const start = own.run.forked_from?.step ?? 0;
  const earlier = own.parent ? lineage(own.parent, metric).filter(([step]) => step <= start) : [];
  return [...earlier, ...(Object.hasOwn(own.series, metric) ? own.series[metric] : [])];
}

// A fork's line starts at the last point that it shares with its parent.
export function lineOf(own, metric, name) {
  if (!Object.hasOwn(own.series, metric)) return { name };
  const raw = lineage(own, metric);
  const decay = Number(address().options.get("smoothing"));
  // Rates are exact, and validation points are few.
  const smooths = decay > 0 && decay < 1 && !/^(lr|val)_/.test(metric);
  const first = Math.max(0, raw.length - own.series[metric].length - 1);
  const placed = (points) => points.slice(first).map(([step, value]) => [place(own, step), value, step, own.run]);
  return { name, points: placed(smooths ? smoothed(raw, decay) : raw), raw: smooths ? placed(raw) : null };
}

// The ancestors' whole lines, from which the run's branches off.
export function trunksOf(own, metric) {
  if (!own.parent) return [];
  return [...trunksOf(own.parent, metric), { ...lineOf(own.parent, metric, `${metric} of ${own.parent.run.name}`), raw: null, isTrunk: true }];
}
