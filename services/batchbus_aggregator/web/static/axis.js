// Round times along a period.

import { h } from "./dom.js";
import { clock, day } from "./words.js";

const STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 180, 240, 360, 720, 1440, 2880, 7200, 10080, 20160].map((minutes) => minutes * 60);

export const along = (time, since, until) => (100 * (time - since)) / (until - since);

export function axis(since, until) {
  const step = STEPS.find((seconds) => (until - since) / seconds <= 7) ?? STEPS.at(-1);
  const zone = new Date(since * 1000).getTimezoneOffset() * 60;
  const ticks = [];
  for (let time = Math.ceil((since - zone) / step) * step + zone; time < until; time += step) {
    const place = along(time, since, until);
    if (place > 3 && place < 97) ticks.push(h("span", { style: `left:${place}%` }, (time - zone) % 86400 ? clock(time) : day(time)));
  }
  return h("div.axis", { "aria-hidden": "true" }, ticks);
}
