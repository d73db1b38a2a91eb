// One job: where it stands, what it asked for, and its history.

import { jobLink, linkTo, nodeLink } from "./address.js";
import { pager } from "./controls.js";
import { h } from "./dom.js";
import { badge, jobTable, progress } from "./job-table.js";
import { card, facts, userLink, whenReady } from "./parts.js";
import { count, duration, fullTime, number, size } from "./words.js";

const link = (id) => h("a", { href: jobLink(id) }, id);

const dependencies = (text) =>
  text.split(",").map((part) => part.split(":")).map(([kind, ...ids]) => h("div", null, kind, ids.map((id) => [" ", link(id)])));

function details(row, { cput, exit_status, detail }) {
  const { array } = detail;
  return facts([
    ["Owner", userLink(row.user)],
    ["Queue", h("a", { href: linkTo({ view: "jobs", queue: row.queue }) }, row.queue)],
    ["Array", /\[\d+\]/.test(row.id) && link(row.id.replace(/\[\d+\]/, "[]"))],
    ["Members", array && `${number(array.running)} running, ${number(array.queued)} waiting, ${number(array.finished)} finished`],
    ["Project", detail.project],
    ["Account", detail.account],
    ["Priority", detail.priority],
    ["Depends on", detail.depend && dependencies(detail.depend)],
    ["Requirements", detail.requirements],
    ["Waited", row.started && duration(row.started - row.submitted)],
    ["Attempts", detail.attempts > 1 && detail.attempts],
    ["Walltime used", detail.walltime && duration(detail.walltime)],
    ["CPU time used", cput && duration(cput)],
    ["Memory used", detail.mem && size(detail.mem)],
    ["Exit status", exit_status?.toString()],
    ["Output", detail.stdout],
    ["Errors", detail.stderr],
  ]);
}

const history = (happenings, start) =>
  h("ol.history", null,
    happenings.map(({ time, text }) => h("li", null, h("span", null, text), h("time.quiet", null, fullTime(time)))),
    start && h("li.expected", null, h("span", null, "expected to start"), h("time.quiet", null, fullTime(start))));

export const job = ({ job }) =>
  whenReady(job, ({ row, explanation, nodes, members }) => [
    h("div.bar", null, h("h1", null, h("span.quiet", null, `${row.id} `), row.name), badge(row)),
    h("section.card.standing", null, h("p", null, explanation.job.comment),
      row.node ? progress(row) : h("p.quiet", null, explanation.estimate || (row.estimate === "pending" && "Its start is being estimated…"))),
    h("div.columns", null,
      card("Details", null, details(row, explanation.job)),
      card("Resources", null, facts(Object.entries(explanation.job.detail.resource_list))),
      card("History", null, history(explanation.history, !row.started && explanation.estimated_start))),
    nodes.length > 0 && card(row.nodes > nodes.length ? `The first ${nodes.length} of its ${number(row.nodes)} nodes` : "Nodes", null,
      h("div.chips", null, nodes.map(([name, cpus]) => h("a", { href: nodeLink(name) }, name, h("span.quiet", null, ` ${count(cpus, "CPU")}`))))),
    members && card("Members", null, jobTable(members.rows), pager(members)),
  ]);
