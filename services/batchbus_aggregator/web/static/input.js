// Turns clicks, typing and shortcuts into changes of address.

import { go, linkWith } from "./address.js";
import { switchTheme } from "./theme.js";

const TYPING_MS = 200;
const find = (selector) => document.querySelector(selector);
let typing;

addEventListener("popstate", () => clearTimeout(typing));
find("#theme").addEventListener("click", switchTheme);

addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='./']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(link.href);
});

addEventListener("input", ({ target }) => {
  const apply = () => go(linkWith({ [target.name]: target.value }), { replace: target.name === "q" });
  clearTimeout(typing);
  if (target.name === "q") typing = setTimeout(apply, TYPING_MS);
  else apply();
});

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (target.matches("input, select")) {
    if (key === "Escape") target.blur();
    if (key === "Enter" && target.name === "q") find(".hint a")?.click();
    return;
  }
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const selector = /^[1-4]$/.test(key) ? `#tabs a:nth-child(${key})` : { "/": ".search", "[": "[rel=prev]", "]": "[rel=next]", t: "#theme" }[key];
  const control = selector && find(selector);
  if (!control) return;
  event.preventDefault();
  if (key === "/") control.focus();
  else control.click();
});
