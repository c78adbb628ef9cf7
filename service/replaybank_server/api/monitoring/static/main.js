// The list of buffers, and the poll: once a second, while the tab is visible, for the chosen buffer only.

import { showBuffer } from "./buffer.js";
import { bar, byId, html, show } from "./dom.js";
import { bytes, short } from "./format.js";
import { get, Refusal } from "./requests.js";
import { showViewer } from "./viewer.js";

const POLL_MS = 1000;

let timer = null;
let latestPoll = 0;
let answeredAt = null;

async function poll() {
  clearTimeout(timer);
  const thisPoll = ++latestPoll;
  if (document.hidden) return;
  const state = await read().catch((error) => error);
  if (thisPoll !== latestPoll) return;
  timer = setTimeout(poll, POLL_MS);
  if (state instanceof Refusal && [404, 409].includes(state.status)) return; // Deleted between the two requests.
  showConnection(state instanceof Error ? state : null);
  if (!(state instanceof Error)) showServer(state);
}

async function read() {
  const overview = await get("buffers");
  const chosen = overview.buffers.find(({ name }) => `#${name}` === location.hash) ?? overview.buffers[0];
  return { ...overview, info: chosen && (await get(`buffers/${chosen.name}`)) };
}

function showConnection(error) {
  document.body.classList.toggle("disconnected", Boolean(error));
  show(byId("status"), error ? "Disconnected" : "Live");
  byId("trouble").hidden = !error;
  if (!error) return void (answeredAt = new Date());
  const cause = error instanceof Refusal ? `The server refuses this page: ${error.message}.` : "The server does not answer.";
  const age = answeredAt ? ` The figures below are from ${answeredAt.toLocaleTimeString()}.` : "";
  show(byId("trouble"), `${cause}${age} Trying again.`);
}

function showServer({ buffers, unreadable, memory, info }) {
  const gauge = (label, used, limit, spell, unit) => [
    html("b", {}, label), html("small", {}, `${spell(used)} of ${spell(limit)} ${unit}`), bar(used / limit),
  ];
  const link = ({ name, size, capacity }) =>
    html("a", { href: `#${name}`, "aria-current": name === info.name }, ...gauge(name, size, capacity, short, "rows"));
  show(byId("buffers"), ...buffers.map(link));
  show(byId("memory"), ...gauge("Server memory", memory.reserved, memory.limit, bytes, "reserved"));
  show(byId("unreadable"), ...Object.values(unreadable).map((reason) => html("p", { class: "alert" }, reason)));
  byId("welcome").hidden = Boolean(info) || Object.keys(unreadable).length > 0;
  byId("buffer").hidden = !info;
  document.title = info ? `${info.name} · replaybank` : "replaybank";
  if (info) {
    showBuffer(info);
    showViewer(info);
  }
}

document.addEventListener("visibilitychange", poll);
window.addEventListener("hashchange", poll);
poll();
