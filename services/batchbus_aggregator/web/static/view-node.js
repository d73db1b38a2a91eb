// One node, and the jobs on it.

import { pager } from "./controls.js";
import { h } from "./dom.js";
import { jobTable } from "./job-table.js";
import { card, empty, facts, whenReady } from "./parts.js";

const TONES = { down: "failed", offline: "held", free: "finished" };

const resources = ({ resources_available: available, resources_assigned: assigned }) =>
  Object.entries(available).map(([name, value]) => [name, name in assigned ? `${assigned[name]} of ${value} in use` : `${value}`]);

export const node = ({ node }) =>
  whenReady(node, ({ node, jobs }) => [
    h("div.bar", null, h("h1", null, node.name), node.state.split(",").map((state) => h(`span.badge.${TONES[state] ?? "running"}`, null, state))),
    node.comment && h("section.card.standing", null, h("p", null, node.comment)),
    card("Resources", null, facts([...resources(node), ["limits kept by", node.enforcement]])),
    card("Jobs", null, jobs.rows.length ? jobTable(jobs.rows) : empty("No job runs here."), pager(jobs)),
  ]);
