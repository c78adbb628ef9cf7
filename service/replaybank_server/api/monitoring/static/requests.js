// Asking the server. The browser adds the token that it prompted for.

import { decode } from "./msgpack.js";

const TIMEOUT_MS = 5000;

/** The server answered, and said no. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function get(path) {
  // Relative, for a proxy's prefix; but fetch refuses a URL with the credentials that the page's own may hold.
  const url = new URL(`dashboard/${path}`, location.origin + location.pathname);
  // Msgpack spares the server from spelling out every pixel.
  const options = { headers: { accept: "application/msgpack" }, cache: "no-store" };
  const response = await fetch(url, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.headers.get("content-type") !== "application/msgpack") throw new Error(`status ${response.status}`);
  const reply = decode(await response.arrayBuffer());
  if (!response.ok) throw new Refusal(response.status, reply.message);
  return reply;
}
