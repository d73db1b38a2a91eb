// Follows the view that the address names, and draws it as its panels come.

import { asked, linkTo } from "./address.js";
import { userColour } from "./colours.js";
import { h, update } from "./dom.js";
import "./input.js";
import { follow } from "./live.js";
import { whenReady } from "./parts.js";
import { job } from "./view-job.js";
import { jobs } from "./view-jobs.js";
import { node } from "./view-node.js";
import { overview } from "./view-overview.js";
import { quotas } from "./view-quotas.js";
import { timeline } from "./view-timeline.js";
import { setClock } from "./words.js";

const VIEWS = { overview, jobs, timeline, quotas, job, node };
const TABS = { overview: "Overview", jobs: "Jobs", timeline: "Timeline", quotas: "Quotas" };
const CONNECTIONS = { connecting: "Connecting", live: "Live", degraded: "Degraded", stalled: "Stalled", lost: "Reconnecting" };
const LOST = "The connection is lost, so this may be out of date. Trying again…";
const [main, tabs, alerts, status, cluster] = ["main", "tabs", "alerts", "connection", "cluster"].map((id) => document.getElementById(id));

let panels = {};
let [connection, problem, warnings] = ["connecting", "", []];
let shown, frame, latest;
const streams = new Set();

function draw() {
  const { view, id } = asked();
  const { name = "batchbus" } = panels.summary ?? {};
  document.title = `${TABS[view] ?? `${view} ${id}`} · ${name}`;
  document.body.dataset.connection = connection;
  update(cluster, name);
  update(status, CONNECTIONS[connection]);
  update(tabs, Object.entries(TABS).map(([tab, text]) => h("a", { href: linkTo({ view: tab }), "aria-current": tab === view && "page" }, text)));
  update(alerts, [{ message: problem }, ...warnings].map(({ message, critical }) => message && h("p", { class: critical && "critical" }, message)));
  update(main, whenReady(panels.summary, () => VIEWS[view](panels)));
}

function drawSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(draw);
}

function stopStreams(kept) {
  for (const stop of streams) {
    if (stop === kept) continue;
    stop();
    streams.delete(stop);
  }
}

function hearBeat({ trouble, alerts }) {
  const stalled = trouble || alerts.some((alert) => alert.critical);
  connection = stalled ? "stalled" : alerts.length ? "degraded" : "live";
  problem = trouble && `This may be out of date: ${trouble}.`;
  warnings = alerts;
}

function connect() {
  // A tab that nobody sees costs the aggregator nothing, and frees one of the browser's few connections.
  if (document.hidden) return stopStreams();
  // The old stream stays until the new one speaks, so that the server keeps the panels that both have.
  stopStreams(latest);
  const stop = follow(location.search, (name, data) => {
    if (stop !== latest) return;
    stopStreams(stop);
    if (name === "beat") hearBeat(data);
    else panels[name] = data;
    if (name === "summary" && !data.error) {
      setClock(data.now);
      data.users.forEach(([user]) => userColour(user));
    }
    drawSoon();
  }, (refusal) => {
    [connection, problem, warnings] = ["lost", refusal || LOST, []];
    drawSoon();
  });
  streams.add((latest = stop));
}

function navigate() {
  const { view, id, page } = asked();
  if (shown && (view !== shown.view || id !== shown.id)) {
    panels = { summary: panels.summary };
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  } else if (shown && page !== shown.page) scrollTo(0, 0);
  shown = { view, id, page };
  draw();
  connect();
}

addEventListener("popstate", navigate);
document.addEventListener("visibilitychange", connect);
navigate();
