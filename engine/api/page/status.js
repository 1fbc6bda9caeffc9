// The header: keeps asking the server how it is, and shows its trouble, its stages and its speed.

import { fetchPipeline } from "./client.js";
import { addElement, byId, counted, say, sentence, setText } from "./dom.js";
import { hideLogin, showLogin } from "./login.js";

const POLL_MS = 500;
const POLLS_AVERAGED = 4;
const ROOMY = "(min-width: 40rem) and (min-height: 36rem)";

let recentPolls = [];
let serversStrategy = null;

/** What a request should name to have speculation on, even if the server has it off. */
export function strategyWhenOn() {
  return serversStrategy && serversStrategy !== "off" ? serversStrategy : "auto";
}

/** Calls `onRecovery` whenever the server's trouble has ended. */
export async function watchServer(onRecovery) {
  byId("pipeline").open = matchMedia(ROOMY).matches;
  while (true) {
    if (!document.hidden) {
      const wasTroubled = !byId("trouble").hidden;
      await fetchPipeline().then(showState, showFailure);
      if (wasTroubled && byId("trouble").hidden) {
        onRecovery();
      }
    }
    await new Promise((wake) => setTimeout(wake, POLL_MS));
  }
}

function showState(state) {
  serversStrategy = state.speculation;
  hideLogin();
  setText(byId("model"), state.model);
  say(byId("trouble"), state.trouble ? sentence(state.trouble) : "");
  showProgress(state.progress);
  byId("pipeline").hidden = state.stages.length === 0;
  showStages(state.stages);
  showGauges(state);
}

/** The last figures go, since they are no longer true. */
function showFailure(error) {
  recentPolls = [];
  say(byId("trouble"), sentence(error.message));
  showProgress([]);
  byId("pipeline").hidden = true;
  if (error.status === 401) {
    showLogin();
  }
}

function showProgress(tasks) {
  const list = byId("progress");
  list.replaceChildren();
  for (const { who, activity, done, total } of tasks) {
    addElement(list, "li", "", `${who}: ${activity}, ${Math.floor((100 * done) / total)}%`);
  }
}

function showStages(stages) {
  const list = byId("stages");
  if (list.children.length !== stages.length) {
    list.replaceChildren();
    stages.forEach(() => addStage(list));
  }
  for (const [number, stage] of stages.entries()) {
    const [title, place, link] = list.children[number].children;
    setText(title, `Stage ${number}: layers ${stage.layers.join("–")}`);
    setText(place, `${stage.platform} at ${stage.address ?? "this host"}`);
    say(link, describeLink(stage.onward_ms, number === stages.length - 1));
  }
}

function addStage(list) {
  const card = addElement(list, "li", "stage");
  addElement(card, "b");
  addElement(card, "span");
  addElement(card, "span", "link");
}

function describeLink(roundTripMs, isLast) {
  if (roundTripMs === null) {
    return "";
  }
  const arrow = isLast ? "↩" : "→";
  const measured = roundTripMs ? roundTripMs.toFixed(1) : "…";
  return `${arrow} ${measured} ms round trip`;
}

function showGauges(state) {
  const now = { tokens: state.tokens, seconds: performance.now() / 1000 };
  recentPolls = [...recentPolls.slice(-POLLS_AVERAGED), now];
  const before = recentPolls[0];
  const speed = (now.tokens - before.tokens) / (now.seconds - before.seconds);
  setText(byId("stage-count"), counted(state.stages.length, "stage"));
  setText(byId("speed"), speed > 0 ? speed.toFixed(0) : "0");
  setText(byId("flights"), String(state.windows_in_flight));
  setText(byId("requests"), String(state.requests));
}
