// Running jobs and reservations against time.

import { asked, jobLink, linkTo } from "./address.js";
import { along, axis } from "./axis.js";
import { userColour } from "./colours.js";
import { filters, pager, search, spanMenu } from "./controls.js";
import { h } from "./dom.js";
import { empty, whenReady } from "./parts.js";
import { count, moment, now, number } from "./words.js";

const UNITS = { m: 60, h: 3600, d: 86400 };
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

function period({ rows, reservations }, present) {
  const { span } = asked();
  const seconds = parseInt(span, 10) * UNITS[span.at(-1)];
  if (seconds) return [present - seconds / 3, present + (2 * seconds) / 3];
  const ends = [...rows.map((job) => job.started + job.walltime), ...reservations.map((item) => item.periods[0]?.[1] ?? 0)];
  const back = clamp(present - Math.min(...rows.map((job) => job.started)), 300, 2 * UNITS.d);
  const ahead = clamp(Math.max(...ends) - present, 600, 3 * UNITS.d);
  return [present - 1.04 * Math.max(back, ahead / 8), present + 1.04 * Math.max(ahead, back / 8)];
}

function chart(data) {
  if (!data.rows.length && !data.reservations.length) return empty("Nothing that matches runs or is reserved.");
  const present = now();
  const [since, until] = period(data, present);
  const place = (time) => clamp(along(time, since, until), 0, 100);
  const bar = (kind, start, end, title) =>
    end > since && start < until && h(`i.${kind}`, { title, role: "img", "aria-label": title, style: `left:${place(start)}%;width:${place(end) - place(start)}%` });
  const lane = (href, { id, name }, note, colour, bars) =>
    h("a.lane", { href, style: `--colour:${colour}` }, h("span.what", null, h("b", null, id), ` ${name}`), h("span.quiet", null, note), h("span.track", null, bars));

  function reservation(item) {
    const bars = item.periods.map(([start, end, nodes]) => bar("booked", start, end, `${count(nodes, "node")}, ${moment(start)} to ${moment(end)}`));
    const [start, , nodes = 0] = item.periods[0] ?? [];
    return lane(linkTo({ view: "jobs", queue: item.id }), item, `${item.maintenance ? "maintenance" : item.user}, ${count(nodes, "node")}`,
      item.maintenance ? "var(--warn)" : "var(--accent)", [bars, start >= until && h("span.later", null, `${moment(start)} →`)]);
  }

  const job = (row) =>
    lane(jobLink(row.id), row, `${row.user}, ${count(row.cpus, "CPU")}`, userColour(row.user), [
      row.walltime ? bar("allowed", row.started, row.started + row.walltime, `May run until ${moment(row.started + row.walltime)}`) : bar("endless", present, until, "It has no walltime"),
      bar("ran", row.started, present, `Started ${moment(row.started)}`),
    ]);

  const shown = data.reservations.length;
  return [
    h("div.timeline", { style: `--now:${place(present)}%` },
      axis(since, until),
      shown > 0 && [h("h2", null, "Reservations", shown < data.reservation_count && `: the next ${shown} of ${number(data.reservation_count)}`), data.reservations.map(reservation)],
      data.rows.length > 0 && [h("h2", null, "Running, largest first"), data.rows.map(job)]),
    h("p.key", null, "The line is now. A pale bar is the rest of a job's walltime."),
    pager(data),
  ];
}

export const timeline = ({ summary, timeline }) => [
  h("div.bar", null, h("h1", null, "Timeline"), h("div.tools", null, search("Id, name, user or project"), filters(summary), spanMenu())),
  h("section.card", null, whenReady(timeline, chart)),
];
