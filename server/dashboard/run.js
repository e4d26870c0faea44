// The pages of one run.

import { heatMap, lineChart } from "./charts.js";
import { axisName, curveControls, lineOf, trunksOf, withSeries } from "./curves.js";
import { address, amount, card, get, html, linkWith, number, state, sweepLink, table } from "./dom.js";
import { explainTab, samplesTab, stepLink } from "./explain.js";

const CHARTS = [
  ["loss", "Loss", ["loss", "val_loss", "val_loss_ema"]],
  ["rates", "Learning rates", ["lr_muon", "lr_adamw"]],
  ["norm", "Gradient norm", ["grad_norm"]],
  ["speed", "Tokens per second", ["tokens_per_second"]],
  ["mfu", "Model FLOPs utilization", ["mfu"]],
  ["time", "Milliseconds per step", ["step_ms", "optimizer_ms"]],
  ["logit", "Largest attention logit", ["max_attention_logit"]],
  ["aux", "Balancing loss", ["aux_loss"]],
];

const countsSamples = (run) => ["python", "exported"].includes(run.job?.model.type);

// The loss, then each scalar that the runs' tasks logged, beside its validation twins, then the rest.
export function chartsOf(runs) {
  const all = new Set(runs.flatMap((run) => Object.keys(run.scalars)));
  const isOfAverage = (name) => /^val_.*_ema$/.test(name) && all.has(name.replace(/_ema$/, "")) && !all.has(name.replace(/^val_/, ""));
  const logged = new Set([...all].filter((name) => !isOfAverage(name)).map((name) => name.replace(/^val_/, "")));
  const twinsOf = (name) => [name, `val_${name}`, ...[`val_${name}_ema`].filter(isOfAverage)];
  const rest = CHARTS.slice(1).map(([key, title, metrics]) =>
    [key, key === "speed" && runs.every(countsSamples) ? "Samples per second" : title, metrics]);
  return [CHARTS[0], ...[...logged].sort().map((name) => [`scalar-${name}`, name, twinsOf(name)]), ...rest];
}

const MEASURES = {
  update_ratio: "Update / weight", gradient_rms: "Gradient RMS", update_rms: "Update RMS", weight_rms: "Weight RMS",
  effective_lr: "Effective rate", magma_damping: "Magma damping",
  min_singular_value: "Least singular value", max_singular_value: "Greatest singular value",
  expert_load: "Busiest expert / mean", idle_experts: "Idle experts",
};

export const settingsOf = (block, prefix = "") =>
  Object.entries(block).flatMap(([key, value]) =>
    value?.constructor === Object ? settingsOf(value, `${prefix}${key}.`) : [[prefix + key, typeof value === "string" ? value : JSON.stringify(value)]]);

async function charts(run) {
  const own = await withSeries(run);
  const linesOf = (names) => [...trunksOf(own, names[0]), ...names.map((name) => lineOf(own, name, name))];
  const explain = (step, owner) => location.assign(stepLink(owner, Math.max(step, (owner.forked_from?.step ?? 0) + 1)));
  return [curveControls(), html("div", { class: "charts" }, chartsOf([run]).map(([key, title, names]) =>
    lineChart(key, title, linesOf(names), axisName(), key === "loss" && explain)))];
}

async function parameters(run) {
  const rows = await get(`runs/${run.id}/parameters`);
  const chosen = address().options.get("measure") ?? "update_ratio";
  const offered = Object.entries(MEASURES).filter(([field]) => rows.some((row) => row[field] != null));
  return card(null,
    html("nav", {}, offered.map(([field, title]) => html("a", { href: linkWith("measure", field), "aria-current": field === chosen }, title))),
    chosen.endsWith("singular_value") && html("p", { class: "faint" }, "Of the orthogonalized update. Its healthy band is about 0.7 to 1.2; a low least value means a gradient of low rank."),
    chosen === "idle_experts" && !rows.some((row) => row.idle_experts > 0) ? html("p", {}, "Every expert had tokens at each measured step.") : heatMap(rows, chosen));
}

