// The small pieces that views are laid out with.

import { linkTo } from "./address.js";
import { userColour } from "./colours.js";
import { h } from "./dom.js";

export const card = (title, tools, ...body) =>
  h("section.card", null, h("div.bar", null, h("h2", null, title), h("div.tools", null, tools)), body);

export const empty = (text) => h("p.empty", null, text);
export const swatch = (colour) => h("i.swatch", { style: `background:${colour}` });
export const userLink = (user) => h("a.user", { href: linkTo({ view: "jobs", user }) }, swatch(userColour(user)), user);

export const meter = (part, whole, colour = "var(--accent)") =>
  h("span.meter", { "aria-hidden": "true" }, h("i", { style: `width:${whole ? Math.min((100 * part) / whole, 100) : 0}%;background:${colour}` }));

// A panel has not come yet, or could not be worked out, or is drawn.
export const whenReady = (panel, draw) => (!panel ? h("p.empty.loading", null, "Loading…") : panel.error ? empty(panel.error) : draw(panel));

// A column is its heading, its class, and what a row has in it.
export const table = (columns, rows) =>
  h("div.scroll", null, h("table", null,
    h("thead", null, h("tr", null, columns.map(([title, kind]) => h(`th.${kind}`, { scope: "col" }, title)))),
    h("tbody", null, rows.map((row) => h("tr", null, columns.map(([, kind, cell]) => h(`td.${kind}`, null, cell(row))))))));

export const facts = (pairs) =>
  h("dl.facts", null, pairs.filter(([, value]) => value).map(([name, value]) => [h("dt", null, name), h("dd", null, value)]));
