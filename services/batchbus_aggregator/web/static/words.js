// Numbers and times as people read them. Times go by the cluster's clock, in the viewer's zone.

let skew = 0;
export const setClock = (seconds) => (skew = seconds - Date.now() / 1000);
export const now = () => Date.now() / 1000 + skew;

const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
export const number = (value) => NUMBER.format(value);
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (part, whole) => `${whole ? Math.round((100 * part) / whole) : 0}%`;
export const RESOURCES = { ncpus: "CPUs", mem: "Memory", ngpus: "GPUs" };

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 5);
  return `${number(bytes / 1024 ** power)} ${["B", "KB", "MB", "GB", "TB", "PB"][power]}`;
}

export const amount = (resource, value) => (resource === "mem" ? size(value) : number(value));

export function duration(seconds) {
  const s = Math.max(Math.round(seconds), 0);
  const parts = [[Math.floor(s / 86400), "d"], [Math.floor(s / 3600) % 24, "h"], [Math.floor(s / 60) % 60, "m"]];
  const first = parts.findIndex(([value]) => value);
  return first < 0 ? `${s}s` : parts.slice(first, first + 2).filter(([value]) => value).map((part) => part.join("")).join(" ");
}

const format = (options) => {
  const { format } = new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
  return (seconds) => format(seconds * 1000);
};
export const day = format({ month: "short", day: "numeric" });
export const clock = format({ hour: "2-digit", minute: "2-digit" });
export const fullTime = format({ dateStyle: "medium", timeStyle: "medium" });
export const moment = (seconds) => (day(seconds) === day(now()) ? clock(seconds) : `${day(seconds)}, ${clock(seconds)}`);
