import { lineChart } from "./charts.js";
import { address, card, get, html, linkWith, number, state, table } from "./dom.js";
import { chartsOf, runPage, settingsOf } from "./run.js";

const REFRESH_MS = 1500;

async function listPage() {
  const { runs, next_page_token } = await get("runs");
  const chosen = address().options.get("chosen")?.split(",") ?? [];
  function toggle(id) {
    const now = chosen.includes(id) ? chosen.filter((other) => other !== id) : [...chosen, id];
    location.replace(linkWith("chosen", now.join(",") || null));
  }
  const name = (run) => html("a", { href: `#/run/${run.id}` }, run.name || run.id);
  const queue = runs.filter((run) => run.state === "queued").reverse().sort((a, b) => b.priority - a.priority);
  return [
    html("div", { class: "row" }, html("h1", {}, "Runs"),
      chosen.length > 1 ? html("a", { href: `#/compare/${chosen}` }, `Compare ${chosen.length} runs`) : html("span", { class: "faint" }, "Tick runs to compare them")),
    queue.length > 0 && card("Queue", table(["Run", "Priority", "Why it waits"], queue.map((run) => [name(run), run.priority, run.waiting_reason]))),
    card(null, runs.length === 0 ? "There are none yet. Start one with muonctl submit." : table(
      ["", "Run", "State", "Step", "Loss", "val_loss", "lr_muon", "lr_adamw", "Warnings", "Id", "Created"],
      runs.map((run) => [
        html("input", { type: "checkbox", "aria-label": `compare ${run.id}`, checked: chosen.includes(run.id), change: () => toggle(run.id) }),
        name(run), state(run), [html("progress", { max: run.steps, value: run.step }), `${run.step} / ${run.steps}`],
        number(run.loss), number(run.val_loss), number(run.lr_muon, 3), number(run.lr_adamw, 3),
        run.warnings.length > 0 && html("span", { class: "warning" }, `⚠ ${run.warnings.length}`),
        html("span", { class: "faint" }, run.id), new Date(run.created_at).toLocaleString(),
      ]))),
    next_page_token !== "" && html("p", { class: "faint" }, "These are the newest. muonctl list --all has the rest."),
  ];
}

async function comparePage(list) {
  const fetchAll = (part) => Promise.all(list.split(",").map((id) => get(`runs/${encodeURIComponent(id)}${part}`)));
  const [runs, series] = await Promise.all([fetchAll(""), fetchAll("/series")]);
  const label = (run) => `${run.name} ${run.id.slice(0, 4)}`;
  const settings = runs.map((run) => new Map(settingsOf(run.job)));
  const keys = [...new Set(settings.flatMap((own) => [...own.keys()]))];
  const differing = keys.map((key) => [key, ...settings.map((own) => own.get(key) ?? "–")]).filter((row) => new Set(row.slice(1)).size > 1);
  return [
    html("h1", {}, "Comparison"),
    html("div", { class: "charts" }, chartsOf(runs).flatMap(([, , names]) => names).map((metric) =>
      lineChart(metric, metric, runs.map((run, index) => ({ name: label(run), points: series[index][metric] }))))),
    card("Settings that differ", table(["Key", ...runs.map((run) => html("a", { href: `#/run/${run.id}` }, label(run)))], differing)),
  ];
}

let newest = 0;
let timer;
let shown;

async function show() {
  const turn = ++newest;
  clearTimeout(timer);
  const trouble = document.getElementById("trouble");
  try {
    const [view, ...rest] = address().path;
    const page = { run: runPage, compare: comparePage }[view] ?? listPage;
    const [{ slots }, content] = await Promise.all([get("status"), page(...rest)]);
    if (turn !== newest) return;
    trouble.hidden = true;
    document.getElementById("slots").textContent =
      `${slots.cpus_in_use} of ${slots.cpus} CPU slots` + (slots.gpus > 0 ? `, ${slots.gpus_in_use} of ${slots.gpus} GPUs` : "") + " in use";
    replaceIfChanged(html("main", {}, content));
  } catch (error) {
    if (turn !== newest) return;
    trouble.textContent = error instanceof TypeError ? "The daemon does not answer. Any muonctl command starts it." : error.message;
    trouble.hidden = false;
  }
  timer = setTimeout(show, REFRESH_MS);
}

// A page that stays the same keeps its selection and focus, and one that changes its scrolling.
function replaceIfChanged(main) {
  const old = document.querySelector("main");
  const now = `${location.hash} ${innerWidth} ${main.innerHTML}`;
  const isPointedAt = shown?.startsWith(`${location.hash} `) && old.querySelector("svg:hover");
  if (now === shown || isPointedAt) return;
  shown = now;
  const [top, lefts] = [scrollY, [...old.querySelectorAll(".card")].map((own) => own.scrollLeft)];
  old.replaceWith(main);
  main.querySelectorAll(".fitted").forEach((box) => box.draw());
  main.querySelectorAll(".card").forEach((own, index) => (own.scrollLeft = lefts[index] ?? 0));
  scrollTo(0, top);
}

// The token leaves the address bar, so that a copied link does not carry it.
const token = new URLSearchParams(location.search).get("token");
if (token) {
  localStorage.token = token;
  history.replaceState(null, "", location.pathname + location.hash);
}
addEventListener("hashchange", show);
addEventListener("resize", show);
show();
