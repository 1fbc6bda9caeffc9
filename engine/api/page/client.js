// The page's requests to the server, and the key that they carry.

import { load, save } from "./storage.js";

const SILENCE_MS = 3000;
const EVENT_PREFIX = "data: ";

let key = passwordInAddress() || (load("key") ?? "");

/** Its message is for the user. */
export class ServerError extends Error {
  constructor(message, status = null) {
    super(message);
    this.status = status;
  }
}

export function useKey(given) {
  key = given;
  save("key", key);
}

/** Has the browser send its own password from now on, by Basic authentication. It may show its box for that. */
export async function requestPassword() {
  useKey("");
  try {
    await fetch(route("login"));
  } catch {
    // The page's own form remains.
  }
}

export async function fetchPipeline() {
  const signal = AbortSignal.timeout(SILENCE_MS);
  try {
    const response = await request("page/pipeline", { signal });
    return await response.json();
  } catch (error) {
    if (signal.aborted) {
      throw new ServerError("the server is silent: it does not answer, and may be paused or cut off");
    }
    throw error instanceof ServerError ? error : new ServerError("what answers at this address is not Farstage");
  }
}

/** Yields a reply's chunks, and throws unless the reply comes to its end. */
export async function* streamChat(fields, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...fields, stream: true, return_sources: true, return_progress: true }),
    signal,
  });
  for await (const data of eventsOf(response)) {
    if (data === "[DONE]") {
      return;
    }
    const chunk = JSON.parse(data);
    if (chunk.error) {
      throw new ServerError(chunk.error.message);
    }
    yield chunk;
  }
  throw new ServerError("the connection broke before the reply ended");
}

/** As in http://:KEY@host/. A browser would send it only once challenged. */
function passwordInAddress() {
  const { password } = new URL(document.URL);
  try {
    return decodeURIComponent(password);
  } catch {
    return password; // It has a % that stands for itself.
  }
}

/** A page that was opened with a password in its address may not pass that on to fetch. */
function route(path) {
  return new URL(path, location.origin + location.pathname);
}

async function request(path, options) {
  const headers = { ...options.headers };
  if (key) {
    headers.Authorization = `Bearer ${key}`;
  }
  let response;
  try {
    response = await fetch(route(path), { ...options, headers });
  } catch {
    throw new ServerError("the server is gone: it has stopped, or cannot be reached");
  }
  if (!response.ok) {
    throw new ServerError(await reasonOf(response), response.status);
  }
  return response;
}

async function reasonOf(response) {
  if (response.status === 401) {
    return key ? "the server does not accept that API key" : "this server needs an API key";
  }
  // A proxy's refusal is seldom JSON.
  const body = await response.json().catch(() => null);
  return body?.error?.message ?? `the server answered ${response.status} ${response.statusText}`.trim();
}

/** The data of each event. It ends early if the connection breaks. */
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) {
      return;
    }
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) {
      if (event.startsWith(EVENT_PREFIX)) {
        yield event.slice(EVENT_PREFIX.length);
      }
    }
  }
}
