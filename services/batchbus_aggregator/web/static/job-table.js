// Jobs as rows, with each one's reason and estimated start.

import { jobLink, nodeLink } from "./address.js";
import { h } from "./dom.js";
import { meter, table, userLink } from "./parts.js";
import { count, duration, fullTime, moment, now, number } from "./words.js";

const STATES = { Q: "Queued", H: "Held", W: "Waiting", R: "Running", E: "Exiting", B: "Begun", F: "Finished", X: "Finished" };

export function badge(job) {
  const word = job.failed ? "Failed" : STATES[job.state];
  return h(`span.badge.${word.toLowerCase()}`, null, word);
}

const quiet = (text) => h("span.quiet", null, text);

function start({ estimate, start, started }) {
  if (estimate === "pending") return quiet("estimating…");
  if (estimate === "none") return quiet("no estimate");
  if (estimate === "after") return quiet(`after ${moment(start)}`);
  if (estimate === "at") return h("time", { title: `Estimated: ${fullTime(start)}` }, start > now() ? [`in ${duration(start - now())} `, quiet(moment(start))] : "due now");
  return started ? h("time.quiet", { title: fullTime(started) }, moment(started)) : "";
}

export function progress({ started, walltime }) {
  const ran = now() - started;
  return h("span.progress", null, meter(ran, walltime, "var(--good)"), `${duration(ran)} of ${walltime ? duration(walltime) : "no limit"}`);
}

function status(job) {
  if (job.node) return h("span.running-on", null, progress(job), h("span", null, h("a", { href: nodeLink(job.node) }, job.node), job.nodes > 1 && ` +${number(job.nodes - 1)}`));
  const ran = job.ended && job.started ? `, after ${duration(job.ended - job.started)}` : "";
  const note = job.note.replace(/^Job Array Began at [^;]*; /, "").replace(/(^|\. )Not Running: /, (_, stop) => stop && ": ") + ran;
  return h("span.reason", { title: note }, note);
}

const COLUMNS = [
  ["Job", "id", (job) => h("a", { href: jobLink(job.id) }, job.id)],
  ["Name", "name", (job) => [h("span", { title: job.name }, job.name), job.members && quiet(` ×${number(job.members.all)}`)]],
  ["User", "who", (job) => userLink(job.user)],
  ["Queue", "queue", (job) => job.queue],
  ["State", "state", badge],
  ["CPUs", "figure", (job) => [job.gpus > 0 && quiet(`${count(job.gpus, "GPU")} · `), number(job.cpus)]],
  ["Start", "start", start],
  ["Reason or progress", "status", status],
];

export const jobTable = (rows) => h("div.jobs", null, table(COLUMNS, rows));
