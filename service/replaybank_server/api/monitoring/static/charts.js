// Line charts and histograms, as SVG at the size of their box.

import { show, svg } from "./dom.js";
import { duration, percent, short } from "./format.js";

const MARGIN = { left: 44, right: 6, top: 8, bottom: 20 };

/** Round values that enclose the range. */
function ticks(low, high) {
  if (high - low <= 1e-9 * Math.abs(high)) high = low + Math.max(Math.abs(low) / 2, 1);
  const rough = (high - low) / 4, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.ceil(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

/** Grid and labels. `x` takes a share of the width, and `y` a value. */
function axes(box, low, high, yLabel, xLabels) {
  const levels = ticks(low, high), bottom = box.clientHeight - MARGIN.bottom;
  const x = (share) => MARGIN.left + share * Math.max(box.clientWidth - MARGIN.left - MARGIN.right, 1);
  const y = (value) => bottom - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (bottom - MARGIN.top);
  const grid = levels.flatMap((level) => [
    svg("line", { x1: x(0), x2: x(1), y1: y(level), y2: y(level) }),
    svg("text", { x: x(0) - 6, y: y(level) + 4, "text-anchor": "end" }, yLabel(level)),
  ]);
  const labels = xLabels.map(([share, label]) => {
    const anchor = share === 0 ? "start" : share === 1 ? "end" : "middle";
    return svg("text", { x: x(share), y: bottom + 16, "text-anchor": anchor }, label);
  });
  return { x, y, frame: [...grid, ...labels] };
}

/** Each line is `{name, points}`, oldest first. A point is `{ago, value}`, and with `min` and `max` it has a band. */
export function drawLines(box, lines, { fromZero }) {
  const all = lines.flatMap((line) => line.points);
  const values = all.flatMap(({ value, min, max }) => [min ?? value, max ?? value]).concat(fromZero ? [0] : []);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  if (!(Math.max(-low, high) < 1e300)) return show(box, "The values are too large to draw.");
  const span = Math.max(10, ...all.map((point) => point.ago));
  const times = [[0, `${duration(span)} ago`], [0.5, `${duration(span / 2)} ago`], [1, "now"]];
  const { x, y, frame } = axes(box, low, high, short, times);
  const path = (points, key) => points.map((point) => `${x(1 - point.ago / span)},${y(point[key])}`).join(" ");
  const drawn = lines.map(({ name, points }) => {
    const last = points.at(-1);
    const band = "min" in last ? `${path(points, "max")} ${path(points.toReversed(), "min")}` : "";
    return svg(
      "g", { class: name },
      svg("polygon", { points: band }),
      svg("polyline", { points: path(points, "value") }),
      svg("circle", { cx: x(1 - last.ago / span), cy: y(last.value), r: 3 }),
    );
  });
  show(box, svg("svg", {}, ...frame, ...drawn));
}

/** Bars of equal width, as shares of `total`. */
export function drawHistogram(box, edges, counts, total) {
  const bins = counts.length, marked = new Set([0, 1, 2, 3, 4].map((quarter) => Math.round((quarter * bins) / 4)));
  const single = edges[0] === edges[bins];
  const labels = single ? [[0.5, `all ${short(edges[0])}`]] : [...marked].map((bin) => [bin / bins, short(edges[bin])]);
  const { x, y, frame } = axes(box, 0, Math.max(...counts) / total, percent, labels);
  const bars = counts.map((count, bin) => {
    const [left, right] = single ? [x(0.47), x(0.53)] : [x(bin / bins), x((bin + 1) / bins)];
    const top = y(count / total), tip = `${short(edges[bin])} to ${short(edges[bin + 1])}: ${percent(count / total)}`;
    const place = { x: left + 1, y: top, width: Math.max(right - left - 2, 1), height: y(0) - top, rx: 1.5 };
    return svg("rect", place, svg("title", {}, tip));
  });
  show(box, svg("svg", {}, ...frame, ...bars));
}
