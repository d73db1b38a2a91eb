// The queue, and finished jobs.

import { asked, jobLink, linkWith } from "./address.js";
import { choices, filters, menu, pager, search } from "./controls.js";
import { h } from "./dom.js";
import { jobTable } from "./job-table.js";
import { empty, whenReady } from "./parts.js";
import { number } from "./words.js";

const STATES = { live: "Live", running: "Running", waiting: "Waiting", held: "Held", finished: "Finished", failed: "Failed" };
const ORDERS = { oldest: "Oldest first", newest: "Newest first", start: "By start" };

export function jobs({ summary, jobs }) {
  const { q, state } = asked();
  const over = state === "finished" || state === "failed";
  return [
    h("div.bar", null, h("h1", null, "Jobs"), choices("state", "State", STATES),
      h("div.tools", null, search("Id, name, user or project"), filters(summary), !over && menu("sort", "Order", Object.entries(ORDERS)))),
    h("section.card", null,
      /^\d+(\[\d*\])?(\.[\w.-]+)?$/.test(q.trim()) && h("p.hint", null, h("a", { href: jobLink(q.trim()) }, `Open job ${q}`)),
      whenReady(jobs, (list) => [
        list.rows.length ? jobTable(list.rows) : empty(["No job matches. ", !over && h("a", { href: linkWith({ state: "finished" }) }, "Look among finished jobs")]),
        list.searched > 0 && h("p.hint", null, `Only the latest ${number(list.searched)} were searched. Choose a user or a queue to reach further back.`),
        pager(list),
      ])),
  ];
}
