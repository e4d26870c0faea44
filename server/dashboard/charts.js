import { address, html, linkWith, number, svg } from "./dom.js";

const MOST_CURVES = 6;

function ticks(low, high, count) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function extent(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = high - low > 1e-9 * Math.abs(high) ? 0 : Math.abs(high) / 10 || 1;
  return [low - margin, high + margin];
}

// A box that draws itself once it knows its width. A change in `data` makes it a different box.
function fitted(data, draw) {
  const box = html("div", { class: "fitted", "data-of": JSON.stringify(data) });
  box.draw = () => box.replaceChildren(...draw(box.clientWidth));
  return box;
}

const classOf = (line) => (line.isTrunk ? "trunk" : `series-${line.colour % 6}`);

function drawLines(lines, isLog, axis, width, onStep) {
  const [height, left, right, top, bottom] = [190, 52, 14, 8, 22];
  const lift = isLog ? Math.log10 : (value) => value;
  const points = lines.flatMap((line) => line.raw ?? line.points);
  const [firstStep, lastStep] = extent(points.map(([step]) => step));
  const [low, high] = extent(points.map(([, value]) => lift(value)));
  const x = (step) => left + ((step - firstStep) / (lastStep - firstStep)) * (width - left - right);
  const y = (value) => height - bottom - ((lift(value) - low) / (high - low)) * (height - top - bottom);
  const levels = isLog && high - low >= 2
    ? ticks(low, high, Math.min(4, high - low)).map((power) => 10 ** power)
    : ticks(...(isLog ? [10 ** low, 10 ** high] : [low, high]), 4);

  const legend = html("div", { class: "legend" });
  const cursor = svg("line", { class: "cursor", y1: top, y2: height - bottom });
  function showValues(at) {
    const nearest = (own) => own.reduce((a, b) => (Math.abs(x(a[0]) - at) <= Math.abs(x(b[0]) - at) ? a : b));
    const [step] = nearest(points);
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, at > width ? -1 : x(step));
    legend.replaceChildren(
      html("span", { class: "faint" }, axis === "step" ? `step ${step}` : `${number(step)} ${axis}`),
      ...lines.map((line) => html("span", { class: classOf(line) }, `● ${line.name}: ${number(nearest(line.points)[1])}`)));
  }
  showValues(width + 1);

  // The nearest point in both directions, so that a narrow spike can be hit.
  function choose({ offsetX, offsetY }) {
    const distance = ([at, value]) => Math.hypot(x(at) - offsetX, y(value) - offsetY);
    const all = lines.flatMap((line) => line.raw ?? line.points);
    onStep(...all.reduce((a, b) => (distance(a) <= distance(b) ? a : b)).slice(2));
  }

  const path = (own) => `M${own.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join("L")}`;
  const plot = svg("svg", { width, height, role: "img", class: onStep && "clickable", click: onStep && choose, pointermove: (event) => showValues(event.offsetX), pointerleave: () => showValues(width + 1) },
    levels.map((level) => [
      svg("line", { x1: left, x2: width - right, y1: y(level), y2: y(level) }),
      svg("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, number(level))]),
    ticks(firstStep, lastStep, 5).filter((at) => axis !== "step" || Number.isInteger(at)).map((step) =>
      svg("text", { x: x(step), y: height - 5, "text-anchor": "middle" }, number(step))),
    lines.map((line) => svg("g", { class: classOf(line) },
      line.raw && svg("path", { class: "raw", d: path(line.raw) }),
      svg("path", { d: path(line.points) }),
      line.points.length <= 20 && line.points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 2.5 })))),
    cursor);
  return [plot, legend];
}

// Each of `lines` has a name, and [place, value, step] points or none. A smoothed one has its `raw` points too.
// `onStep` gets the step and the run of a point that is clicked.
export function lineChart(key, title, lines, axis, onStep) {
  const isLog = address().options.has(`log-${key}`);
  const drawable = (points) => points?.filter(([, value]) => !isLog || value > 0);
  const own = lines.filter((line) => !line.isTrunk);
  const shown = lines
    .map((line) => ({ ...line, colour: own.indexOf(line), points: drawable(line.points) ?? [], raw: drawable(line.raw) }))
    .filter((line) => line.points.length > 0);
  if (!own.some((line) => line.points?.length)) return null;
  return html("section", { class: "card", "data-chart": key },
    html("div", { class: "row" }, html("h2", {}, title),
      html("a", { href: linkWith(`log-${key}`, isLog ? null : 1) }, isLog ? "linear scale" : "log scale")),
    shown.length > 0 && fitted(shown.map((line) => line.points.at(-1)), (width) => drawLines(shown, isLog, axis, width, onStep)));
}

