// The tables of clients and of rounds.

import { bytes, count, duration, empty, html, number, percent, show } from "./common.js";

function meter(fraction, text) {
  const filled = html("span");
  filled.style.width = `${100 * fraction}%`;
  return html("span", {}, html("span", { class: "meter" }, filled), text);
}

// A column is its title, its class, its cell, what it sorts by, and what it means.
function table(columns, rows, sorted) {
  const heads = columns.map(([title, kind, , key, meaning]) =>
    html("th", { class: kind, title: meaning, "aria-sort": key && key === sorted ? "other" : null },
      key ? html("button", { "data-sort": key }, title) : title));
  const lines = rows.map((row) =>
    html("tr", {}, ...columns.map(([, kind, cell]) => html("td", { class: kind }, cell(row)))));
  return html("table", {}, html("thead", {}, html("tr", {}, ...heads)), html("tbody", {}, ...lines));
}

export function drawClients({ rows, sort }, search) {
  const largest = Math.max(...rows.map((row) => row.share)) || 1;
  const columns = [
    ["Client", null, (c) => c.name, "name"],
    ["State", null, (c) => html("span", { class: `state ${c.state}` }, c.state), "state"],
    ["Examples", "number", (c) => count(c.examples), "examples"],
    ["SRE", "number", (c) => c.sre?.toFixed(3) ?? "–", "sre", "How far its labels have moved since it last trained, in bits"],
    ["Weight", "number", (c) => percent(c.weight), "weight", "Of its last update, in that update's round"],
    ["Staleness", "number", (c) => count(c.staleness), "staleness", "Rounds that closed while it made its last update"],
    ["Updates", "number", (c) => count(c.updates) + (c.discarded ? ` (${count(c.discarded)} discarded)` : ""), "updates"],
    ["Share of the model", null, (c) => meter(c.share / largest, percent(c.share)), "share", "Its part of all the weight so far"],
    ["Last error", "words", (c) => html("span", { class: c.error ? "error" : "muted" }, c.error ?? "–"), "error"],
  ];
  const nobody = search ? "No client has such a name." : "No client has joined yet. Let one in with: trisafed invite NAME";
  show("clients", rows.length ? table(columns, rows, sort) : empty(nobody));
}

function updates({ shares, updates }) {
  const chips = shares.map(({ client, weight, staleness, shrink }) => {
    const fault = !weight ? "not counted" : Object.keys(shrink).length ? "shrunk" : "";
    const notes = [percent(weight), staleness && `${staleness} stale`, fault].filter(Boolean);
    return html("span", { class: fault ? "chip warning" : "chip" }, `${client} `, html("span", { class: "muted" }, notes.join(", ")));
  });
  return html("span", {}, ...chips, updates > shares.length ? `and ${count(updates - shares.length)} more` : "");
}

export function drawRounds(rounds) {
  const scope = (r) => html("span", { title: r.layers.join(", ") || null }, meter(r.carried, r.scope));
  const columns = [
    ["Round", "number", (r) => count(r.round)],
    ["Time", "number", (r) => duration(r.seconds)],
    ["Closed by", null, (r) => html("span", { class: r.updates ? null : "error" }, r.cause)],
    ["Layer scope", null, (r) => (r.updates ? scope(r) : "–")],
    ["Uploaded", "number", (r) => bytes(r.uploaded)],
    ...(rounds.some((r) => r.epsilon != null) ? [["ε", "number", (r) => number(r.epsilon)]] : []),
    ["Updates and their weights", "words wide", updates],
  ];
  show("rounds", rounds.length ? table(columns, rounds) : empty("No round has closed yet."));
}
