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

// Elements are changed in place and not replaced, so focus, a click under way and a tooltip all hold.
function patch(parent, wanted) {
  wanted.forEach((next, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName) old.replaceWith(next);
    else if (old.isEqualNode(next)) return;
    else if (old instanceof Text) old.data = next.data;
    else {
      for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      patch(old, [...next.childNodes]);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export const show = (id, ...children) => patch(byId(id), [...html("div", {}, ...children).childNodes]);

// The server's sentences are those of the log, which puts commands in backticks.
export const prose = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? html("code", {}, part) : part));

export const empty = (text) => html("p", { class: "empty" }, ...prose(text));

const orDash = (format) => (value) => (value == null ? "–" : format(value));

export const count = orDash((value) => Math.round(value).toLocaleString("en"));

export const percent = orDash((value) => (value > 0 && value < 1e-4 ? "<0.01%" : `${+(100 * value).toPrecision(3)}%`));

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

export function moment(seconds) {
  const date = new Date(1000 * seconds);
  const day = date.toDateString() === new Date().toDateString() ? undefined : "medium";
  return date.toLocaleString("en-GB", { dateStyle: day, timeStyle: "medium" });
}

// Steps between the labels of a time axis.
export const TIME_STEPS = [
  0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200,
  21600, 43200, 86400, 172800, 604800, 2592000, 31536000,
];
