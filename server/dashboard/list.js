// The page of all runs.

import { address, card, get, html, linkWith, number, runLink, state, sweepLink, table } from "./dom.js";

const labelsOf = (run) => Object.entries(run.labels).map(([name, value]) => `${name}=${value}`);

function labels(run) {
  return Object.entries(run.labels).map(([name, value]) => html("span", { class: "label" },
    name === "sweep" ? sweepLink(value) : html("a", { href: linkWith("search", `${name}=${value}`) }, `${name}=${value}`)));
}

// By the field that each sorts on: its title, and how a run's cell is drawn.
const COLUMNS = {
  name: ["Run", (run) => [runLink(run), run.warnings.length > 0 && html("span", { class: "warning" }, ` ⚠ ${run.warnings.length}`)]],
  state: ["State", state],
  step: ["Step", (run) => [html("progress", { max: run.steps, value: run.step }), `${run.step} / ${run.steps}`]],
  loss: ["Loss", (run) => number(run.loss)],
  val_loss: ["val_loss", (run) => number(run.val_loss)],
  best: ["Best", (run) => (run.best ? `${run.best.metric} ${number(run.best.score)}` : "–")],
  peak_lr_muon: ["Peak lr_muon", (run) => number(run.peak_lr_muon, 3)],
  peak_lr_adamw: ["Peak lr_adamw", (run) => number(run.peak_lr_adamw, 3)],
  id: ["Id", (run) => html("span", { class: "faint" }, run.id)],
  created_at: ["Created", (run) => new Date(run.created_at).toLocaleString([], { dateStyle: "short", timeStyle: "short" })],
};

// Each word must be somewhere in the run's name, id, state or labels.
function matching(runs, search) {
  const words = search.toLowerCase().split(" ");
  return runs.filter((run) => {
    const text = [run.name, run.id, run.state, ...labelsOf(run)].join("\n").toLowerCase();
    return words.every((word) => text.includes(word));
  });
}

export async function listPage() {
  const { options } = address();
  // The order is a field, with a minus for the highest first.
  const asked = options.get("sort") ?? "";
  const order = Object.hasOwn(COLUMNS, asked.replace(/^-/, "")) ? asked : "";
  const { runs, next_page_token } = await get(`runs?sort=${order}`);
  const chosen = options.get("chosen")?.split(",") ?? [];
  function toggle(id) {
    const before = address().options.get("chosen")?.split(",") ?? [];
    const now = before.includes(id) ? before.filter((other) => other !== id) : [...before, id];
    location.replace(linkWith("chosen", now.join(",") || null));
  }
  const shown = matching(runs, options.get("search") ?? "");
  const titles = Object.entries(COLUMNS).map(([field, [title]]) =>
    html("a", { href: linkWith("sort", order === field ? `-${field}` : field) }, title, { [field]: " ▲", [`-${field}`]: " ▼" }[order]));
  const queue = shown.filter((run) => run.state === "queued").sort((a, b) => b.priority - a.priority || new Date(a.created_at) - new Date(b.created_at));
  const QUEUED_SHOWN = 5;
  return [
    html("div", { class: "row" }, html("h1", {}, shown.length < runs.length ? `${shown.length} of ${runs.length} runs` : "Runs"),
      chosen.length > 1 ? html("a", { href: `#/compare/${chosen}` }, `Compare ${chosen.length} runs`) : html("span", { class: "faint" }, "Tick runs to compare them")),
    queue.length > 0 && card(queue.length > QUEUED_SHOWN ? `The next of ${queue.length} in the queue` : "Queue",
      table(["Run", "Priority", "Why it waits"], queue.slice(0, QUEUED_SHOWN).map((run) => [runLink(run), run.priority, run.waiting_reason]))),
    card(null, runs.length === 0 ? "There are none yet. Start one with muonctl submit." : table(
      ["", titles[0], "Labels", ...titles.slice(1)],
      shown.map((run) => {
        const [name, ...cells] = Object.values(COLUMNS).map(([, draw]) => draw(run));
        const box = html("input", { type: "checkbox", "aria-label": `compare ${run.id}`, checked: chosen.includes(run.id), change: () => toggle(run.id) });
        return [box, name, labels(run), ...cells];
      }))),
    next_page_token !== "" && html("p", { class: "faint" }, "These are the first. muonctl list --all has the rest."),
  ];
}
