// Recipients counted by what they have in common.

import { h } from "./dom.js";
import { CAUSES, WHYS, number } from "./format.js";
import { href } from "./route.js";
import { link, reply, table } from "./widgets.js";

export const GROUPINGS = {
  why: "Why it waits",
  cause: "Last refusal's cause",
  reply: "Reply",
  domain: "Domain",
  sender: "Sender",
  client: "Client",
  user: "User",
  class: "Class",
  tag: "Tag",
  state: "State",
};
const WITHOUT_ONE = { why: "Finished", cause: "Not refused", reply: "No reply" };

/** Each group leads to its recipients: those that `query` finds, narrowed by the group's value. */
export function groupTable({ groups, total }, by, query) {
  const name = ({ value }) => {
    const wanted = filterFor(by, value);
    if (!wanted) return h("span.quiet", WITHOUT_ONE[by] ?? "None");
    const label = by === "reply" ? reply(value) : ({ cause: CAUSES, why: WHYS }[by]?.[value] ?? wanted);
    return link(href("messages", { ...query, by: "", [by]: wanted }), label);
  };
  return table(groups, (group) => group.value, {
    [GROUPINGS[by]]: name,
    Share: (group) => h("progress", { value: group.recipients, max: total, "aria-label": "Share" }),
    "Recipients #": (group) => number(group.recipients),
  });
}

function filterFor(by, value) {
  if (by === "sender") return value || "<>";
  if (by !== "reply") return value;
  // A group's reply has "..." where its members differ, so only a stretch between those is in them all.
  return value
    .split("...")
    .reduce((longest, part) => (part.length > longest.length ? part : longest))
    .trim();
}
