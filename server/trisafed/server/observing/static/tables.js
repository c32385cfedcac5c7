// The tables of clients and of rounds.

import { bytes, count, duration, empty, html, moment, number, percent, show, svg } from "./common.js";

const meter = (fraction, text) =>
  html("span", {}, svg("svg", { class: "meter", "aria-hidden": true }, svg("rect", { width: `${100 * fraction}%`, height: "100%", rx: 3 })), text);

// A column is its title, its class, its cell, what it sorts by, and what it means.
function table(columns, rows, { sort, descending } = {}) {
  const heads = columns.map(([title, kind, , key, meaning]) => {
    const order = key && key === sort ? (descending ? "descending" : "ascending") : null;
    // The first click brings the largest figures to the top.
    const button = { "data-sort": key, "data-descending": key !== "name" && key !== "state" };
    return html("th", { class: kind, title: meaning, "aria-sort": order }, key ? html("button", button, title) : title);
  });
  const lines = rows.map((row) =>
    html("tr", {}, ...columns.map(([, kind, cell]) => html("td", { class: kind }, cell(row)))));
  return html("table", {}, html("thead", {}, html("tr", {}, ...heads)), html("tbody", {}, ...lines));
}

function lastError({ error, error_time: time, recovered }) {
  if (!error) return html("span", { class: "muted" }, "–");
  const when = time ? `${moment(time)}${recovered ? ", since recovered" : ""}: ` : "";
  return html("span", { class: recovered ? "muted" : "error" }, when + error);
}

function nobody({ search }, { running, takes_invites }) {
  if (search) return "No client has such a name.";
  if (!running) return "No client has joined this run.";
  return `No client has joined yet.${takes_invites ? " Let one in with `trisafed invite NAME --state DIR`." : ""}`;
}

export function drawClients({ rows }, chosen, summary) {
  const largest = Math.max(...rows.map((row) => row.share)) || 1;
  const discarded = (c) => (c.discarded ? html("small", { class: "muted" }, `${count(c.discarded)} discarded`) : "");
  const columns = [
    ["Client", "name", (c) => c.name, "name"],
    ["State", "doing", (c) => html("span", { class: `state ${c.state}` }, c.state), "state"],
    ["Examples", "number", (c) => count(c.examples), "examples"],
    ["Task time", "number", (c) => duration(c.task_seconds), "task_seconds", "From the grant of its last task to the arrival of its update"],
    ["Speed", "number", (c) => (c.speed == null ? "–" : `${(c.speed < 100 ? number : count)(+c.speed.toPrecision(3))}/s`), "speed", "Examples that it trained on in a second, in its last task"],
    ["SRE", "number", (c) => c.sre?.toFixed(3) ?? "–", "sre", "How far its labels have moved since it last trained, in bits"],
    ["Weight", "number", (c) => percent(c.weight), "weight", "Of its last update, in that update's round"],
    ["Staleness", "number", (c) => count(c.staleness), "staleness", "Rounds that closed while it made its last update"],
    ["Updates", "number", (c) => html("span", {}, count(c.updates), discarded(c)), "updates"],
    ["Share of the model", "share", (c) => meter(c.share / largest, percent(c.share)), "share", "Its part of all the weight so far"],
    ["Last error", "words", lastError, "error"],
  ];
  show("clients", rows.length ? table(columns, rows, chosen) : empty(nobody(chosen, summary)));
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
    ["Why it closed", null, (r) => html("span", { class: r.updates ? null : "error" }, r.closed_by)],
    ["Layer scope", null, (r) => (r.updates ? scope(r) : "–")],
    ["Uploaded", "number", (r) => bytes(r.uploaded)],
    ...(rounds.some((r) => r.epsilon != null) ? [["ε", "number", (r) => number(r.epsilon)]] : []),
    ["Updates and their weights", "words wide", updates],
  ];
  show("rounds", rounds.length ? table(columns, rounds) : empty("No round has closed yet."));
}