async function plan(run) {
  const { ranks, parameters } = await get(`runs/${run.id}/plan`);
  const matrices = (own) => own.matrices.map((m) => `${m.count} × [${m.rows}, ${m.cols}], scale ${number(m.scale)}, ${m.method}`).join("; ");
  return [
    card("Shards", table(["Rank", "Host", "Predicted memory", "State", "Lanes", "Matrices", "Newton-Schulz per step", "Sent per step", "Of that, to other hosts"],
      ranks.map((r) => [r.rank, r.host ?? 0, amount(r.memory_bytes, "B"), amount(r.state_bytes, "B"), r.lanes, r.matrices, amount(r.newton_schulz_flops, "FLOP"), amount(r.sent_bytes, "B"), amount(r.sent_between_hosts_bytes ?? 0, "B")]))),
    card("Routes", table(["Parameter", "Shape", "Route", "Reason", "Matrices"],
      parameters.map((p) => [p.name, p.shape.join(" × "), p.route, p.reason, matrices(p)]))),
  ];
}

async function history(run) {
  const workers = run.workers.length > 0 ? run.workers : run.last_workers;
  return [
    card("Checkpoints", table(["Step", run.best?.metric ?? "val_loss", "Fingerprint", "Problem"],
      run.checkpoints.map((c) => [c.step, `${number(c.score)}${c.is_best ? ", the best" : ""}`, c.fingerprint, c.problem]))),
    run.backups.length > 0 && card("Backups", table(["Place", "Newest step that is safe there", "Problem"],
      run.backups.map((b) => [b.url, b.step ?? "none", b.problem]))),
    run.trackers.length > 0 && card("Trackers", table(["Tracker", "Place", "Sent up to step", "Problem"],
      run.trackers.map((t) => [t.name, t.url, t.step, t.problem]))),
    card("Workers", table(["Rank", "Host", "Pid", "State", "Peak memory", "Peak GPU memory"],
      workers.map((w) => [w.rank, w.host, w.pid, amount(w.state_bytes, "B"), amount(w.peak_memory_bytes, "B"), w.peak_gpu_memory_bytes ? amount(w.peak_gpu_memory_bytes, "B") : "none"]))),
    card("End of the log", html("pre", {}, await get(`runs/${run.id}/log`))),
  ];
}

const PAGES = {
  charts: ["Charts", charts],
  explain: ["Explain", explainTab],
  samples: ["Samples", samplesTab],
  parameters: ["Parameters", parameters],
  plan: ["Routes and shards", plan],
  history: ["Checkpoints and log", history],
  job: ["Job", (run) => card(null, table(["Key", "Value"], settingsOf(run.job)))],
};

export async function runPage(id, page = "charts") {
  const run = await get(`runs/${encodeURIComponent(id)}`);
  const figures = {
    step: `${run.step} / ${run.steps}`, loss: number(run.loss), val_loss: number(run.val_loss),
    ...(run.best && { [`best ${run.best.metric}`]: `${number(run.best.score)} at step ${run.best.step}` }),
    lr_muon: number(run.lr_muon, 3), lr_adamw: number(run.lr_adamw, 3),
    [countsSamples(run) ? "samples/s" : "tokens/s"]: number(run.tokens_per_second, 3), restarts: run.restarts,
  };
  return [
    html("h1", {}, run.name),
    html("div", {}, state(run), html("span", { class: "faint" }, ` · ${run.id} ${run.waiting_reason}`),
      run.sweep && [" · ", sweepLink(run.sweep.id)],
      run.forked_from?.run && [" · ", html("a", { href: `#/run/${run.forked_from.run}` }, `forked from ${run.forked_from.run} at step ${run.forked_from.step}`)]),
    html("div", { class: "figures" }, Object.entries(figures).map(([name, value]) => html("div", {}, html("span", { class: "faint" }, name), html("b", {}, value)))),
    run.error !== "" && html("p", { class: "error" }, run.error),
    run.traceback !== "" && html("pre", {}, run.traceback),
    run.warnings.map((warning) => html("p", { class: "warning" }, `⚠ ${warning}`)),
    html("nav", {}, Object.entries(PAGES).map(([key, [title]]) => html("a", { href: `#/run/${run.id}/${key}`, "aria-current": key === page }, title))),
    await (PAGES[page] ?? PAGES.charts)[1](run),
  ];
}
