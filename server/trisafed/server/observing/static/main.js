// Asks the server for the run once a second, and shows it.

import { drawCharts } from "./charts.js";
import { byId, bytes, count, duration, formatOf, html, number, percent, show } from "./common.js";
import { drawClients, drawRounds } from "./tables.js";
import { drawTimeline } from "./timeline.js";

const POLL_MS = 1000;
const ROUNDS_A_PAGE = 10;
const SOURCES = { server: "test", clients: "held-out", training: "training" };
const headers = { Authorization: `Bearer ${new URLSearchParams(location.search).get("token")}` };
const query = { recent: false, search: "", sort: null, page: 0, span: 30, last: null };
let view, timer;
let asked = 0;

function tiles(run) {
  const tile = (title, value, note) =>
    html("div", { class: "card" }, html("span", { class: "muted" }, title), html("strong", {}, value), html("span", { class: "muted" }, note));
  const [source, metric, value] = run.metric ?? [];
  const format = formatOf(metric, value);
  const best = run.best?.source === source && run.best?.metrics[metric];
  const { gone = 0, ...present } = run.states;
  const connected = Object.values(present).reduce((a, b) => a + b, 0);
  const states = Object.entries(run.states).sort().map(([state, n]) => `${count(n)} ${state}`).join(", ");
  const sent = run.bytes_up + run.bytes_down;
  return [
    run.metric
      ? tile(`${SOURCES[source]} ${metric}`, format(value), typeof best === "number" ? `best ${format(best)}, in round ${count(run.best.round)}` : "the latest")
      : tile("score", "–", "none yet"),
    tile("rounds", count(run.round) + (run.rounds ? ` of ${count(run.rounds)}` : ""), `${count(run.updates)} updates in ${duration(run.seconds)}`),
    run.running
      ? tile("clients connected", count(connected) + (gone ? ` of ${count(connected + gone)}` : ""), states || "none has joined")
      : tile("clients", count(gone), "the server is not running"),
    tile("traffic", bytes(sent), run.fedavg_bytes ? `${percent(sent / run.fedavg_bytes)} of plain FedAvg's ${bytes(run.fedavg_bytes)}` : "up and down"),
    ...(run.epsilon != null || run.budget
      ? [tile("privacy spent", `ε ${number(run.epsilon ?? 0)}`, run.budget ? `of a budget of ${number(run.budget)}` : "")]
      : []),
  ];
}

function draw() {
  if (!view) return;
  const { verdict, summary, clients, rounds } = view;
  document.title = `${verdict.title} · TrisaFed`;
  show("name", view.name);
  byId("verdict").className = `card ${verdict.tone}`;
  show("title", verdict.title);
  show("detail", verdict.detail);
  show("awaiting", summary.awaiting && `Waiting for ${summary.awaiting}.`);
  show("reasons", ...verdict.reasons.map((reason) => html("li", {}, reason)));
  show("tiles", ...tiles(summary));
  drawCharts(view, byId("axis").value);
  drawTimeline(view.timeline);
  drawClients(clients, query.search);
  drawRounds(rounds);
  const shown = clients.first + clients.rows.length;
  show("client-range", clients.count ? `${count(clients.first + 1)}–${count(shown)} of ${count(clients.count)}` : "");
  byId("previous").disabled = !clients.first;
  byId("next").disabled = shown >= clients.count;
  byId("older").disabled = !(rounds.at(-1)?.round > 1);
  byId("newer").disabled = byId("latest").disabled = query.last == null;
}

function connection(state, trouble = "") {
  byId("connection").className = `state ${state}`;
  show("connection", state);
  show("trouble", trouble);
  byId("trouble").hidden = !trouble;
  document.querySelector("main").classList.toggle("outdated", Boolean(trouble));
}

async function fetchView() {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const answer = await fetch(`api/run?${given}`, { headers, signal: AbortSignal.timeout(15000) }).catch(() => {
    throw new Error("The server does not answer, so this is the last that it said. If it has ended, run: trisafed dashboard DIR");
  });
  if (!answer.ok) throw new Error(await answer.text());
  return answer.json();
}

async function poll() {
  clearTimeout(timer);
  const turn = ++asked;
  const fresh = await fetchView().catch((error) => error);
  if (turn !== asked) return; // the user has asked for something else since
  if (!document.hidden) timer = setTimeout(poll, fresh.complete === false ? 0 : POLL_MS);
  if (fresh instanceof Error) return connection("offline", fresh.message);
  view = fresh;
  connection(view.summary.running ? "live" : "recorded");
  draw();
}

function ask(changes) {
  Object.assign(query, changes);
  poll();
}

const goTo = (round) => ask({ last: round >= 1 && round < view?.summary.round ? Math.floor(round) : null });

byId("axis").onchange = draw;
byId("recent").onchange = ({ target }) => ask({ recent: target.value });
byId("span").onchange = ({ target }) => ask({ span: target.value });
byId("search").oninput = ({ target }) => ask({ search: target.value, page: 0 });
byId("previous").onclick = () => ask({ page: view.clients.page - 1 });
byId("next").onclick = () => ask({ page: view.clients.page + 1 });
byId("clients").onclick = ({ target }) => target.dataset.sort && ask({ sort: target.dataset.sort, page: 0 });
byId("last").onchange = ({ target }) => goTo(target.valueAsNumber);
byId("older").onclick = () => goTo(view.rounds.at(-1).round - 1);
byId("newer").onclick = () => goTo(query.last + ROUNDS_A_PAGE);
byId("latest").onclick = () => goTo(null);
matchMedia("(prefers-color-scheme: dark)").onchange = onresize = draw;
document.onvisibilitychange = () => document.hidden || poll();
poll();
