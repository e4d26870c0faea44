// The page of one sweep.

import { dotChart } from "./charts.js";
import { card, get, html, number, table } from "./dom.js";

const MOST_COMPARED = 6;

export async function sweepPage(id) {
  const { measure, ranking, notes } = await get(`sweeps/${id}`);
  const valuesOf = (own) => new Map(own.settings.map((setting) => setting.split(/=(.*)/s)));
  const keys = [...new Set(ranking.flatMap((own) => [...valuesOf(own).keys()]))];
  const finished = ranking.filter((own) => own.state === "finished");
  const dotsOf = (key) => finished.filter((own) => valuesOf(own).has(key)).map((own) => ({
    setting: valuesOf(own).get(key), value: own.mean, spread: own.spread ?? 0,
    curve: own.settings.filter((setting) => !setting.startsWith(`${key}=`)).join(" "),
    link: `#/run/${own.runs[0]}`, title: `${own.settings.join(" ")}: ${number(own.mean)}`,
  }));
  const best = finished.slice(0, MOST_COMPARED).map((own) => own.runs[0]);
  return [
    html("div", { class: "row" }, html("h1", {}, `Sweep ${decodeURIComponent(id)}`),
      best.length > 1 && html("a", { href: `#/compare/${best}` }, `Compare the best ${best.length}`)),
    notes.map((note) => html("p", { class: "warning" }, `⚠ ${note}`)),
    html("div", { class: "charts" }, keys.filter((key) => dotsOf(key).length > 0).map((key) => dotChart(key, `${measure} against ${key}`, dotsOf(key)))),
    card("Ranking", table(["Rank", measure, "Spread", ...keys, "Runs"], ranking.map((own, index) => [
      index + 1, own.state === "finished" ? number(own.mean) : html("span", { class: `state ${own.state}` }, own.state), number(own.spread, 2),
      ...keys.map((key) => valuesOf(own).get(key) ?? "–"),
      own.runs.map((run) => html("a", { href: `#/run/${run}` }, `${run.slice(0, 6)} `)),
    ]))),
  ];
}
