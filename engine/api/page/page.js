// Everything that a model or a server says goes in through textContent, and so stays text.
"use strict";

const POLL_MS = 500, POLLS_AVERAGED = 4;
const $ = (id) => document.getElementById(id);
// A page that was opened with a password in its address may not pass that on to fetch.
const route = (path) => new URL(path, location.origin + location.pathname);
const salt = () => crypto.getRandomValues(new Uint32Array(4)).join();
let messages = [], tenant = salt(), running = null, strategy = "auto";

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

async function* chunksOf(response) {
  if (!response.ok) throw new Error((await response.json()).error.message);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", next; !(next = await reader.read()).done; ) {
    const events = (pending + next.value).split("\n\n");
    pending = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: {"))) {
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function speedOf({ predicted_n: tokens, predicted_per_second: speed, round_trips: trips, prompt_ms: wait }) {
  const perTrip = trips ? `, ${((tokens - 1) / trips).toFixed(1)} per trip` : "";
  return `${tokens} tokens, ${speed.toFixed(1)} tok/s${perTrip}, the first after ${wait.toFixed(0)} ms`;
}

async function ask(text) {
  const chat = $("chat"), asked = [...messages, { role: "user", content: text }];
  add(chat, "p", "user", text);
  const shown = add(chat, "p", "assistant"), note = add(chat, "p", "note"), decoder = new TextDecoder();
  const reply = { role: "assistant", content: "", reasoning_content: "" };
  const speculation = $("speculate").checked ? strategy : "off";
  const body = JSON.stringify({ messages: asked, stream: true, return_sources: true, cache_salt: tenant, speculation });
  const { signal } = (running = new AbortController());
  $("send").textContent = "Stop";
  chat.scrollTop = chat.scrollHeight;
  try {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(route("v1/chat/completions"), { method: "POST", headers, body, signal });
    for await (const { choices: [{ delta, sources }], timings } of chunksOf(response)) {
      const following = chat.scrollTop + chat.clientHeight > chat.scrollHeight - 40;
      reply.content += delta.content;
      reply.reasoning_content += delta.reasoning_content ?? "";
      for (const { source, bytes } of sources) {
        const spelled = decoder.decode(new Uint8Array(bytes), { stream: true });
        const token = add(shown, "span", reply.reasoning_content && !reply.content ? "thought" : "", spelled);
        if (source) token.dataset.source = token.title = source;
      }
      if (timings) note.textContent = speedOf(timings);
      if (following) chat.scrollTop = chat.scrollHeight;
    }
  } catch (error) {
    note.textContent = signal.aborted ? "Stopped." : error.message;
    note.classList.toggle("error", !signal.aborted);
  }
  if (note.classList.contains("error")) $("text").value ||= text;
  else if (shown.isConnected) messages = [...asked, reply];
  running = null;
  $("send").textContent = "Send";
}

function showPipeline(pipeline, before) {
  strategy = pipeline.speculation === "off" ? "auto" : pipeline.speculation;
  $("model").textContent = pipeline.model;
  $("stages").replaceChildren();
  for (const [number, { layers, platform, address, onward_ms: onward }] of pipeline.stages.entries()) {
    add($("stages"), "li", "stage", `Stage ${number}: layers ${layers.join("–")}\n${platform} at ${address ?? "this host"}`);
    const last = number === pipeline.stages.length - 1;
    if (onward !== null) add($("stages"), "li", "link", `${last ? "↩" : "→"} ${onward ? onward.toFixed(1) : "…"} ms round trip`);
  }
  const speed = (1000 * (pipeline.tokens - before.tokens)) / (pipeline.at - before.at);
  $("speed").textContent = (speed > 0 ? speed : 0).toFixed(0);
  $("flights").textContent = pipeline.windows_in_flight;
  $("requests").textContent = pipeline.requests;
}

async function watch() {
  for (let polls = []; ; await new Promise((wake) => setTimeout(wake, POLL_MS))) {
    if (document.hidden) continue;
    let trouble = "The server does not answer.";
    try {
      const pipeline = { ...(await (await fetch(route("page/pipeline"))).json()), at: performance.now() };
      polls = [...polls.slice(-POLLS_AVERAGED), pipeline];
      showPipeline(pipeline, polls[0]);
      trouble = pipeline.trouble;
    } catch {
      polls = [];
    }
    Object.assign($("trouble"), { textContent: trouble, hidden: !trouble });
  }
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  const text = $("text").value;
  if (running) return running.abort();
  if (!text.trim()) return;
  $("text").value = "";
  ask(text);
};
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("form").requestSubmit();
};
// A new tenant too, or the same question would just be copied from the last answer.
$("clear").onclick = () => {
  running?.abort();
  [messages, tenant] = [[], salt()];
  $("chat").replaceChildren();
};
watch();
