// The words under a reply and under a comparison.

import { haveSameText } from "./conversation.js";
import { counted, sentence } from "./dom.js";

export function describeReply(reply) {
  switch (reply.state) {
    case "waiting":
      return "Runs next, so that the two do not share the stages.";
    case "running":
      return reply.runs.length ? "" : describeWait(reply.progress);
    case "stopped":
      return "Stopped.";
    case "interrupted":
      return "Stopped when the page was reloaded or left.";
    case "skipped":
      return "Not run.";
    case "failed":
      return sentence(`this reply was cut short: ${reply.error}`);
    default:
      return describeFinished(reply);
  }
}

/** Empty until both replies have finished. */
export function describeComparison({ reply, baseline }) {
  if (reply.state !== "finished" || baseline.state !== "finished") {
    return "";
  }
  if (!haveSameText(reply, baseline)) {
    return "The texts differ, as a near tie can make them on some devices. The chat goes on from the one on the right.";
  }
  const on = reply.timings;
  const off = baseline.timings;
  if (!on.predicted_per_second || !off.predicted_per_second) {
    return "The same text, too short to time.";
  }
  const gain = (on.predicted_per_second / off.predicted_per_second).toFixed(1);
  return `The same text, at ${gain}× the speed, in ${counted(on.round_trips, "trip")} against ${off.round_trips}.`;
}

function describeWait(progress) {
  if (!progress || progress.processed === progress.total) {
    return "Waiting for the first token…";
  }
  const { total, cache, processed, time_ms: elapsed } = progress;
  const done = `Reading the prompt: ${processed.toLocaleString("en")} of ${total.toLocaleString("en")} tokens`;
  const left = processed > cache ? ((total - processed) * elapsed) / (processed - cache) : 0;
  return left > 1000 ? `${done}, about ${Math.round(left / 1000)} s to go.` : `${done}.`;
}

function describeFinished({ timings, finishReason }) {
  const facts = [
    counted(timings.predicted_n, "token"),
    `${timings.predicted_per_second.toFixed(1)} tok/s`,
    counted(timings.round_trips, "trip"),
  ];
  if (timings.round_trips) {
    facts.push(`${((timings.predicted_n - 1) / timings.round_trips).toFixed(1)} per trip`);
  }
  facts.push(`the first after ${timings.prompt_ms.toFixed(0)} ms`);
  const ending = finishReason === "length" ? " The context is full; Clear starts again." : "";
  return `${facts.join(", ")}.${ending}`;
}
