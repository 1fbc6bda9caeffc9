// Draws Markdown that grows at its end. Only the last blocks are parsed again, and only what differs is touched.

import { copyCode } from "./copy.js";
import { parseBlocks } from "./markdown.js";

// The last block may yet join the one before it, as "2" joins a list when its full stop comes.
const OPEN_BLOCKS = 2;

export class MarkdownView {
  #element;
  #text = ""; // Of the open blocks, as are the sources and the nodes.
  #sources = [];
  #nodes = [];
  #grown = false;

  constructor(element) {
    this.#element = element;
    element.addEventListener("click", ({ target }) => {
      if (target.matches(".copy")) {
        copyCode(target, target.closest("figure").querySelector("code"));
      }
    });
  }

  append(text, source) {
    this.#text += text;
    for (let unit = 0; unit < text.length; unit++) {
      this.#sources.push(source);
    }
    this.#grown ||= text !== "";
  }

  draw() {
    if (!this.#grown) {
      return;
    }
    this.#grown = false;
    const blocks = parseBlocks(this.#text, this.#sources);
    const nodes = blocks.map((block) => block.node);
    patchChildren(this.#element, this.#nodes, nodes);
    this.#nodes = nodes.slice(-OPEN_BLOCKS);
    if (blocks.length > OPEN_BLOCKS) {
      const { start } = blocks.at(-OPEN_BLOCKS);
      this.#text = this.#text.slice(start);
      this.#sources = this.#sources.slice(start);
    }
  }
}

/** Makes the parent's last children, drawn from `before`, show `after`. Each node is left with its `element`. */
function patchChildren(parent, before, after) {
  for (const [index, node] of after.entries()) {
    const old = before[index];
    if (old && isAlike(old, node)) {
      patch(old, node);
    } else if (old) {
      old.element.replaceWith(build(node));
    } else {
      parent.append(build(node));
    }
  }
  for (const old of before.slice(after.length)) {
    old.element.remove();
  }
}

function isAlike(old, node) {
  const names = Object.keys({ ...old.attributes, ...node.attributes });
  const sameAttributes = names.every((name) => old.attributes[name] === node.attributes[name]);
  return old.tag === node.tag && !old.children === !node.children && sameAttributes;
}

function patch(old, node) {
  node.element = old.element;
  if (node.children) {
    patchChildren(node.element, old.children, node.children);
  } else if (node.text !== old.text) {
    // The common start is left alone, so that a selection in it survives.
    let same = 0;
    while (same < old.text.length && old.text[same] === node.text[same]) {
      same++;
    }
    node.element.firstChild.replaceData(same, old.text.length - same, node.text.slice(same));
  }
}

function build(node) {
  const element = document.createElement(node.tag);
  for (const [name, value] of Object.entries(node.attributes)) {
    element.setAttribute(name, value);
  }
  if (element.dataset.source) {
    element.title = element.dataset.source;
  }
  if (node.children) {
    patchChildren(element, [], node.children);
  } else {
    element.append(node.text);
  }
  node.element = element;
  return element;
}
