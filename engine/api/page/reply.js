// Streams one reply from the server into its place in the conversation.

import { streamChat } from "./client.js";
import { appendRun } from "./conversation.js";

/** The reason with which a reply is aborted when the user reloads or leaves. */
export const PAGE_LEFT = Symbol("page left");

/** Calls `onChange` whenever the reply has changed. How it ended is left in its `state`. */
export async function receiveReply(reply, fields, signal, onChange) {
  const tokens = new TokenText();
  reply.state = "running";
  onChange();
  try {
    for await (const chunk of streamChat(fields, signal)) {
      signal.throwIfAborted();
      addChunk(reply, chunk, tokens);
      onChange();
    }
    reply.state = "finished";
  } catch (error) {
    if (reply.finishReason && reply.timings) {
      reply.state = "finished"; // Only the stream's closing mark is missing.
    } else if (signal.aborted) {
      reply.state = signal.reason === PAGE_LEFT ? "interrupted" : "stopped";
    } else {
      reply.state = "failed";
      reply.error = error.message;
    }
  }
  onChange();
}

/** Has the server read the history while the user types. What they are typing stays here until they send it. */
export async function sendAhead(fields, signal) {
  try {
    for await (const _ of streamChat({ ...fields, max_tokens: 1 }, signal));
  } catch {
    // The question itself will report whatever is wrong.
  }
}

function addChunk(reply, chunk, tokens) {
  const { delta, sources, finish_reason: finishReason } = chunk.choices[0];
  tokens.add(sources);
  const texts = { reasoning: delta.reasoning_content, content: delta.content };
  for (const [kind, text] of Object.entries(texts)) {
    for (const run of tokens.take(text ?? "")) {
      appendRun(reply, { kind, ...run });
    }
  }
  reply.finishReason = finishReason ?? reply.finishReason;
  reply.progress = chunk.prompt_progress ?? reply.progress;
  reply.timings = chunk.timings ?? reply.timings;
}

/**
 * What the tokens spell, and who guessed each character. It serves only to tint the reply's text, which may lag behind
 * the tokens and lacks their markup.
 */
class TokenText {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #text = "";
  #sources = []; // One for each UTF-16 unit of the text.

  add(tokens) {
    for (const { source, bytes } of tokens) {
      const spelled = this.#decoder.decode(new Uint8Array(bytes), { stream: true });
      this.#text += spelled;
      this.#sources.push(...Array(spelled.length).fill(source));
    }
  }

  /** Cuts the next text of the reply into runs with one source each. */
  take(text) {
    const start = this.#text.indexOf(text);
    if (start < 0) {
      return [{ text, source: null }];
    }
    const end = start + text.length;
    const runs = [];
    for (let index = start; index < end; index++) {
      const source = this.#sources[index];
      if (runs.at(-1)?.source !== source) {
        runs.push({ text: "", source });
      }
      runs.at(-1).text += this.#text[index];
    }
    this.#text = this.#text.slice(end);
    this.#sources.splice(0, end);
    return runs;
  }
}
