// The run's main figures.

import { bytes, count, duration, html, number, percent, show } from "./common.js";

const SOURCES = { server: "test", clients: "held-out", training: "training" };

const tile = (title, value, note) =>
  html("div", { class: "card" }, html("span", { class: "muted" }, title), html("strong", {}, value), html("span", { class: "muted" }, note));

function score(metric) {
  if (!metric) return tile("score", "–", "none yet");
  if (!metric.name) return tile("score", "–", "no metric decides");
  const title = `${SOURCES[metric.source]} ${metric.name}`;
  if (metric.value == null) return tile(title, "–", metric.round == null ? "none since the roll-back" : `no number in round ${count(metric.round)}`);
  const format = metric.is_share ? percent : number;
  let note = `round ${count(metric.round)}${metric.is_delivered ? ", delivered" : ""}`;
  if (metric.best_round === metric.round) note += ", the best";
  else if (metric.best != null) note += `; best ${format(metric.best)} in ${count(metric.best_round)}`;
  else if (metric.best_round != null) note += `; the best model is ${count(metric.best_round)}`;
  return tile(title, format(metric.value), note);
}

function clients({ running, states }) {
  const { gone = 0, ...present } = states;
  if (!running) return tile("clients", count(gone), "the server is not running");
  const connected = Object.values(present).reduce((a, b) => a + b, 0);
  const note = Object.entries(states).sort().map(([state, n]) => `${count(n)} ${state}`).join(", ");
  return tile("clients connected", count(connected) + (gone ? ` of ${count(connected + gone)}` : ""), note || "none has joined");
}

export function drawTiles(run) {
  const sent = run.bytes_up + run.bytes_down;
  const isPrivate = run.epsilon != null || run.budget;
  show("tiles",
    score(run.metric),
    tile("rounds", count(run.round) + (run.rounds ? ` of ${count(run.rounds)}` : ""), `${count(run.updates)} updates in ${duration(run.seconds)}`),
    clients(run),
    tile("traffic", bytes(sent), run.fedavg_bytes ? `${percent(sent / run.fedavg_bytes)} of plain FedAvg's ${bytes(run.fedavg_bytes)}` : "up and down"),
    ...(isPrivate ? [tile("privacy spent", `ε ${number(run.epsilon ?? 0)}`, run.budget ? `of a budget of ${number(run.budget)}` : "")] : []));
}
