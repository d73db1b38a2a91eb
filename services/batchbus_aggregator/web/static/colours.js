// A colour for each user and each job, which it keeps while the page is open.

const USERS = ["#5b8def", "#2fb8a0", "#f0a43c", "#a67cf0", "#ee7a9b", "#7cba4d", "#3fb6e0", "#e8825a", "#c9b83e", "#d479d6", "#7f86c9", "#b58f6b"];
const given = new Map();

const hash = (text) => [...text].reduce((sum, letter) => Math.imul(sum ^ letter.codePointAt(0), 16777619) >>> 0, 2166136261);
const spread = (n) => `oklch(${[0.68, 0.76, 0.72][n % 3]} 0.125 ${Math.round((n * 137.508) % 360)})`;

export function userColour(name) {
  if (!given.has(name)) {
    const taken = new Set(given.values());
    const first = hash(name) % USERS.length;
    const free = [...USERS.slice(first), ...USERS.slice(0, first)].find((colour) => !taken.has(colour));
    given.set(name, free ?? spread(hash(name) % 1000));
  }
  return given.get(name);
}

// An array's members share its colour.
export const jobColour = (id) => spread(parseInt(id, 10));
