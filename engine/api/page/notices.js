// The notice above the box. Each is shown under the name of its cause, and withdrawn when that cause ends.

import { byId, say } from "./dom.js";

const notices = new Map();

export function showNotice(cause, text) {
  notices.set(cause, text);
  draw();
}

export function withdrawNotices(...causes) {
  for (const cause of causes) {
    notices.delete(cause);
  }
  draw();
}

function draw() {
  say(byId("notice"), [...notices.values()].join(" "));
}
