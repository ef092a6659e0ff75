// Parts of a form that say what its values would do, while they are typed.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { momentAndRelative, zoned } from "./format.js";
import { field, valuesOf } from "./widgets.js";

const TYPING_PAUSE = 150;

/** An element that shows what `load` gives for its form's values, or the error that it throws. */
export function preview(load) {
  const element = h("div.preview.stack", { "aria-live": "polite" });
  let latest;
  const update = (delay) => {
    clearTimeout(latest);
    const own = setTimeout(async () => {
      const nodes = await load(valuesOf(element.closest("form"))).catch((error) =>
        h("p.quiet", error.message),
      );
      if (own === latest) patch(element, h("div", nodes));
    }, delay);
    latest = own;
  };
  queueMicrotask(() => {
    element.closest("form")?.addEventListener("input", () => update(TYPING_PAUSE));
    if (element.isConnected) update(0);
  });
  return element;
}

/** For a duration or a date. Pass its value through `zoned` before it is sent. */
export function endField(name, ifEmpty) {
  const end = async (values) => {
    if (!values[name]) return h("p.quiet", ifEmpty);
    const found = await get("dashboard/end", { text: zoned(values[name]) });
    return h("p", "It ends on ", momentAndRelative(found.end), ".");
  };
  return h(
    "div",
    field("For how long", name, { placeholder: "Like 2h, 30 days, 6 months or 2027-03-01" }),
    preview(end),
  );
}
