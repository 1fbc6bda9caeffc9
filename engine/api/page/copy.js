// What a code block's Copy button does.

const OUTCOME_MS = 2000;

export async function copyCode(button, code) {
  button.textContent = (await copy(code)) ? "Copied" : "Not copied";
  setTimeout(() => (button.textContent = "Copy"), OUTCOME_MS);
}

async function copy(code) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    return true;
  } catch {
    return copyBySelecting(code); // Over plain http, a page from another host has no navigator.clipboard.
  }
}

/** If the browser refuses this too, the code stays selected for the user's own Ctrl+C. */
function copyBySelecting(code) {
  const asPlainText = (event) => {
    event.clipboardData.setData("text/plain", code.textContent);
    event.preventDefault();
  };
  getSelection().selectAllChildren(code);
  document.addEventListener("copy", asPlainText);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", asPlainText);
  if (copied) {
    getSelection().removeAllRanges();
  }
  return copied;
}
