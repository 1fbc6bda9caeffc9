// Turns Markdown into a tree of plain nodes, whose text keeps the sources that guessed it.
//
// A node has a `tag`, `attributes`, and either `children` or a `text`. The parser only ever gives tokens, never HTML.
// A tag is one of the parser's own, and the only attribute that a model can spell is a link's http(s) address.

import MarkdownIt from "./markdown-it.esm.min.mjs";

const parser = new MarkdownIt({ html: false, linkify: true });
// A reference could change a block long after it was drawn. Without text_join, an escape keeps its spelling.
parser.disable(["reference", "text_join"]);
parser.validateLink = (address) => /^https?:\/\//i.test(address);
parser.normalizeLinkText = (text) => text;

/** The top-level blocks, each with its `node` and its `start` in the text. `sources` has one for each UTF-16 unit. */
export function parseBlocks(text, sources) {
  const tinter = new Tinter(text, sources);
  const tokens = parser.parse(text, {});
  const root = element("div");
  addTokens([root], tokens, tinter);
  const openings = tokens.filter((token) => token.level === 0 && token.nesting >= 0);
  return root.children.map((node, index) => ({ node, start: tinter.startOfLine(openings[index].map[0]) }));
}

/** `open` is the stack of nodes that have not been closed. */
function addTokens(open, tokens, tinter) {
  for (const token of tokens) {
    if (token.map) {
      tinter.skipToLine(token.map[0] + (token.type === "fence" ? 1 : 0));
    }
    if (token.hidden) {
      continue; // The paragraphs of a tight list.
    }
    if (token.nesting > 0) {
      const node = token.type === "link_open" ? link(token.attrGet("href")) : container(token);
      open.at(-1).children.push(node);
      open.push(node);
    } else if (token.nesting < 0) {
      open.pop();
      if (token.type === "link_close" && !token.markup) {
        tinter.skipAddress();
      }
    } else if (token.type === "inline") {
      addTokens(open, token.children, tinter);
    } else {
      for (const node of leaves(token, tinter)) {
        open.at(-1).children.push(node);
      }
    }
  }
}

function container(token) {
  const node = element(token.tag);
  if (token.attrGet("start") !== null) {
    node.attributes.start = String(token.attrGet("start"));
  }
  // A table cell's "text-align:right" becomes a class, since the page's policy forbids inline styles.
  if (token.attrGet("style")) {
    node.attributes.class = token.attrGet("style").replace("text-align:", "");
  }
  return node;
}

function leaves(token, tinter) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return [codeBlock(token.info.trim().split(/\s/)[0], tinter.spans(token.content.replace(/\n$/, "")))];
    case "code_inline":
      return [element("code", {}, tinter.spans(token.content))];
    case "softbreak":
    case "hardbreak":
      return tinter.spans("\n");
    case "hr":
      return [element("hr")];
    case "image":
      return [imageLink(token, tinter)];
    case "text_special":
      return [span(token.content, tinter.take(token.markup)[0])];
    default:
      return tinter.spans(token.content);
  }
}

function codeBlock(language, spans) {
  const copy = { tag: "button", attributes: { type: "button", class: "copy", "aria-live": "polite" }, text: "Copy" };
  const caption = element("figcaption", {}, [span(language, null), copy]);
  return element("figure", {}, [caption, element("pre", {}, [element("code", {}, spans)])]);
}

/** An image is only named, since loading it would tell another site whatever the model put in its address. */
function imageLink(token, tinter) {
  const address = token.attrGet("src");
  const node = link(address, [span("Image: ", null), ...tinter.spans(token.content || address)]);
  tinter.skipAddress();
  return node;
}

function link(href, children = []) {
  if (!parser.validateLink(href)) {
    return element("span", {}, children); // The parser lets an empty address through.
  }
  return element("a", { href, target: "_blank", rel: "noopener noreferrer" }, children);
}

function element(tag, attributes = {}, children = []) {
  return { tag, attributes, children };
}

function span(text, source) {
  return { tag: "span", attributes: source ? { "data-source": source } : {}, text };
}

/** Finds each piece of text in the Markdown, in order, since the parser's tokens know only their lines. */
class Tinter {
  #text;
  #sources;
  #lineStarts = [0];
  #position = 0;

  constructor(text, sources) {
    this.#text = text;
    this.#sources = sources;
    for (const ending of text.matchAll(/\r\n?|\n/g)) {
      this.#lineStarts.push(ending.index + ending[0].length);
    }
  }

  startOfLine(line) {
    return this.#lineStarts[line] ?? this.#text.length;
  }

  skipToLine(line) {
    this.#position = this.startOfLine(line);
  }

  skipAddress() {
    const address = /[*_~` ]*\]\([^)\n]*\)/y;
    address.lastIndex = this.#position;
    if (address.test(this.#text)) {
      this.#position = address.lastIndex;
    }
  }

  /** The source of each unit of the piece. A line that the parser respelled, as it may a tab, has none. */
  take(piece) {
    return piece.split(/(\n)/).flatMap((part) => {
      const start = this.#text.indexOf(part, this.#position);
      if (start < 0) {
        return Array(part.length).fill(null);
      }
      this.#position = start + part.length;
      return this.#sources.slice(start, this.#position);
    });
  }

  spans(piece) {
    const sources = this.take(piece);
    const spans = [];
    let start = 0;
    for (let end = 1; end <= piece.length; end++) {
      if (end === piece.length || sources[end] !== sources[start]) {
        spans.push(span(piece.slice(start, end), sources[start]));
        start = end;
      }
    }
    return spans;
  }
}
