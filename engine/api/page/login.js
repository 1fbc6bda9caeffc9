// Asks for the API key, for as long as the server refuses the page's requests.

import { requestPassword, useKey } from "./client.js";
import { byId } from "./dom.js";

const form = byId("login");
const field = byId("key");

form.addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(field.value.trim());
  field.value = "";
});
byId("basic").addEventListener("click", requestPassword);

export function showLogin() {
  if (!form.hidden) {
    return;
  }
  form.hidden = false;
  field.focus();
}

export function hideLogin() {
  if (form.hidden) {
    return;
  }
  form.hidden = true;
  byId("text").focus();
}
