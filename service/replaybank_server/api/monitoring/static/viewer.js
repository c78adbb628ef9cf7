// The schema, and stepping through the stored rows. A row is read only when someone asks for it.

import { byId, html, show } from "./dom.js";
import { short, whole } from "./format.js";
import { numbers } from "./msgpack.js";
import { get, Refusal } from "./requests.js";
import { asPictures, asText, onlyRow } from "./values.js";

const PLAY_MS = 125;
const NEWEST = Number.MAX_SAFE_INTEGER; // The server gives the stored row that is nearest to an id.

let info = null;
let row = null;
let problem = "";
let wanted = null; // The request that comes next. A dragged slider replaces it, so only one is ever under way.
let loading = false;
let player = null;
let moves = 0; // Those made by hand. One of them overrules a step that is under way.

export function showViewer(latest) {
  // Another buffer, one that took this one's name, or one that has been emptied.
  const stale = info?.name !== latest.name || latest.first_id < info.first_id || !latest.stored_rows
    || JSON.stringify(info.schema) !== JSON.stringify(latest.schema);
  info = latest;
  if (stale) {
    [row, problem, wanted] = [null, "", null];
    pause();
    showRow();
  }
  if (!row && !problem && !loading && info.stored_rows) load(NEWEST);
  showPlace();
}

async function load(id) {
  wanted = { name: info.name, id };
  if (loading) return;
  loading = true;
  while (wanted) {
    const { name, id } = wanted;
    wanted = null;
    const reply = await get(`buffers/${name}/row?id=${id}`).catch((error) => error);
    if (name !== info.name) continue;
    if (reply instanceof Error) {
      pause();
      // Without a connection, the page says so already and the row stays.
      if (reply instanceof Refusal) [row, problem] = [null, reply.status === 400 ? reply.message : ""];
    } else {
      [row, problem] = [{ ...reply, id: numbers(reply.ids)[0] }, ""];
    }
    showRow();
    showPlace();
  }
  loading = false;
}

const following = () => byId("follow").checked && row && numbers(row.streams)[0];

/** The id one step away, or null at an end. */
function neighbour(direction, inStream = following()) {
  if (!row) return null;
  if (inStream) return direction > 0 ? row.next : row.previous;
  const position = row.id + direction - info.first_id;
  return (direction > 0 ? position < info.stored_rows : position >= 0) ? row.id + direction : null;
}

async function step(direction) {
  const move = moves;
  if (direction > 0 && following() && row.next === null) await load(row.id); // The stream may have grown since.
  if (move !== moves) return;
  const id = neighbour(direction);
  if (id === null) pause();
  else load(id);
}

function play() {
  player = setInterval(() => loading || document.hidden || step(1), PLAY_MS);
  show(byId("play"), "Pause");
}

function pause() {
  clearInterval(player);
  player = null;
  show(byId("play"), "Play");
}

function showPlace() {
  const slider = byId("position");
  byId("controls").disabled = !info.stored_rows;
  byId("back").disabled = neighbour(-1) === null;
  byId("forward").disabled = (neighbour(1) ?? neighbour(1, false)) === null;
  byId("play").disabled = !player && byId("forward").disabled;
  if (!row) return show(byId("place"), problem || (info.stored_rows ? "" : "no rows"));
  const position = row.id - info.first_id, [priority] = numbers(row.priorities), [stream] = numbers(row.streams);
  const size = Math.max(info.stored_rows, position + 1);
  if (!slider.matches(":active")) Object.assign(slider, { max: size - 1, value: position });
  const parts = [
    position < 0 ? "no longer stored" : `row ${whole(position + 1)} of ${whole(size)}`,
    `id ${row.id}`,
    stream && `stream ${stream}`,
    !Number.isNaN(priority) && `priority ${short(priority)}`,
  ];
  show(byId("place"), parts.filter(Boolean).join(" · "));
}

function showRow() {
  const lines = [], figures = [];
  for (const [name, { dtype, shape }] of Object.entries(info.schema ?? {})) {
    const value = row && name in row.rows ? onlyRow(row.rows[name]) : "";
    const cells = [name, dtype, `(${shape.map((size) => size ?? "any").join(", ")})`, asText(value)];
    lines.push(html("tr", {}, ...cells.map((cell) => html("td", {}, cell))));
    const pictures = asPictures(value);
    if (pictures.length) figures.push(html("figure", {}, html("div", {}, ...pictures), html("figcaption", {}, name)));
  }
  if (!info.schema) lines.push(html("tr", {}, html("td", { colspan: 4 }, "The first append sets the schema.")));
  show(byId("fields"), ...lines);
  byId("pictures").replaceChildren(...figures); // Canvases compare as equal whatever they show.
}

/** A move by hand stops the player, which would undo it. */
const byHand = (move) => (event) => {
  moves += 1;
  pause();
  move(event);
};

byId("oldest").onclick = byHand(() => load(0));
byId("newest").onclick = byHand(() => load(NEWEST));
byId("back").onclick = byHand(() => step(-1));
byId("forward").onclick = byHand(() => step(1));
byId("play").onclick = () => (player ? pause() : play());
byId("follow").onchange = showPlace;
byId("position").oninput = byHand((event) => load(info.first_id + event.target.valueAsNumber));
