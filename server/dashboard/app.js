import { lineChart } from "./charts.js";
import { axisName, curveControls, lineOf, withSeries } from "./curves.js";
import { address, card, get, html, linkWith, table } from "./dom.js";
import { listPage } from "./list.js";
import { chartsOf, runPage, settingsOf } from "./run.js";
import { sweepPage } from "./sweep.js";

const REFRESH_MS = 1500;

async function comparePage(list) {
  const all = await Promise.all(list.split(",").map(async (id) => withSeries(await get(`runs/${encodeURIComponent(id)}`))));
  const runs = all.map((own) => own.run);
  const label = (run) => `${run.name} ${run.id.slice(0, 4)}`;
  function differing(field) {
    const settings = runs.map((run) => new Map(settingsOf(run[field])));
    const keys = [...new Set(settings.flatMap((own) => [...own.keys()]))];
    return keys.map((key) => [key, ...settings.map((own) => own.get(key) ?? "–")]).filter((row) => new Set(row.slice(1)).size > 1);
  }
  const written = new Set(differing("written_job").map(([key]) => key));
  const rows = differing("job").sort((a, b) => written.has(b[0]) - written.has(a[0]));
  return [
    html("h1", {}, "Comparison"),
    curveControls(),
    html("div", { class: "charts" }, chartsOf(runs).flatMap(([, , names]) => names).map((metric) =>
      lineChart(metric, metric, all.map((own) => lineOf(own, metric, label(own.run))), axisName()))),
    card("Settings that differ", table(["Key", ...runs.map((run) => html("a", { href: `#/run/${run.id}` }, label(run)))],
      rows.map(([key, ...values]) => [written.has(key) ? html("b", {}, key) : key, ...values]))),
  ];
}

// It lies outside the part that is redrawn, so that typing is never cut off.
const search = document.getElementById("search");
let newest = 0;
let timer;
let shown;

async function show() {
  const turn = ++newest;
  clearTimeout(timer);
  const trouble = document.getElementById("trouble");
  try {
    const [view, ...rest] = address().path;
    const page = { run: runPage, compare: comparePage, sweep: sweepPage }[view] ?? listPage;
    search.hidden = page !== listPage;
    if (document.activeElement !== search) search.value = address().options.get("search") ?? "";
    const [{ slots }, content] = await Promise.all([get("status"), page(...rest)]);
    if (turn !== newest) return;
    trouble.hidden = true;
    document.getElementById("slots").textContent =
      `${slots.cpus_in_use} of ${slots.cpus} CPU slots${slots.gpus > 0 ? `, ${slots.gpus_in_use} of ${slots.gpus} GPUs` : ""} in use`;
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
  for (const box of main.querySelectorAll(".fitted")) box.draw();
  for (const [index, own] of main.querySelectorAll(".card").entries()) own.scrollLeft = lefts[index] ?? 0;
  scrollTo(0, top);
}

// The token leaves the address bar, so that a copied link does not carry it.
const token = new URLSearchParams(location.search).get("token");
if (token) {
  localStorage.token = token;
  history.replaceState(null, "", location.pathname + location.hash);
}
search.addEventListener("input", () => location.replace(linkWith("search", search.value || null)));
addEventListener("hashchange", show);
addEventListener("resize", show);
show();
