// A lane for each client, with a line where each round closed.

import { TIME_STEPS, byId, count, duration, empty, html, show, svg } from "./common.js";

const STATES = ["training", "uploading", "late", "silent", "gone", "idle"];
const [LANE, BAR, TOP, BOTTOM, NAME_LENGTH] = [20, 12, 18, 20, 18];

export function drawTimeline({ start, end, closes, pauses, lanes }) {
  show("legend", ...[...STATES, ...(pauses.length ? ["paused"] : [])].map((state) => html("span", { class: `state ${state}` }, state)));
  if (!lanes.length || end <= start) {
    show("timeline", empty("Each client gets a lane here once training begins."));
    return;
  }
  const [width, bottom] = [Math.max(240, byId("timeline").clientWidth), TOP + lanes.length * LANE];
  const left = 16 + 7 * Math.min(NAME_LENGTH, Math.max(...lanes.map((lane) => lane.name.length)));
  const x = (time) => left + ((time - start) / (end - start)) * (width - left - 4);
  const label = (at, y, text) => svg("text", { x: at, y, "text-anchor": at > width - 45 ? "end" : "middle" }, text);
  const picture = svg("svg", { width, height: bottom + BOTTOM, role: "img", "aria-label": "What each client did" });

  let labelled = -Infinity;
  for (const [round, time, isRollback] of closes.filter(([, time]) => time > start)) {
    picture.append(svg("line", { x1: x(time), x2: x(time), y1: TOP - 2, y2: bottom, class: isRollback ? "rollback" : null }));
    if (x(time) > labelled + 140) picture.append(label((labelled = x(time)), 11, `round ${count(round)}`));
  }
  const step = TIME_STEPS.find((step) => x(start + step) - left > 110) ?? end;
  for (let time = Math.ceil(start / step) * step; time <= end; time += step) {
    const isFine = (time >= 3600 && step < 60) || (time >= 10 && step < 1);
    picture.append(label(x(time), bottom + 15, isFine ? `${+time.toFixed(2)} s` : duration(time)));
  }
  lanes.forEach(({ name, spans }, index) => {
    const y = TOP + index * LANE + (LANE - BAR) / 2;
    const short = name.length > NAME_LENGTH ? `${name.slice(0, 8)}…${name.slice(-9)}` : name;
    const lane = svg("g", { "data-client": name },
      svg("text", { x: 0, y: y + BAR - 2 }, short, svg("title", {}, name)),
      svg("rect", { x: left, y, width: x(end) - left, height: BAR, rx: 2, class: "idle" }));
    for (const [from, to, state, seconds] of spans) {
      const bar = { x: x(from), y, width: Math.max(2, x(to) - x(from) - 1), height: BAR, rx: 2, class: state };
      lane.append(svg("rect", bar, svg("title", {}, `${name}: ${state} for ${duration(seconds)}`)));
    }
    picture.append(lane);
  });
  for (const [from, to, seconds] of pauses) {
    const band = { x: x(from), y: TOP - 2, width: Math.max(3, x(to) - x(from)), height: bottom - TOP + 2, class: "paused" };
    picture.append(svg("rect", band, svg("title", {}, `This round was paused for ${duration(seconds)}`)));
  }
  show("timeline", picture);
}
