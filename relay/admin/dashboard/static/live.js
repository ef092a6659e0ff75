// Parts of a page that load themselves and keep up to date.

import { h, patch } from "./dom.js";
import { notice } from "./widgets.js";

const SHORTEST_REST = 3000;
const LONGEST_REST = 120_000;
const REST_PER_COST = 40; // A request that takes 150 ms is made every 6 s, a slower one more seldom.
const regions = new Set();

/** An element that shows what `load` gives. If a later load fails, the last content stays under the error. */
export function live(load) {
  const content = h("div.stack", h("p.loading", "Loading…"));
  const region = { load, content, trouble: h("div"), due: Infinity, latest: null };
  regions.add(region);
  refresh(region, { asked: true });
  return h("div.stack", region.trouble, content);
}

/** As `live`, for what never changes. */
export function once(load) {
  const content = h("div.stack", h("p.loading", "Loading…"));
  load()
    .catch((error) => notice("bad", error.message))
    .then((nodes) => content.replaceChildren(h("div.stack", nodes)));
  return content;
}

/** After a change, whose effect should show at once. */
export function refreshAll() {
  for (const region of regions) refresh(region, { asked: true });
}

export function forgetRegions() {
  regions.clear();
}

async function refresh(region, { asked }) {
  const began = performance.now();
  region.due = Infinity;
  region.latest = began;
  const { nodes, error } = await region.load().then(
    (nodes) => ({ nodes }),
    (error) => ({ error }),
  );
  if (region.latest !== began) return;
  const rest = error ? 0 : (performance.now() - began) * REST_PER_COST;
  region.due = performance.now() + Math.min(Math.max(rest, SHORTEST_REST), LONGEST_REST);
  region.content.querySelector(".loading")?.remove();
  region.content.classList.toggle("stale", Boolean(error));
  patch(region.trouble, h("div", error && notice("bad", error.message)));
  if (!error && (asked || !isSelecting())) patch(region.content, h("div", nodes));
}

function isSelecting() {
  return !getSelection().isCollapsed;
}

setInterval(() => {
  const due = [...regions].filter((region) => region.due <= performance.now());
  document.getElementById("paused").hidden = !(due.length && isSelecting());
  if (document.hidden || isSelecting() || document.querySelector("dialog")) return;
  for (const region of due) refresh(region, { asked: false });
}, 500);