// Each dot has a `setting`, which is text, a `value`, a `spread` or none, a `link` and a `title`. Numbers that
// span a factor of ten get a log scale, and other settings a column each. Dots of one `curve` are joined.
export function dotChart(key, title, dots) {
  const numbers = dots.map((dot) => Number(dot.setting));
  const isNumeric = numbers.every(Number.isFinite);
  const isLog = isNumeric && Math.min(...numbers) > 0 && Math.max(...numbers) >= 10 * Math.min(...numbers);
  const settings = [...new Set(dots.map((dot) => dot.setting))].sort();
  const lift = (setting) => (isLog ? Math.log10(setting) : isNumeric ? Number(setting) : settings.indexOf(setting));
  const [first, last] = extent(settings.map(lift));
  const [low, high] = extent(dots.flatMap((dot) => [dot.value - dot.spread, dot.value + dot.spread]));
  const names = [...new Set(dots.map((dot) => dot.curve))].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const curves = isNumeric && names.length <= MOST_CURVES && names.length <= dots.length / 2 ? names : [];
  const colourOf = (dot, rank) => `series-${curves.length > 1 ? curves.indexOf(dot.curve) : Number(rank === 0)}`;
  const along = (curve) => dots.filter((dot) => dot.curve === curve).sort((a, b) => a.setting - b.setting);
  const marks = isNumeric && settings.length > 6 ? ticks(first, last, 5).map((at) => [at, number(isLog ? 10 ** at : at, 2)]) : settings.map((own) => [lift(own), own.slice(0, 14)]);
  return html("section", { class: "card", "data-chart": key }, html("h2", {}, title),
    fitted(dots.map((dot) => dot.value), (width) => {
      const [height, left, right, top, bottom] = [190, 80, 40, 10, 30];
      const x = (at) => left + ((at - first) / (last - first)) * (width - left - right);
      const y = (value) => height - bottom - ((value - low) / (high - low)) * (height - top - bottom);
      return [svg("svg", { width, height, role: "img" },
        ticks(low, high, 4).map((level) => [
          svg("line", { x1: 52, x2: width, y1: y(level), y2: y(level) }),
          svg("text", { x: 46, y: y(level) + 4, "text-anchor": "end" }, number(level))]),
        marks.map(([at, text]) => svg("text", { x: x(at), y: height - 5, "text-anchor": "middle" }, text)),
        curves.map((curve, index) => svg("g", { class: `series-${index} curve` },
          svg("path", { d: `M${along(curve).map((dot) => `${x(lift(dot.setting))},${y(dot.value)}`).join("L")}` }))),
        dots.map((dot, rank) => svg("a", { href: dot.link, class: colourOf(dot, rank) },
          svg("title", {}, dot.title),
          svg("path", { d: `M${x(lift(dot.setting))},${y(dot.value - dot.spread)}V${y(dot.value + dot.spread)}` }),
          svg("circle", { cx: x(lift(dot.setting)), cy: y(dot.value), r: 4 }))).reverse()),
      html("div", { class: "legend" }, curves.filter(Boolean).map((curve, index) => html("span", { class: `series-${index}` }, `● ${curve}`)))];
    }));
}

// From dark blue to yellow, rising in lightness, so that it also reads without colour vision.
const shade = (share) => `oklch(${0.32 + 0.6 * share} 0.14 ${285 - 180 * share})`;

// One row per parameter and one column per measured step, shaded on a log scale.
export function heatMap(rows, field) {
  const cells = rows.filter((row) => row[field] > 0);
  if (cells.length === 0) return html("p", { class: "faint" }, "Nothing has been measured yet: see training.stats_every.");
  const places = (key) => new Map([...new Set(cells.map((cell) => cell[key]))].map((value, index) => [value, index]));
  const [names, steps] = [places("name"), places("step")];
  const [low, high] = extent(cells.map((cell) => Math.log10(cell[field])));

  return fitted(cells.at(-1), (available) => {
    const [left, top, rowHeight] = [270, 44, 15];
    const width = Math.max(available, left + 200);
    const column = (width - left) / steps.size;
    const labelEvery = Math.ceil(50 / column);
    const describe = (cell) => `${cell.name} at step ${cell.step}: ${number(cell[field])}`;
    const readout = html("div", { class: "legend faint" }, "Point at a cell for its value.");
    return [readout, svg("svg", { width, height: top + names.size * rowHeight, role: "img" },
      svg("text", { x: left - 6, y: 14, "text-anchor": "end" }, number(10 ** low, 3)),
      Array.from({ length: 30 }, (_, index) => svg("rect", { x: left + 4 * index, y: 4, width: 4, height: 12, fill: shade(index / 29) })),
      svg("text", { x: left + 126, y: 14 }, number(10 ** high, 3)),
      svg("text", { x: left - 6, y: top - 6, "text-anchor": "end" }, "step"),
      [...steps].filter(([, index]) => index % labelEvery === 0).map(([step, index]) =>
        svg("text", { x: left + index * column + 2, y: top - 6 }, number(step))),
      [...names].map(([name, index]) =>
        svg("text", { x: left - 6, y: top + index * rowHeight + 11, "text-anchor": "end" }, name.replace(/^model\.|\.weight$/g, "").slice(-42))),
      cells.map((cell) => svg("rect", {
        x: left + steps.get(cell.step) * column, y: top + names.get(cell.name) * rowHeight, width: column + 0.5, height: rowHeight - 1,
        fill: shade((Math.log10(cell[field]) - low) / (high - low)), pointerenter: () => readout.replaceChildren(describe(cell)),
      })))];
  });
}
