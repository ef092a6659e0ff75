// The end of the event log, as webhooks get it.

import { get } from "./api.js";
import { h } from "./dom.js";
import { moment, relative } from "./format.js";
import { live } from "./live.js";
import { href } from "./route.js";
import { badge, empty, field, heading, itemsOf, link, linkTo, reply, searchForm, table } from "./widgets.js";

const SHOWN = 100;

export function eventsPage({ type, user }) {
  const load = async () => {
    const types = type && (await knownTypes(type));
    const { events } = await get("v1/events", { type: types, user, last: SHOWN, limit: SHOWN });
    const nothing = empty(type || user ? "No event matches." : "Nothing has happened yet.");
    return [
      h("div.card.events", events.length ? eventTable(events.toReversed()) : nothing),
      events.length === SHOWN &&
        h("p.quiet", `These are the newest ${SHOWN}. Find older mail under Messages.`),
    ];
  };
  return [
    heading("Events"),
    searchForm([
      field("Types", "type", { value: type, placeholder: "Like bounced, complained" }),
      field("User", "user", { value: user }),
    ]),
    live(load),
  ];
}

async function knownTypes(text) {
  const { events: known } = await get("dashboard/choices");
  const types = itemsOf(text.toLowerCase());
  const unknown = types.find((type) => !known.includes(type));
  if (unknown) throw new Error(`Types: there is no type "${unknown}". There are ${known.join(", ")}.`);
  return types.join(",");
}

function eventTable(events) {
  return table(events, (event) => event.id, {
    When: (event) => [moment(event.time), h("small", relative(event.time))],
    Event: (event) => badge(event.type),
    About: ({ queue_id, recipient, destination, source }) =>
      queue_id
        ? link(href(`messages/${queue_id}`), recipient ?? queue_id)
        : (recipient ?? (destination === "*" ? (source ?? "all destinations") : destination)),
    User: (event) => event.user && linkTo("users", event.user),
    Detail: (event) => reply(event.reply ?? event.reason),
  });
}
