// One message: where it stands for each recipient, and all that happened on the way.

import { get, post } from "./api.js";
import { messageButtons } from "./changes.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { CAUSES, ZONE, counted, moment, number, relative, size, words } from "./format.js";
import { live } from "./live.js";
import { href, path } from "./route.js";
import {
  button,
  card,
  choice,
  facts,
  field,
  heading,
  link,
  linkTo,
  reply,
  stateBadges,
  toneOf,
} from "./widgets.js";

const NAMES_SHOWN = 5;
const FAILURES = {
  rejected: "Refused for good",
  expired: "Gave up: its lifetime ran out",
  attempts: "Gave up: no attempts were left",
  suppressed: "Not sent: the address is suppressed",
  undeliverable: "Gave up: there is no way to deliver it",
};

export function messagePage(_, id) {
  return [heading(`Message ${id}`), live(() => story(id))];
}

async function story(id) {
  const found = await get(path`v1/messages/${id}`, { zone: ZONE });
  const sent = found.recipients.filter((row) => row.state === "delivered" && row.host);
  const buttons = h(
    "div.buttons",
    messageButtons(found),
    sent.length > 0 && button("Record feedback…", () => recordFeedback(found.queue_id, sent)),
  );
  return h(
    "div.story",
    h(
      "div.stack",
      card(found.subject || "(no subject)", buttons, fates(found)),
      card("Timeline", null, timeline(found)),
    ),
    card("Details", null, details(found)),
  );
}

function recordFeedback(queue_id, rows) {
  const options = Object.fromEntries(rows.map((row) => [row.recipient, row.recipient]));
  ask({
    title: "Record feedback",
    body: [
      h(
        "p",
        "This is for what you heard elsewhere. It counts in the reports and towards a user's suspension, ",
        "and may suppress the address. It cannot be taken back.",
      ),
      field("Recipient", "recipient", { options }),
      choice("The message", "type", { bounced: "bounced", complained: "was reported as spam" }),
      field("A bounce's status", "status", { placeholder: "Like 5.1.1", pattern: "[45](\\.\\d{1,3}){2}" }),
      field("What was said", "reply"),
    ],
    confirm: "Record",
    work: async (values) => {
      await post("v1/feedback", { ...values, queue_id });
      return `Recorded for ${values.recipient}.`;
    },
  });
}

function details(found) {
  const alike = (name) => found[name] && link(href("messages", { [name]: found[name] }), found[name]);
  return facts({
    From: alike("sender") || "<> (a report, which never bounces)",
    Accepted: moment(found.created),
    Scheduled: found.send_at && moment(found.send_at),
    Expires: moment(found.expires),
    Class: alike("class"),
    Tag: alike("tag"),
    User: found.user && linkTo("users", found.user),
    Client: alike("client"),
    Size: size(found.size),
    "Message-ID": alike("message_id"),
    Metadata: found.metadata && h("code", JSON.stringify(found.metadata)),
  });
}

/** Recipients that share a fate are told of together. */
function fates({ recipients, queue_id }) {
  const groups = Map.groupBy(recipients, (row) => `${row.state} ${row.explanation} ${row.reply}`);
  return [...groups.values()].map((rows) =>
    h(
      "div.fate",
      h("p", stateBadges(rows[0]), h("strong", names(rows, queue_id))),
      h("p", rows[0].explanation),
      reply(rows[0].bounce || rows[0].reply),
      rows[0].resent_as && h("p", link(href(`messages/${rows[0].resent_as}`), "Show the copy")),
    ),
  );
}

/** Each leads to a search that finds it alone, where it can be acted on without the others. */
function names(rows, queue_id) {
  const shown = rows
    .slice(0, NAMES_SHOWN)
    .map(({ recipient, alias }, index) => [
      index > 0 && ", ",
      link(href("messages", { queue_id, recipient }), recipient),
      alias && ` (for ${alias})`,
    ]);
  const rest = rows.length - NAMES_SHOWN;
  return [shown, rest > 0 && [" and ", link(href("messages", { queue_id }), `${number(rest)} more`)]];
}

function timeline({ events, recipients }) {
  const steps = Map.groupBy(
    events,
    (event) => `${event.time.slice(0, 19)} ${sentence(event)} ${event.reply}`,
  );
  return h(
    "ol.timeline",
    [...steps.values()].map(([event, ...others]) =>
      h(
        `li.${toneOf(event.type)}`,
        h(
          "p",
          h("strong", sentence(event)),
          recipients.length > 1 &&
            ` for ${others.length ? counted(others.length + 1, "recipient") : event.recipient}`,
        ),
        h(
          "small",
          moment(event.time),
          " · ",
          relative(event.time),
          event.attempt && ` · attempt\u00a0${event.attempt}`,
        ),
        reply(event.reply),
      ),
    ),
  );
}

function sentence({ type, host, cause, reason }) {
  const why = CAUSES[cause] ? ` (${CAUSES[cause]})` : "";
  const who = reason === "user" ? "its user" : "an operator";
  const sentences = {
    accepted: "Accepted and stored",
    deferred: `Deferred${host ? ` by ${host}` : ""}${why}`,
    delayed: "Still not delivered when its delay notice fell due",
    delivered: host ? `Delivered to ${host}` : "Ended without being sent",
    failed: `${FAILURES[reason] ?? "Failed"}${why}`,
    cancelled: reason === "replaced" ? "Replaced by a newer message" : `Cancelled by ${who}`,
    held: `Held by ${who}`,
    released: `Released by ${who}`,
    suppressed: "The address was put on the suppression list",
    bounced: `Bounced after delivery${why}`,
    complained: "Reported as spam",
    unsubscribed: "The recipient unsubscribed",
    confirmed: "The provider delivered it",
  };
  return sentences[type] ?? words(type);
}
