// Everything that a user, a model or a server says goes in as text nodes, and so stays text.

const NEAR_END_PIXELS = 40;
const REST_PER_DRAWING = 3; // Drawing takes at most a quarter of the time, however long a block grows.

export function byId(id) {
  return document.getElementById(id);
}

export function addElement(parent, tag, className = "", text = "") {
  const element = document.createElement(tag);
  element.className = className;
  element.textContent = text;
  parent.append(element);
  return element;
}

/** Leaves the same text alone, so that a selection survives and a screen reader does not repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) {
    element.textContent = text;
  }
}

/** An element with nothing to say is hidden. */
export function say(element, text) {
  setText(element, text);
  element.hidden = !text;
}

export function scrollToEnd(element) {
  element.scrollTop = element.scrollHeight;
}

/** Makes a change, and keeps the element's end in view unless the reader has scrolled away from it. */
export function followEnd(element, change) {
  const following = showsEnd(element, element.clientHeight);
  change();
  if (following) {
    scrollToEnd(element);
  }
}

/** The same when the element gets less room, as it does when an error or a phone's keyboard appears. */
export function followEndOnResize(element) {
  let heightBefore = element.clientHeight;
  const observer = new ResizeObserver(() => {
    if (showsEnd(element, heightBefore)) {
      scrollToEnd(element);
    }
    heightBefore = element.clientHeight;
  });
  observer.observe(element);
}

/** Gives a function that asks for a drawing. Those that come fast are joined, so that drawing leaves time for input. */
export function paced(draw) {
  let due = false;
  let restedAt = 0;
  const drawNow = () => {
    due = false;
    const start = performance.now();
    draw();
    const end = performance.now();
    restedAt = end + REST_PER_DRAWING * (end - start);
  };
  return () => {
    if (!due) {
      due = true;
      setTimeout(() => requestAnimationFrame(drawNow), restedAt - performance.now());
    }
  };
}

function showsEnd(element, height) {
  return element.scrollTop + height > element.scrollHeight - NEAR_END_PIXELS;
}

/** "1 trip", "2 trips". */
export function counted(count, noun) {
  return count === 1 ? `1 ${noun}` : `${count} ${noun}s`;
}

/** The server's messages are clauses, with no capital and no full stop. */
export function sentence(clause) {
  const capitalised = clause.charAt(0).toUpperCase() + clause.slice(1);
  return /[.!?]$/.test(clause) ? capitalised : `${capitalised}.`;
}
