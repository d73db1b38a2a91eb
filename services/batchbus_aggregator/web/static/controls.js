// Search boxes, filters and pagers. Each one only changes the address.

import { asked, linkWith } from "./address.js";
import { h } from "./dom.js";
import { number } from "./words.js";

export const search = (label) =>
  h("input.search", { type: "search", name: "q", value: asked().q, placeholder: label, "aria-label": label, maxlength: 256, autocomplete: "off" });

export const choices = (name, label, options) =>
  h("div.choices", { role: "group", "aria-label": label },
    Object.entries(options).map(([value, text]) =>
      h("a", { href: linkWith({ [name]: value }), "aria-current": asked()[name] === value && "true" }, text)));

export const menu = (name, label, options) =>
  h("select", { name, "aria-label": label },
    options.map(([value, text]) => h("option", { value, selected: asked()[name] === value && "" }, text)));

function filter(name, label, all, values) {
  const names = [...new Set([...values, asked()[name]])].filter(Boolean).sort();
  return menu(name, label, [["", all], ...names.map((value) => [value, value])]);
}

export const filters = (summary) => [
  filter("user", "User", "All users", summary.users.map(([name]) => name)),
  filter("queue", "Queue", "All queues", summary.queues),
];

export const spanMenu = () =>
  menu("span", "Period", Object.entries({ auto: "Best fit", "15m": "15 minutes", "1h": "1 hour", "6h": "6 hours", "24h": "24 hours", "7d": "7 days", "30d": "30 days" }));

export function pager({ total, page, size }) {
  if (!total) return null;
  const step = (rel, text, to, possible) => h("a.step", { rel, href: possible && linkWith({ page: to }) }, text);
  return h("nav.pager", { "aria-label": "Pages" },
    h("span", null, `${number((page - 1) * size + 1)}–${number(Math.min(page * size, total))} of ${number(total)}`),
    total > size && [step("prev", "Previous", page - 1, page > 1), step("next", "Next", page + 1, page * size < total)]);
}
