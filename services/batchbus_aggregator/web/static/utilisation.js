// The chart of what jobs held over time.

import { axis } from "./axis.js";
import { h } from "./dom.js";
import { RESOURCES, amount, moment, percent } from "./words.js";

export function utilisationChart({ resource, since, width, means, capacity }) {
  const peak = Math.max(...means);
  // The cluster may once have been larger.
  const top = Math.max(capacity, peak) || 1;
  const line = means.map((mean, place) => `${place ? "V" : "M0 "}${(100 - (100 * mean) / top).toFixed(2)}H${place + 1}`).join("");
  const mean = means.reduce((sum, value) => sum + value) / means.length;
  const caption = `Mean ${percent(mean, capacity)}, peak ${percent(peak, capacity)} of today's ${amount(resource, capacity)}${resource === "mem" ? "" : ` ${RESOURCES[resource]}`}`;
  return h("figure.chart", null,
    h("div.levels", { "aria-hidden": "true" }, [1, 0.5, 0].map((share) => h("span", null, percent(share * top, capacity)))),
    h("svg", { viewBox: `0 0 ${means.length} 100`, preserveAspectRatio: "none", role: "img", "aria-label": caption },
      h("path.grid", { d: [0, 25, 50, 75, 100].map((y) => `M0 ${y}H${means.length}`).join("") }),
      h("path.area", { d: `${line}V100H0Z` }),
      h("path.line", { d: line }),
      means.map((value, x) => h("rect", { x, width: 1, height: 100 },
        h("title", null, `${moment(since + x * width)}: ${amount(resource, value)} (${percent(value, capacity)})`)))),
    axis(since, since + width * means.length),
    h("figcaption", null, caption));
}
