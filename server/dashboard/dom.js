// Builds elements. A string child becomes a text node, so nothing that a user wrote is ever markup.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const html = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export function number(value, digits = 4) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e4) return Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: digits }).format(value);
  const rounded = Number(value.toPrecision(digits));
  return size > 0 && size < 1e-3 ? rounded.toExponential() : String(rounded);
}

export function amount(value, unit) {
  const power = Math.min(5, Math.floor(Math.log10(Math.max(1, value)) / 3));
  return `${number(value / 1000 ** power, 3)} ${["", ..."kMGTP"][power]}${unit}`;
}

export const card = (title, ...children) => html("section", { class: "card" }, title && html("h2", {}, title), children);

export const state = (run) => html("span", { class: `state ${run.state}` }, run.state);

export const table = (titles, rows) =>
  html("table", {},
    html("tr", {}, titles.map((title) => html("th", {}, title))),
    rows.map((row) => html("tr", {}, row.map((cell) => html("td", {}, cell)))));

// The view is all in the address, as #/PATH?OPTIONS, so that each one has a link.
export function address() {
  const [path, options] = location.hash.slice(2).split("?");
  return { path: path.split("/"), options: new URLSearchParams(options) };
}

export function linkWith(option, value) {
  const { path, options } = address();
  value == null ? options.delete(option) : options.set(option, value);
  return `#/${path.join("/")}?${options}`;
}

// A row of links, of which the address holds one. The first is the default.
export function choice(option, titles) {
  const chosen = address().options.get(option) ?? Object.keys(titles)[0];
  return Object.entries(titles).map(([value, title]) => html("a", { href: linkWith(option, value), "aria-current": value === chosen }, title));
}

export const runLink = (run) => html("a", { href: `#/run/${run.id}`, title: run.name }, run.name || run.id);

export const sweepLink = (id) => html("a", { href: `#/sweep/${encodeURIComponent(id)}` }, `sweep ${id}`);

export async function get(path) {
  const response = await fetch(`api/${path}`, { headers: { Authorization: `Bearer ${localStorage.token}` } });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
