// Draws one turn: its question, and its reply or the two of a comparison.

import { describeComparison, describeReply } from "./captions.js";
import { addElement, followEnd, say, setText } from "./dom.js";
import { MarkdownView } from "./markdown-view.js";

export class TurnView {
  #turn;
  #element;
  #earlierDrawn = 0;
  #replies = [];
  #verdict = null;

  constructor(parent, turn) {
    this.#turn = turn;
    const element = addElement(parent, "article", "turn");
    this.#element = element;
    addElement(element, "p", "user", turn.question);
    if (turn.baseline) {
      const comparison = addElement(element, "div", "comparison");
      this.#addColumn(comparison, "Speculation off", turn.baseline);
      this.#addColumn(comparison, "Speculation on", turn.reply);
      this.#verdict = addElement(element, "p", "verdict");
    } else {
      this.#replies.push(new ReplyView(element, turn.reply));
    }
    this.update();
  }

  update() {
    for (const reply of this.#turn.earlier?.slice(this.#earlierDrawn) ?? []) {
      this.#addEarlier(reply);
    }
    for (const reply of this.#replies) {
      reply.update();
    }
    if (this.#verdict) {
      say(this.#verdict, describeComparison(this.#turn));
    }
  }

  #addEarlier(reply) {
    const details = addElement(this.#element, "details", "earlier");
    addElement(details, "summary", "", "An earlier answer, whose text differs");
    this.#replies.push(new ReplyView(details, reply));
    this.#earlierDrawn++;
  }

  #addColumn(comparison, title, reply) {
    const column = addElement(comparison, "section");
    addElement(column, "h2", "", title);
    this.#replies.push(new ReplyView(column, reply));
  }
}

class ReplyView {
  #reply;
  #text;
  #note;
  #markdown = null;
  #drawn = { run: 0, length: 0, kind: null };

  constructor(parent, reply) {
    this.#reply = reply;
    this.#text = addElement(parent, "div", "assistant");
    this.#note = addElement(parent, "p", "note");
  }

  update() {
    followEnd(this.#text, () => this.#drawRuns());
    setText(this.#note, describeReply(this.#reply));
    this.#note.classList.toggle("failed", this.#reply.state === "failed");
  }

  /** A reply grows only at its end, so every run before the last one drawn is as it was. */
  #drawRuns() {
    const runs = this.#reply.runs;
    for (let index = this.#drawn.run; index < runs.length; index++) {
      const { kind, text, source } = runs[index];
      if (kind !== this.#drawn.kind) {
        this.#markdown?.draw();
        this.#markdown = new MarkdownView(addElement(this.#text, "div", kind));
      }
      this.#markdown.append(text.slice(index === this.#drawn.run ? this.#drawn.length : 0), source);
      this.#drawn = { run: index, length: text.length, kind };
    }
    this.#markdown?.draw();
  }
}
