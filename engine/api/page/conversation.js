// The conversation as plain data. The screen, the history that is sent and the stored copy are all made from it.
//
// A turn has a `question`, a `reply`, and in a comparison a `baseline`: the same request without speculation.
// A reply's text is a list of runs, each with a `kind` (reasoning or content), a `text`, and the `source` that
// guessed it or null. Its `state` is waiting, running, finished, stopped, interrupted (the page was left), skipped or
// failed. A turn that was asked again keeps its `earlier` finished replies, if their text was another.

import { load, save } from "./storage.js";

export function newSalt() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

export function newTurn(question, comparing) {
  return { question, reply: newReply(), baseline: comparing ? newReply() : null };
}

export function repliesOf(turn) {
  return turn.baseline ? [turn.reply, turn.baseline] : [turn.reply];
}

export function textOf(reply, kind) {
  const runs = reply.runs.filter((run) => run.kind === kind);
  return runs.map((run) => run.text).join("");
}

export function appendRun(reply, run) {
  const last = reply.runs.at(-1);
  if (last?.kind === run.kind && last.source === run.source) {
    last.text += run.text;
  } else {
    reply.runs.push(run);
  }
}

/** Only a turn that was stored in mid-reply can have a reply that is still running. */
export function endUnfinished(turn) {
  for (const reply of repliesOf(turn)) {
    reply.state = { waiting: "skipped", running: "interrupted" }[reply.state] ?? reply.state;
  }
}

export function haveSameText(one, other) {
  return ["reasoning", "content"].every((kind) => textOf(one, kind) === textOf(other, kind));
}

/** Which turn stands when a question has been asked again. Either way, every finished answer is in it. */
export function keptOf(replaced, turn) {
  if (isUnanswered(turn) || (isFinished(replaced.reply) && !isFinished(turn.reply))) {
    return replaced;
  }
  const answers = repliesOf(turn).filter(isFinished);
  const earlier = [];
  for (const reply of [...(replaced.earlier ?? []), ...repliesOf(replaced).filter(isFinished)]) {
    if (![...answers, ...earlier].some((kept) => haveSameText(kept, reply))) {
      earlier.push(reply);
    }
  }
  turn.earlier = earlier;
  return turn;
}

/** A turn that was stopped or failed before its first word has no place in a history. */
export function isUnanswered(turn) {
  return !isFinished(turn.reply) && turn.reply.runs.length === 0;
}

export function messagesOf(earlierTurns, question) {
  const messages = [];
  for (const turn of earlierTurns) {
    const answer = { role: "assistant", content: textOf(turn.reply, "content") };
    const reasoning = textOf(turn.reply, "reasoning");
    if (reasoning) {
      answer.reasoning_content = reasoning;
    }
    messages.push({ role: "user", content: turn.question }, answer);
  }
  messages.push({ role: "user", content: question });
  return messages;
}

/** The seed is the tab's for good, so that a question asked again has the same answer, with speculation or without. */
export function loadConversation() {
  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  return load("conversation") ?? { turns: [], draft: "", speculating: true, salt: newSalt(), seed };
}

export function saveConversation(conversation) {
  return save("conversation", conversation);
}

function isFinished(reply) {
  return reply.state === "finished";
}

function newReply() {
  return { runs: [], state: "waiting", finishReason: null, timings: null, error: null };
}
