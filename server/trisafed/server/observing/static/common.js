// Elements, and numbers as people read them. Text only ever enters the page as text nodes.

export const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// What has not changed stays, and with it the user's selection, focus and tooltip.
export function show(id, ...children) {
  const [parent, next] = [byId(id), html("div", {}, ...children).childNodes];
  const old = parent.childNodes;
  const isSame = old.length === next.length && [...old].every((n, i) => n.isEqualNode(next[i]));
  if (!isSame) parent.replaceChildren(...next);
}

export const empty = (text) => html("p", { class: "empty" }, text);

const orDash = (format) => (value) => (value == null ? "–" : format(value));

export const count = orDash((value) => Math.round(value).toLocaleString("en"));

export const percent = orDash((value) => `${+(100 * value).toPrecision(3)}%`);

export const number = orDash((value) => {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e6)) return value.toExponential(1);
  return String(+value.toPrecision(4));
});

export const bytes = orDash((value) => {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  const power = Math.min(5, Math.floor(Math.log10(Math.max(1, value) / 0.9995) / 3));
  return `${+(value / 1000 ** power).toPrecision(3)}\u00a0${units[power]}`;
});

export const duration = orDash((value) => {
  if (Math.abs(value) < 120) return `${+value.toFixed(value < 10 ? 2 : 1)} s`;
  const [hours, minutes] = [Math.floor(value / 3600), Math.floor(value / 60) % 60];
  const [whole, part] = hours
    ? [`${hours} h`, minutes && `${minutes} min`]
    : [`${minutes} min`, Math.floor(value % 60) && `${Math.floor(value % 60)} s`];
  return part ? `${whole} ${part}` : whole;
});

export const formatOf = (metric, value) =>
  metric === "accuracy" && value <= 1 ? percent : number;

// Steps between the labels of a time axis.
export const TIME_STEPS = [
  0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200,
  21600, 43200, 86400, 172800, 604800, 2592000, 31536000,
];
