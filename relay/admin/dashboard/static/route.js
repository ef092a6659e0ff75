// All that decides what a page shows is in its URL: #/page/id?name=value

export function currentRoute() {
  const [, page, id, query] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)/);
  return { page, id, query: Object.fromEntries(new URLSearchParams(query)) };
}

export function given(fields) {
  return Object.fromEntries(Object.entries(fields).filter(([, value]) => value));
}

export function queryOf(fields) {
  const query = String(new URLSearchParams(given(fields)));
  return query && `?${query}`;
}

export function href(path, fields = {}) {
  return `#/${path}${queryOf(fields)}`;
}

/** The page has changed by the time that this returns. */
export function go(target) {
  if (location.hash !== target) history.pushState(null, "", target);
  dispatchEvent(new Event("hashchange"));
}
