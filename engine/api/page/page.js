// The chat: what the box and the buttons do to the conversation.

import {
  endUnfinished,
  isUnanswered,
  keptOf,
  loadConversation,
  messagesOf,
  newSalt,
  newTurn,
  repliesOf,
  saveConversation,
} from "./conversation.js";
import { addElement, byId, followEnd, followEndOnResize, paced, scrollToEnd, sentence } from "./dom.js";
import { showNotice, withdrawNotices } from "./notices.js";
import { PAGE_LEFT, receiveReply, sendAhead } from "./reply.js";
import { strategyWhenOn, watchServer } from "./status.js";
import { TurnView } from "./turn-view.js";

const chat = byId("chat");
const box = byId("text");
const speculate = byId("speculate");

const conversation = loadConversation();
let running = null; // The AbortController of the turn that is being answered.
let ahead = null; // That of the history's request, once it has been sent ahead of the next question.
let cleared = null; // The turns and the salt that Clear took, until the next question or a reload.

function send() {
  if (box.value.trim()) {
    ask(newTurn(takeDraft(), false));
  }
}

/** With an empty box it asks the last question again, and the comparison takes that turn's place. */
function compare() {
  if (box.value.trim()) {
    ask(newTurn(takeDraft(), true));
  } else if (conversation.turns.length) {
    const replaced = conversation.turns.pop();
    ask({ ...newTurn(replaced.question, true), replaced });
  } else {
    showNotice("empty box", "Type a message first. Compare answers it with speculation off and on.");
  }
}

/** It takes a new tenant too, or the same question would just be copied from the last answer. */
function clear() {
  running?.abort();
  stopSendingAhead();
  if (conversation.turns.length) {
    cleared = { turns: conversation.turns, salt: conversation.salt };
  }
  conversation.turns = [];
  conversation.salt = newSalt();
  withdrawNotices("empty box", "request");
  drawConversation();
  remember();
}

function undoClear() {
  Object.assign(conversation, cleared);
  cleared = null;
  withdrawNotices("empty box");
  settleLastTurn();
  drawConversation();
  remember();
}

async function ask(turn) {
  const fields = { messages: messagesOf(conversation.turns, turn.question), seed: conversation.seed };
  conversation.turns.push(turn);
  setRunning(new AbortController());
  cleared = null;
  withdrawNotices("empty box", "request");
  const view = drawConversation().at(-1);
  remember();

  const redraw = () => followEnd(chat, () => view.update());
  const redrawSoon = paced(redraw);
  const receive = (reply, speculation, salt) =>
    receiveReply(reply, { ...fields, speculation, cache_salt: salt }, running.signal, redrawSoon);
  if (turn.baseline) {
    // Each is a tenant of its own, so that neither copies the other's text or finds its prompt cached.
    await receive(turn.reply, strategyWhenOn(), newSalt());
    if (turn.reply.state === "finished") {
      await receive(turn.baseline, "off", newSalt());
    }
  } else {
    await receive(turn.reply, speculate.checked ? strategyWhenOn() : "off", conversation.salt);
  }

  setRunning(null);
  settleLastTurn();
  if (conversation.turns.includes(turn)) {
    redraw();
  } else {
    drawConversation();
    if (turn.reply.error) {
      showNotice("request", sentence(`the last request failed: ${turn.reply.error}`));
    }
  }
  if (repliesOf(turn).some((reply) => reply.state === "failed")) {
    scrollToEnd(chat);
  }
  remember();
}

/** Ends it as it stands. If it got no answer it is taken back, so that the screen still shows just the history. */
function settleLastTurn() {
  const turn = conversation.turns.at(-1);
  if (!turn) {
    return;
  }
  const replaced = turn.replaced;
  delete turn.replaced;
  endUnfinished(turn);
  if (replaced) {
    conversation.turns.splice(-1, 1, keptOf(replaced, turn));
  } else if (isUnanswered(turn)) {
    conversation.turns.pop();
    box.value = box.value ? `${turn.question}\n${box.value}` : turn.question;
  }
}

function takeDraft() {
  const draft = box.value;
  box.value = "";
  return draft;
}

function drawConversation() {
  chat.replaceChildren();
  const views = conversation.turns.map((turn) => new TurnView(chat, turn));
  if (cleared) {
    addElement(chat, "button", "undo", "Undo Clear").addEventListener("click", undoClear);
  }
  scrollToEnd(chat);
  return views;
}

function onTyping() {
  withdrawNotices("empty box", "request");
  if (running || ahead || !conversation.turns.length) {
    return;
  }
  ahead = new AbortController();
  const fields = { messages: messagesOf(conversation.turns, "."), cache_salt: conversation.salt, speculation: "off" };
  sendAhead(fields, ahead.signal);
}

/** The server keeps what it has read. */
function stopSendingAhead() {
  ahead?.abort();
  ahead = null;
}

function setRunning(controller) {
  stopSendingAhead();
  running = controller;
  chat.ariaBusy = String(running !== null);
  byId("send").disabled = running !== null;
  byId("compare").disabled = running !== null;
  byId("stop").disabled = running === null;
}

function remember() {
  conversation.draft = box.value;
  conversation.speculating = speculate.checked;
  if (saveConversation(conversation)) {
    withdrawNotices("storage");
  } else {
    showNotice("storage", "This browser cannot store the conversation, so a reload will lose it.");
  }
}

/** A browser cuts a page's requests as it leaves, which would pass for a broken connection. */
function leave() {
  running?.abort(PAGE_LEFT);
  remember();
}

/** The second click of a double click does nothing, even if the first one's request has already ended. */
function onSingleClick(id, action) {
  byId(id).addEventListener("click", (event) => {
    if (event.detail < 2) {
      action();
    }
  });
}

function onKeyInBox(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) {
    return;
  }
  event.preventDefault();
  if (!running && !event.repeat) {
    send();
  }
}

onSingleClick("send", send);
onSingleClick("compare", compare);
onSingleClick("clear", clear);
onSingleClick("stop", () => running?.abort());
box.addEventListener("keydown", onKeyInBox);
box.addEventListener("input", onTyping);
// A phone may discard a hidden tab with no later event.
document.addEventListener("visibilitychange", remember);
// Some browsers cut the requests before pagehide, and some phones have no beforeunload.
window.addEventListener("beforeunload", leave);
window.addEventListener("pagehide", leave);

box.value = conversation.draft;
speculate.checked = conversation.speculating;
setRunning(null);
settleLastTurn();
drawConversation();
followEndOnResize(chat);
watchServer(() => withdrawNotices("request"));
