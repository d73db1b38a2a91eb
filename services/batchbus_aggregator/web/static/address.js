// All of the view's state is in the address, so that any view can be shared.

const DEFAULTS = { view: "overview", id: "", q: "", user: "", queue: "", state: "live", sort: "oldest", colour: "user", resource: "ncpus", span: "auto", page: "1" };

export function asked() {
  const given = [...new URLSearchParams(location.search)].filter(([, value]) => value);
  return { ...DEFAULTS, ...Object.fromEntries(given) };
}

export function linkTo(parameters) {
  const search = new URLSearchParams(Object.entries(parameters).filter(([name, value]) => value && `${value}` !== DEFAULTS[name]));
  return search.size ? `./?${search}` : "./";
}

export const linkWith = (changes) => linkTo({ ...asked(), page: 1, ...changes });
export const jobLink = (id) => linkTo({ view: "job", id });
export const nodeLink = (id) => linkTo({ view: "node", id });

export function go(link, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", link);
  dispatchEvent(new PopStateEvent("popstate"));
}
