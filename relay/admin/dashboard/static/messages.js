// Searching the queue and its history.

import { get } from "./api.js";
import { searchButtons } from "./changes.js";
import { h } from "./dom.js";
import { CAUSES, WHYS, counted, relative, secondsSince, zoned } from "./format.js";
import { GROUPINGS, groupTable } from "./groups.js";
import { live } from "./live.js";
import { given, href } from "./route.js";
import {
  applyTyped,
  card,
  empty,
  field,
  heading,
  link,
  pager,
  reply,
  searchForm,
  stateBadges,
  table,
  tabs,
} from "./widgets.js";

const PAGE = 50;
const EVERY_STATE = "queued,held,delivered,failed,cancelled";
const STATES = {
  "": "All",
  "queued,held": "Waiting",
  queued: "Queued",
  held: "Held",
  delivered: "Delivered",
  bounced: "Bounced later",
  failed: "Failed",
  cancelled: "Cancelled",
};
const COMMON_FILTERS = {
  recipient: ["Recipient", { placeholder: "All or part of it" }],
  sender: ["Sender", { placeholder: "All or part of it" }],
  subject: ["Subject contains"],
};
const MORE_FILTERS = {
  domain: ["Recipient's domain"],
  why: ["Why it waits", { options: { "": "Any", ...WHYS } }],
  cause: ["Last refusal's cause", { options: { "": "Any", ...CAUSES } }],
  reply: ["Reply contains"],
  class: ["Class"],
  tag: ["Tag"],
  user: ["User"],
  client: ["Client's IP address"],
  queue_id: ["Queue ID"],
  message_id: ["Message-ID"],
  newer_than: ["Newer than", { placeholder: "15m, 2027-03-01" }],
  older_than: ["Older than", { placeholder: "2h, 2027-03-01" }],
  finished_within: ["Finished within", { placeholder: "1h" }],
};
const FILTERS = { ...COMMON_FILTERS, ...MORE_FILTERS };
const ORDERS = { "": "Newest first", oldest: "Oldest first", finished: "Last finished first" };
const OBSTACLES = {
  ...WHYS,
  down: "Destination down",
  connection: "Destination stalled",
  suppressed: "Suppressed: will not be sent",
};

export function messagesPage(query) {
  const fields = (filters) =>
    Object.entries(filters).map(([name, [label, more]]) =>
      field(label, name, { value: query[name], ...more }),
    );
  const narrowed = Object.keys(FILTERS).some((name) => query[name]);
  return [
    heading("Messages", narrowed && link(href("messages", { state: query.state }), "Clear the filters")),
    searchForm(
      [
        fields(COMMON_FILTERS),
        field("Group by", "by", { value: query.by, options: { "": "Nothing", ...GROUPINGS } }),
      ],
      h(
        "details",
        { open: [...Object.keys(MORE_FILTERS), "order"].some((name) => query[name]) },
        h("summary", "More filters"),
        h(
          "div.grid-of-fields",
          fields(MORE_FILTERS),
          field("Order", "order", { value: query.order, options: ORDERS }),
        ),
      ),
    ),
    h(
      "div.toolbar",
      tabs("state", query.state ?? "", STATES),
      h(
        "div.buttons.bulk",
        { role: "group", "aria-label": "For all that match" },
        searchButtons(statesOf(query).state, () => scopeOf(applyTyped())),
      ),
    ),
    live(async () => (query.by ? groups : rows)(await filterOf(query), query)),
  ];
}

function statesOf({ state }) {
  if (state === "bounced") return { state: ["delivered"], feedback: "bounced" };
  return { state: (state && state !== "all" ? state : EVERY_STATE).split(",") };
}

async function filterOf(query) {
  return given({
    ...Object.fromEntries(Object.keys(FILTERS).map((name) => [name, query[name]])),
    ...Object.fromEntries(
      ["newer_than", "older_than", "finished_within"].map((name) => [name, zoned(query[name])]),
    ),
    recipient: await pattern("recipient", query.recipient),
    sender: await pattern("sender", query.sender),
    queue_id: query.queue_id && query.queue_id.split(","),
    ...statesOf(query),
  });
}

