// Each user's use of their quotas, and the quotas that users share.

import { pager, search } from "./controls.js";
import { h } from "./dom.js";
import { card, empty, meter, table, userLink, whenReady } from "./parts.js";
import { number } from "./words.js";

const limit = ({ quota, resource, used, most, text }) =>
  h("div.limit", null,
    h("span", null, resource, h("span.quiet", null, ` ${quota}`)), h("span", null, used >= most && h("b", null, "full "), text),
    meter(used, most, used >= most ? "var(--bad)" : used >= 0.8 * most ? "var(--warn)" : "var(--accent)"));

const LIMITS = ["Quota use", "status", ({ limits }) => (limits.length ? h("div.limits", null, limits.map(limit)) : h("span.quiet", null, "no quota applies"))];
const figure = (title, name) => [title, "figure", (user) => number(user[name])];
const USERS = [["User", "who", ({ name }) => userLink(name)], figure("Running", "running"), figure("Waiting", "waiting"), figure("CPUs", "cpus"), LIMITS];
const SHARED = [["Shared by", "who", ({ per, holder }) => (holder ? `${per} ${holder}` : "the whole site")], LIMITS];

export const quotas = ({ quotas }) => [
  h("div.bar", null, h("h1", null, "Quotas"), h("div.tools", null, search("Find a user"))),
  whenReady(quotas, (data) => [
    h("section.card.quotas", null, data.users.length ? table(USERS, data.users) : empty("No such user has a live job."), pager(data)),
    data.shared.length > 0 && card("Shared quotas", null, h("div.quotas", null, table(SHARED, data.shared))),
  ]),
];
