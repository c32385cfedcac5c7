// Shows the run, and passes what the user chooses on to the server.

import { drawCharts } from "./charts.js";
import { byId, count, html, prose, show } from "./common.js";
import { follow } from "./connection.js";
import { drawClients, drawRounds } from "./tables.js";
import { drawTiles } from "./tiles.js";
import { drawTimeline } from "./timeline.js";

const ROUNDS_A_PAGE = 10;
const CONTROLS = ["recent", "axis", "span", "search", "last"];
// The browser's history keeps the choices, so that Back and a reload bring them back with their effect.
const chosen = { recent: "false", axis: "seconds", span: "30", search: "", last: null, sort: null, descending: false, page: 0, ...history.state };
let view;
let kept = []; // the clients on the screen, once the user has sorted them

function drawVerdict({ tone, title, detail, reasons }, awaiting) {
  document.title = `${title} · TrisaFed`;
  byId("verdict").className = `card ${tone}`;
  show("title", title);
  show("detail", ...prose(detail));
  show("awaiting", ...prose(awaiting ? `Waiting for ${awaiting}.` : ""));
  show("reasons", ...reasons.map((reason) => html("li", {}, ...prose(reason))));
}

function drawFigures() {
  if (!view) return;
  const { summary, clients, rounds } = view;
  show("name", view.name);
  drawTiles(summary);
  drawCharts(view, chosen.axis);
  drawTimeline(view.timeline);
  drawClients(clients, chosen, summary);
  drawRounds(rounds);
  const shown = clients.first + clients.rows.length;
  show("client-range", clients.count ? `${count(clients.first + 1)}–${count(shown)} of ${count(clients.count)}` : "");
  byId("sort-again").hidden = clients.is_in_order;
  byId("previous").disabled = !clients.first;
  byId("next").disabled = shown >= clients.count;
  byId("older").disabled = !(rounds.at(-1)?.round > 1);
  byId("newer").disabled = byId("latest").disabled = chosen.last == null;
}

function drawConnection(state, kind, note = "") {
  byId("connection").className = `state ${kind}`;
  show("connection", state);
  show("trouble", ...prose(note));
  Object.assign(byId("trouble"), { hidden: !note, className: kind });
  document.querySelector("main").classList.toggle("outdated", kind === "offline");
}

const isOver = () => view && (view.summary.ended || !view.summary.running);

// What a running server said last is no longer known to be true.
function drawLost(title, note) {
  drawConnection(title.toLowerCase(), "offline", note);
  if (isOver()) return;
  const detail = view ? `Its last word was "${view.verdict.title}", after round ${count(view.summary.round)}.` : "";
  drawVerdict({ tone: "neutral", title, detail, reasons: [] });
}

const onSlow = () => drawLost("No answer", "The server is slow to answer. It may be frozen, or the network may be down.");

function onAnswer({ view: fresh, refusal }) {
  const lookBack = "This page goes on once the server or `trisafed dashboard DIR` runs again.";
  if (fresh) {
    view = fresh;
    kept = chosen.sort && chosen.sort !== "name" ? view.clients.rows.map((row) => row.name) : [];
    const { running, silence, awaiting } = view.summary;
    if (silence) drawConnection("silent", "silent", silence);
    else drawConnection(...(running ? ["live", "live"] : ["recorded", ""]));
    drawVerdict(view.verdict, awaiting);
    drawFigures();
  } else if (refusal) drawLost("Offline", refusal);
  else if (isOver()) {
    drawConnection("closed", "", `The server has exited, so nothing more can be looked up. ${lookBack}`);
    drawVerdict(view.verdict);
  } else drawLost("Offline", `The server does not answer. ${lookBack}`);
}

const poll = follow(() => ({ ...chosen, axis: null, keep: kept.join(",") || null }), onAnswer, onSlow);

function choose(changes) {
  history.replaceState(Object.assign(chosen, changes), "");
  if ("page" in changes) kept = [];
  poll();
}

function goTo(round) {
  const last = round >= 1 && round < view?.summary.round ? Math.floor(round) : null;
  byId("last").value = last ?? "";
  choose({ last });
}

function sortBy({ sort, descending }) {
  if (sort) choose({ sort, descending: sort === chosen.sort ? !chosen.descending : descending === "true", page: 0 });
}

for (const id of CONTROLS) byId(id).value = chosen[id] ?? "";
for (const id of ["recent", "span"]) byId(id).onchange = ({ target }) => choose({ [id]: target.value });
byId("axis").onchange = ({ target }) => {
  choose({ axis: target.value });
  drawFigures();
};
byId("search").oninput = ({ target }) => choose({ search: target.value, page: 0 });
byId("previous").onclick = () => choose({ page: view.clients.page - 1 });
byId("next").onclick = () => choose({ page: view.clients.page + 1 });
byId("sort-again").onclick = () => choose({ page: view.clients.page });
byId("clients").onclick = ({ target }) => sortBy(target.dataset);
byId("last").onchange = ({ target }) => goTo(target.valueAsNumber);
byId("older").onclick = () => goTo(view.rounds.at(-1).round - 1);
byId("newer").onclick = () => goTo(chosen.last + ROUNDS_A_PAGE);
byId("latest").onclick = () => goTo(null);
matchMedia("(prefers-color-scheme: dark)").onchange = onresize = drawFigures;
onpageshow = poll;