/** Text is found anywhere in an address. But while ana@example.net has mail, it does not find joana's. */
async function pattern(name, text) {
  if (!text || /[*<]/.test(text)) return text;
  if (!text.includes("@")) return `*${text}*`;
  const narrow = text.replace(/^@/, "*@").replace(/@$/, "@*");
  const { recipients, refused } = await get("v1/queue", {
    [name]: narrow,
    state: "all",
    order: "newest",
    limit: 1,
  });
  return recipients.length || refused.length ? narrow : `*${text}*`;
}

async function scopeOf(query) {
  const filter = await filterOf(query);
  const described = Object.entries(FILTERS)
    .filter(([name]) => filter[name])
    .map(([name, [label, more]]) => [label, more?.options?.[filter[name]] ?? String(filter[name])]);
  return { filter, described: Object.fromEntries(described) };
}

function nothingFound() {
  return h(
    "div.card",
    empty("No mail matches.", "Finished mail is kept for retention.history, a week by default."),
  );
}

async function groups(filter, query) {
  const found = await get("v1/queue/groups", { ...filter, by: query.by });
  if (!found.total) return nothingFound();
  const cut = found.group_count > found.groups.length ? `; these are the largest ${found.groups.length}` : "";
  return [
    h("div.card", groupTable(found, query.by, query)),
    h("p.quiet", `${counted(found.total, "recipient")} in ${counted(found.group_count, "group")}${cut}.`),
  ];
}

async function rows(filter, { order, cursor }) {
  const found = await get("v1/queue", {
    ...filter,
    order: order || "newest",
    cursor,
    limit: PAGE,
    total: true,
  });
  const columns = {
    Message: (row) => [
      link(href(`messages/${row.queue_id}`), row.recipient),
      row.alias && h("small", `for ${row.alias}`),
      h("span.subject", row.subject),
    ],
    From: (row) => [row.sender || "<>", h("small", row.class, row.tag && ` · ${row.tag}`)],
    State: (row) => [stateBadges(row), h("small", outlook(row))],
    "Last reply": (row) => [row.state !== "delivered" && CAUSES[row.cause], reply(row.bounce || row.reply)],
    Accepted: (row) => [
      relative(row.created),
      order === "finished" && row.finished && h("small", "ended ", relative(row.finished)),
    ],
  };
  const keyOf = (row) => row.queue_id + row.recipient;
  return [
    found.refused.length > 0 && refusals(found.refused),
    found.recipients.length > 0 && [
      h("p.quiet.total", counted(found.total, "recipient")),
      h("div.card.messages", table(found.recipients, keyOf, columns)),
    ],
    !found.recipients.length && !found.refused.length && nothingFound(),
    pager(found.cursor),
  ];
}

function refusals(events) {
  return card(
    "Refused, and never queued",
    null,
    table(events, (event) => event.id, {
      Recipient: (event) => event.recipient,
      From: (event) => [event.sender || "<>", h("small", event.user || event.client)],
      Reply: (event) => reply(event.reply),
      Refused: (event) => relative(event.time),
    }),
  );
}

function outlook({ reason, resent_as, waits_for, send_at, next_attempt, attempts }) {
  const ending = reason === "attempts" ? "out of attempts" : reason;
  if (resent_as) return [ending, ", ", link(href(`messages/${resent_as}`), "resent")];
  if (ending) return ending;
  if (next_attempt && send_at && secondsSince(send_at) < 0) return ["scheduled ", relative(send_at)];
  if (waits_for && waits_for !== "sending") return OBSTACLES[waits_for];
  if (next_attempt) return [attempts ? "retry " : "due ", relative(next_attempt)];
  return attempts > 1 && counted(attempts, "attempt");
}
