// One buffer's figures and charts.

import { drawHistogram, drawLines } from "./charts.js";
import { bar, byId, html, show } from "./dom.js";
import { bytes, counted, duration, percent, short, whole } from "./format.js";
import { numbers } from "./msgpack.js";

export function showBuffer(info) {
  const stepsPerDraw = info.sequences?.length ?? 1;
  show(byId("name"), info.name);
  show(byId("settings"), ...settings(info).map((setting) => html("span", {}, setting)));
  show(byId("figures"), ...figures(info, stepsPerDraw));
  show(byId("waiting"), ...(info.waiting.length ? info.waiting.map(waitingLine) : ["Nobody is waiting."]));
  showTraffic(info.traffic, stepsPerDraw);
  showReturns(info);
  const unweighted = info.kind === "queue" ? "A queue has no priorities." : "This buffer samples uniformly.";
  const noPriorities = info.kind === "prioritized" ? "No row can be drawn yet." : unweighted;
  showHistogram(byId("priorities"), info.priorities, noPriorities, (rows) => `of ${counted(rows, "stored row")}`);
  const ageNote = (rows) => `in rows, over ${counted(rows, "recent draw")}`;
  showHistogram(byId("ages"), info.ages, "Nothing has been sampled yet.", ageNote);
}

function settings(info) {
  return [
    info.kind,
    info.kind === "prioritized" && `alpha ${info.alpha}`,
    info.sequences && `windows of ${info.sequences.length}`,
    info.min_size && `min_size ${whole(info.min_size)}`,
    info.max_bytes && `max_bytes ${bytes(info.max_bytes)}`,
    info.shard && `shard ${info.shard[0] + 1} of ${info.shard[1]}`,
    info.durable ? `${bytes(info.bytes.disk)} on disk` : "not durable",
  ].filter(Boolean);
}

function figures(info, stepsPerDraw) {
  const { rates, counters, bytes: { stored, raw } } = info;
  const ratio = ({ sampled, unused, appended }) => (appended ? short(((sampled - unused) * stepsPerDraw) / appended) : "–");
  const compression = raw > stored ? `${short(raw / stored)}× smaller than ${bytes(raw)}` : `${bytes(raw)} as plain arrays`;
  const target = info.samples_per_insert ? `, target ${short(info.samples_per_insert)}` : "";
  const overall = counters.appended ? `${ratio(counters)} overall` : "sampled per appended";
  const stale = counters.stale ? `, ${short(counters.stale)} stale updates` : "";
  const fill = info.size / info.capacity;
  return [
    figure("Fill", percent(fill), `${whole(info.size)} of ${whole(info.capacity)} rows`, bar(fill)),
    figure("Stored", bytes(stored), compression),
    figure("Appended steps", `${short(rates.appended)}/s`, `${short(counters.appended)} in all`),
    figure("Sampled steps", `${short(rates.sampled * stepsPerDraw)}/s`, `${short(counters.sampled * stepsPerDraw)} in all${stale}`),
    figure("Replay ratio", ratio(rates), `${overall}${target}`),
  ];
}

function figure(label, value, note, ...more) {
  const parts = [html("small", {}, label), html("strong", {}, value), html("small", {}, note), ...more];
  return html("section", { class: "card", "aria-label": label }, ...parts);
}

function waitingLine({ call, callers, seconds, reason }) {
  return html("p", {}, html("b", {}, `${counted(callers, "caller")} waiting to ${call}`), ` for ${duration(seconds)}: ${reason}`);
}

function showTraffic(traffic, stepsPerDraw) {
  if (!traffic.length) return show(byId("traffic"), "Measuring.");
  const line = (name, steps) => ({ name, points: traffic.map((second) => ({ ago: second.ago, value: second[name] * steps })) });
  drawLines(byId("traffic"), [line("sampled", stepsPerDraw), line("appended", 1)], { fromZero: true });
}

function showReturns({ returns, episodes }) {
  const box = byId("returns"), latest = returns.at(-1);
  caption(box, latest ? `mean and range of ${counted(episodes, "episode")}, latest ${short(latest.mean)}` : "");
  if (!latest) return show(box, "No episode has ended yet. Returns need a stream, a reward and end flags.");
  drawLines(box, [{ name: "return", points: returns.map((span) => ({ ...span, value: span.mean })) }], { fromZero: false });
}

function showHistogram(box, histogram, absence, note) {
  if (!histogram) {
    caption(box, "");
    return show(box, absence);
  }
  const { logarithmic, zeros } = histogram, counts = numbers(histogram.counts);
  const total = counts.reduce((sum, count) => sum + count, zeros);
  caption(box, [note(total), logarithmic && "log scale", zeros && `${percent(zeros / total)} at 0`].filter(Boolean).join(", "));
  drawHistogram(box, numbers(histogram.edges), counts, total);
}

const caption = (box, text) => show(box.parentNode.querySelector("small"), text);
