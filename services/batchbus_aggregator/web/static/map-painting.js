// Lays nodes out as cells, and paints each with the stripes of its jobs.

import { jobColour, userColour } from "./colours.js";

const AREA_HEIGHT = 270;
// The widths from which a cell has room for its node's name, and for its jobs' too.
const NAMED_FROM = 64;
const LABELLED_FROM = 140;

export function layOut(count, width) {
  const pitch = Math.max(Math.min(Math.sqrt((width * AREA_HEIGHT) / count), 150), width > 600 ? 8 : 5);
  const columns = Math.max(Math.floor(width / pitch), 1);
  const across = width / columns;
  const down = across >= LABELLED_FROM ? 120 : across >= NAMED_FROM ? 62 : Math.floor(across);
  return { columns, across, down, height: Math.ceil(count / columns) * down, gap: across > 40 ? 6 : across > 16 ? 3 : 1 };
}

export function paint(canvas, layout, { nodes, holders, colour, user, q }) {
  const scale = devicePixelRatio;
  canvas.width = Math.round(layout.across * layout.columns * scale);
  canvas.height = Math.round(layout.height * scale);
  canvas.style.height = `${layout.height}px`;
  const pen = canvas.getContext("2d");
  const [idle, quiet, bad, warn, accent, surface] = ["idle", "quiet", "bad", "warn", "accent", "surface"].map((name) => {
    canvas.style.color = `var(--${name})`;
    return getComputedStyle(canvas).color;
  });
  const words = q.toLowerCase().split(/\s+/).filter(Boolean);
  const found = (text) => words.every((word) => text.toLowerCase().includes(word));
  const fills = holders.map(([name, id]) => (colour === "job" && id ? jobColour(id) : userColour(name)));
  const named = layout.across >= NAMED_FROM;
  const snap = (length) => Math.round(length * scale);
  const [gap, large] = [snap(layout.gap), layout.across > 16];
  pen.font = `${snap(11)}px ${getComputedStyle(canvas).fontFamily}`;
  const letters = Math.floor(layout.across / 7);
  const write = (text, style, x, y) => {
    Object.assign(pen, { fillStyle: style, globalAlpha: 1 });
    pen.fillText(text.length > letters ? `${text.slice(0, letters - 1)}…` : text, x, y);
  };

  nodes.forEach(([name, state, cpus, stripes], place) => {
    const [column, row] = [place % layout.columns, Math.floor(place / layout.columns)];
    const [x, y] = [snap(column * layout.across), snap(row * layout.down)];
    const [w, h] = [snap((column + 1) * layout.across) - x - gap, snap(layout.down - (named ? 17 : 0)) - gap];
    const fill = (style, alpha, ...box) => {
      pen.fillStyle = style;
      pen.globalAlpha = alpha;
      pen.fillRect(...box);
    };
    const strength = found(name) ? 1 : 0.3;
    if (large) {
      pen.save();
      pen.beginPath();
      pen.roundRect(x, y, w, h, Math.min(w / 6, snap(6)));
      pen.clip();
    }
    const mark = { down: bad, offline: warn }[state];
    fill(idle, strength, x, y, w, h);
    if (mark) fill(mark, strength * (large ? 0.2 : 1), x, y, w, h);
    let filled = 0;
    const whole = Math.max(cpus, stripes.reduce((sum, [, held]) => sum + held, 0)) || 1;
    for (const [holder, held] of stripes) {
      const [from, to] = [filled, (filled += held)].map((part) => Math.round((h * part) / whole));
      const shown = (!user || holders[holder][0] === user) && (!words.length || found(`${name} ${holders[holder].join(" ")}`));
      fill(fills[holder], shown ? (mark ? 0.3 : 1) : 0.13, x, y + h - to, w, to - from);
      if (large && from && to - from > 2) fill(surface, 0.55, x, y + h - from - 1, w, 1);
      if (shown && layout.across >= LABELLED_FROM && to - from >= snap(12)) {
        const [owner, id, job] = holders[holder];
        write(id ? `${id} ${job}` : owner, "#111522", x + snap(7), y + h - (from + to) / 2 + snap(4));
      }
    }
    pen.globalAlpha = strength;
    if (mark && large) slash(pen, mark, x + w / 2, y + h / 2, Math.min(w, h) / 5, state === "down", scale);
    if (mark && !large) fill(surface, 1, x + (w >> 2) + 1, y + (h >> 2) + 1, w - 2 * (w >> 2) - 2, h - 2 * (h >> 2) - 2);
    if (state === "reserved") fill(accent, strength, x, y, w, Math.max(snap(2), h >> 3));
    if (large) pen.restore();
    if (named) write(name, quiet, x + 1, y + h + snap(13));
  });
}

// A cross for down and one stroke for offline, for those who cannot tell their colours apart.
function slash(pen, colour, x, y, reach, crossed, scale) {
  Object.assign(pen, { strokeStyle: colour, lineWidth: 2 * scale, lineCap: "round" });
  pen.beginPath();
  for (const way of crossed ? [1, -1] : [1]) {
    pen.moveTo(x - reach, y + way * reach);
    pen.lineTo(x + reach, y - way * reach);
  }
  pen.stroke();
}
