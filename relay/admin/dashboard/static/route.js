// All that decides what a page shows is in its URL: #/page/id?name=value

export function currentRoute() {
  const [, page, id, query] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)/);
  return { page, id: decoded(id), query: Object.fromEntries(new URLSearchParams(query)) };
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/** A tag for templates, as in path`v1/users/${name}`. A name in the settings file may have any character. */
export function path(parts, ...names) {
  return String.raw(parts, ...names.map(encodeURIComponent));
}

export function given(fields) {
  return Object.fromEntries(Object.entries(fields).filter(([, value]) => value));
}

export function queryOf(fields) {
  const query = String(new URLSearchParams(given(fields)));
  return query && `?${query}`;
}

export function href(page, fields = {}) {
  return `#/${page}${queryOf(fields)}`;
}

/** The page has changed by the time that this returns. */
export function go(target) {
  if (location.hash !== target) history.pushState(null, "", target);
  dispatchEvent(new Event("hashchange"));
}
