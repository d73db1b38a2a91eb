// The cluster at a glance.

import { asked, linkTo, linkWith } from "./address.js";
import { userColour } from "./colours.js";
import { choices, search, spanMenu } from "./controls.js";
import { h } from "./dom.js";
import { jobTable } from "./job-table.js";
import "./node-map.js";
import { card, empty, meter, swatch, whenReady } from "./parts.js";
import { utilisationChart } from "./utilisation.js";
import { RESOURCES, amount, count, number, percent } from "./words.js";

const MOST_USERS = 8;

const tile = (href, label, figure, note, bar) =>
  h(href ? "a.tile" : "div.tile", { href }, h("span.label", null, label), h("b", null, figure), h("span.quiet", null, note), bar);

function tiles({ used, capacity, nodes, running, waiting, user_count }) {
  const away = ["offline", "down"].filter((state) => nodes[state]).map((state) => `${number(nodes[state])} ${state}`);
  return h("div.tiles", null,
    Object.entries(RESOURCES).filter(([name]) => capacity[name]).map(([name, label]) =>
      tile(null, label, percent(used[name], capacity[name]), `${amount(name, used[name])} of ${amount(name, capacity[name])}`, meter(used[name], capacity[name]))),
    tile(null, "Usable nodes", number(nodes.usable), away.join(", ") || "none down or offline"),
    tile(linkTo({ view: "jobs", state: "running" }), "Running", number(running), count(user_count, "active user")),
    tile(linkTo({ view: "jobs", state: "waiting", sort: "start" }), "Waiting", number(waiting), "see the queue"));
}

function map({ nodes, holders }) {
  if (!nodes.length) return empty("No node has joined yet.");
  const { colour, user, q } = asked();
  return [
    h("node-map", { model: { nodes, holders, colour, user, q } }),
    h("p.key", null, h("span", null, "A cell is a node, filled by the CPUs in use."),
      ["free", "reserved", "offline", "down"].map((state) => h("span", null, h(`i.swatch.${state}`), state))),
  ];
}

function users({ users, capacity }) {
  if (!users.length) return empty("Nobody has a job.");
  const chosen = asked().user;
  return h("div.users", null, users.slice(0, MOST_USERS).map(([user, cpus]) =>
    h("a", { href: linkWith({ user: user === chosen ? "" : user }), "aria-current": user === chosen && "true", title: "Pick out this user's jobs" },
      h("span.user", null, swatch(userColour(user)), user), meter(cpus, users[0][1], userColour(user)),
      h("span", null, number(cpus)), h("span.quiet", null, percent(cpus, capacity.ncpus)))));
}

export function overview({ summary, nodes, utilisation, next }) {
  const { user } = asked();
  const resources = Object.entries(RESOURCES).filter(([name]) => name === "ncpus" || summary.capacity[name]);
  return [
    h("h1.unseen", null, "Overview"),
    tiles(summary),
    card("Nodes",
      [search("Find a node, job or user"), choices("colour", "Colour", { user: "By user", job: "By job" }), user && h("a.more", { href: linkWith({ user: "" }) }, `Only ${user} ×`)],
      whenReady(nodes, map)),
    h("div.split", null,
      card("Utilisation", [choices("resource", "Resource", Object.fromEntries(resources)), spanMenu()], whenReady(utilisation, utilisationChart)),
      card("CPUs by user", h("a.more", { href: linkTo({ view: "quotas" }) }, "All quotas"), users(summary))),
    card("Next to start", h("a.more", { href: linkTo({ view: "jobs", state: "waiting", sort: "start", user }) }, "The whole queue"),
      whenReady(next, ({ rows }) => (rows.length ? jobTable(rows) : empty("No job waits.")))),
  ];
}
