// A colour for each user and each job, which it keeps while the page is open.

const USERS = ["#5b8def", "#33b9a5", "#f2b04e", "#9f86ee", "#ee86a8", "#8cc665", "#6cc8ee", "#ef8a62"];
const given = new Map();

const hash = (text) => [...text].reduce((sum, letter) => Math.imul(sum ^ letter.codePointAt(0), 16777619) >>> 0, 2166136261);
const spread = (n) => `oklch(${[0.68, 0.76, 0.72][n % 3]} 0.125 ${Math.round((n * 137.508) % 360)})`;

// The largest users are met first, and get the colours that are easiest to tell apart.
export function userColour(name) {
  if (!given.has(name)) given.set(name, USERS[given.size] ?? spread(hash(name) % 1000));
  return given.get(name);
}

// An array's members share its colour.
export const jobColour = (id) => spread(parseInt(id, 10));
