// The tabs that say what went wrong in a run, what a step trained on, and what the model wrote.

import { address, card, get, html, linkWith, number } from "./dom.js";

const DIAGNOSIS_MS = 15000;
// By path. A step's samples take a process to find, and never change.
const answers = new Map();

function remembered(path, version) {
  if (answers.get(path)?.version !== version) answers.set(path, { version, answer: get(path).catch((error) => ({ error: error.message })) });
  return answers.get(path).answer;
}

export const stepLink = (run, step) => `#/run/${run.id}/explain?step=${step}`;

const notesOf = (found) => [found.error && html("p", { class: "error" }, found.error), found.notes?.map((note) => html("p", { class: "faint" }, note))];

function placeOf(sample) {
  const marks = { line: "line", offset: "offset", stream: "stream", index: "sample" };
  const known = Object.entries(marks).filter(([field]) => sample[field] != null).map(([field, word]) => `${word} ${sample[field]}`);
  return [sample.source, sample.file, ...known].filter(Boolean).join(", ");
}

const passage = (title, text) => html("div", { class: "passage" }, html("div", { class: "faint" }, title), html("pre", {}, text));

async function samplesOfStep(run, step) {
  const found = await remembered(`runs/${run.id}/explain/${step}`, 0);
  return card(`Step ${step}${found.logged_loss == null ? "" : `, with the loss ${number(found.logged_loss)}`}`,
    html("nav", {}, html("a", { href: linkWith("step", step - 1) }, "Previous step"), html("a", { href: linkWith("step", step + 1) }, "Next step")),
    notesOf(found),
    html("p", { class: "faint" }, `muonctl explain ${run.id} --step ${step} --recompute gives each sample's loss.`),
    found.samples?.map((sample) => passage(placeOf(sample), sample.text)));
}

export async function explainTab(run) {
  const step = Number.parseInt(address().options.get("step"), 10);
  const version = run.state === "running" ? Math.floor(Date.now() / DIAGNOSIS_MS) : `${run.state} ${run.step}`;
  const found = await remembered(`runs/${run.id}/explain`, version);
  return [
    card("Diagnosis", notesOf(found),
      found.findings?.length === 0 && html("p", {}, found.notes?.length ? "The metrics show no fault." : "Nothing looks wrong."),
      found.findings?.map((finding) => html("p", {},
        html("a", { href: stepLink(run, finding.step) }, `Step ${finding.step}`), `: ${finding.evidence}. `, html("b", {}, finding.key), `: ${finding.advice}.`))),
    Number.isNaN(step) ? html("p", { class: "faint" }, "Click a point of the loss curve for that step's samples.") : await samplesOfStep(run, step),
  ];
}

export async function samplesTab(run) {
  const rows = await get(`runs/${run.id}/samples`);
  if (rows.length === 0) return card(null, "There are none: see training.samples, or a task's evaluate.");
  return rows.map((row) => card(`Step ${row.step}`, row.texts.map(({ name, text }) => passage(name, text))));
}
