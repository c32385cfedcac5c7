// The curves. Where the server has merged rounds, a band shows their lowest and highest values.

import { TIME_STEPS, byId, bytes, count, duration, html, number, percent } from "./common.js";

const SOURCES = {
  server: ["server's test data", "blue"],
  clients: ["clients' held-out data", "teal"],
  training: ["training", "violet"],
};
const WHOLE_STEPS = [...Array(10).keys()].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power));
const charts = new Map();
let rollbacks = [];

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

function describe({ curves, summary }) {
  const main = summary.metric ?? {};
  const metrics = new Map([main.name, "accuracy", "loss"].map((name) => [name, []]));
  for (const [source, [label, tint]] of Object.entries(SOURCES)) {
    for (const [key, series] of Object.entries(curves[source].series)) {
      if (!key.startsWith("metric:")) continue;
      const name = key.slice("metric:".length);
      metrics.set(name, [...(metrics.get(name) ?? []), { label, tint, curve: curves[source], ...series }]);
    }
  }
  const wanted = [...metrics].map(([title, lines]) => {
    const highest = Math.max(...lines.flatMap((line) => line.mean));
    const isShare = (title === "accuracy" || (title === main.name && main.is_share)) && highest <= 1;
    return { parent: "metrics", title, lines, format: isShare ? percent : number, height: 210 };
  });

  const curve = curves.training;
  const line = (key, label, tint) => curve.series[key] && { label, tint, curve, ...curve.series[key] };
  const total = (...given) => {
    const found = line(...given);
    return found && { ...found, mean: found.high ?? found.mean, low: undefined };
  };
  const cost = (title, format, lines, top) =>
    wanted.push({ parent: "costs", title, format, lines: lines.filter(Boolean), height: 150, floor: 0, top });
  cost("Bytes, against plain FedAvg", bytes, [total("bytes", "sent", "blue"), total("fedavg_bytes", "FedAvg", "grey")]);
  cost("Layer scope", percent, [line("carried", "of the model in an update", "teal")], 1);
  cost("Staleness", number, [line("staleness", "rounds, on average", "amber")]);
  const spent = total("epsilon", "spent", "violet");
  const budget = spent && summary.budget && { ...spent, label: "budget", tint: "grey", mean: spent.mean.map(() => summary.budget) };
  cost("Privacy ε", number, [spent, budget]);
  return wanted.filter((chart) => chart.lines.length);
}

function markRollbacks(plot, axis, isLabelled) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.strokeStyle = ctx.fillStyle = colour("bad");
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([4 * devicePixelRatio, 3 * devicePixelRatio]);
  Object.assign(ctx, { font: `${11 * devicePixelRatio}px sans-serif`, textAlign: "right", textBaseline: "bottom" });
  let free = isLabelled ? Infinity : -Infinity; // labels end here, so that none covers another
  for (const rollback of rollbacks.toReversed()) {
    const x = plot.valToPos(rollback[axis], "x", true);
    if (x < bbox.left || x > bbox.left + bbox.width) continue;
    ctx.beginPath();
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
    ctx.stroke();
    if (x > free) continue;
    const text = `back to round ${count(rollback.to)} `;
    ctx.fillText(text, x, bbox.top + bbox.height - 2);
    free = x - ctx.measureText(text).width;
  }
  ctx.restore();
}

function create({ parent, title, lines, format, height, floor, top }, axis) {
  const where = html("span", { class: "muted" });
  const holder = html("div");
  const card = html("div", { class: "card" }, html("div", { class: "bar" }, html("h3", {}, title), where), holder);
  const along = axis === "round" ? count : duration;
  const style = { stroke: colour("muted"), font: "11px sans-serif", ticks: { show: false }, grid: { stroke: colour("line"), width: 1 } };
  const [series, bands] = [[{}], []];
  for (const line of lines) {
    const stroke = colour(line.tint);
    // Away from the cursor, the legend shows the latest value.
    const value = (plot, _, index, at) => {
      const values = plot.data[index] ?? [];
      return format(values.findLast((v, i) => v != null && i <= (at ?? Infinity)));
    };
    const show = (plot, index) => plot.data[index].filter((v) => v != null).length < 20;
    const dash = line.tint === "grey" ? [6, 4] : undefined;
    series.push({ label: line.label, stroke, dash, width: 1.75, spanGaps: true, value, points: { show, size: 5, fill: stroke } });
    if (line.low) {
      const edge = { class: "unlisted", stroke: "transparent", spanGaps: true, points: { show: false } };
      series.push({ ...edge }, { ...edge });
      bands.push({ series: [series.length - 2, series.length - 1], fill: `${stroke}26` });
    }
  }
  const options = {
    width: 300, height, series, bands,
    padding: [10, 24, 0, 0],
    scales: {
      x: { time: false },
      y: floor == null ? {} : { range: (_, low, high) => [floor, 1.05 * (top ?? (high || 1))] },
    },
    axes: [
      { ...style, size: 26, space: 80, incrs: axis === "round" ? WHOLE_STEPS : TIME_STEPS, values: (_, ticks) => ticks.map(along) },
      { ...style, size: 58, values: (_, ticks) => ticks.map(format) },
    ],
    cursor: { y: false, points: { show: false }, drag: { x: false } },
    hooks: {
      draw: [(plot) => markRollbacks(plot, axis, parent === "metrics")],
      setCursor: [({ cursor, data }) => {
        where.textContent = cursor.idx == null ? "" : `${axis === "round" ? "round" : "at"} ${along(data[0][cursor.idx])}`;
      }],
    },
  };
  const plot = new uPlot(options, series.map(() => []), holder);
  const sizer = new ResizeObserver(() => plot.setSize({ width: holder.clientWidth, height }));
  sizer.observe(holder);
  return { card, plot, sizer };
}

export function drawCharts(view, axis) {
  rollbacks = view.rollbacks;
  const unused = new Set(charts.keys());
  const cards = { metrics: [], costs: [] };
  for (const chart of describe(view)) {
    const shape = chart.lines.map((line) => [line.label, Boolean(line.low)]);
    const key = JSON.stringify([chart.parent, chart.title, shape, axis, colour("text"), chart.format(1)]);
    if (!unused.delete(key)) charts.set(key, create(chart, axis));
    const { card, plot } = charts.get(key);
    const tables = chart.lines.map((line) => [line.curve[axis], line.mean, ...(line.low ? [line.high, line.low] : [])]);
    plot.setData(uPlot.join(tables));
    cards[chart.parent].push(card);
  }
  for (const key of unused) {
    charts.get(key).sizer.disconnect();
    charts.get(key).plot.destroy();
    charts.delete(key);
  }
  for (const [id, wanted] of Object.entries(cards)) {
    const { children } = byId(id);
    if (children.length !== wanted.length || wanted.some((card, i) => card !== children[i])) {
      byId(id).replaceChildren(...wanted);
    }
  }
  byId("no-metrics").hidden = cards.metrics.length > 0;
}
