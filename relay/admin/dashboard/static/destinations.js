// Destinations: how each is doing, and an operator's pauses and limits.

import { get, post } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { counted, lasting, listed, number, zoned } from "./format.js";
import { live } from "./live.js";
import { endField, preview } from "./previews.js";
import { replacement, restraintLine, senderLink } from "./restraints.js";
import { given, href } from "./route.js";
import {
  badge,
  button,
  choice,
  empty,
  field,
  heading,
  link,
  pager,
  searchForm,
  table,
  tabs,
} from "./widgets.js";

const PAGE = 50;

export function destinationsPage({ search, troubled, cursor }) {
  const load = async () => {
    const found = await get("v1/destinations", { search, troubled, cursor, limit: PAGE });
    const hint = "A destination is listed while it has mail, connections, a pause or a limit.";
    return [
      h(
        "div.card",
        found.total ? destinationTable(found.destinations) : empty("No destinations here.", hint),
      ),
      pager(found.cursor),
    ];
  };
  return [
    heading(
      "Destinations",
      button("Pause a destination…", () => pause()),
      button("Limit a destination…", () => limit()),
    ),
    searchForm(field("Name or domain contains", "search", { value: search })),
    tabs("troubled", troubled ?? "", { "": "All", true: "Held back" }),
    live(load),
  ];
}

export function destinationTable(destinations) {
  return h(
    "div.destinations",
    table(destinations, (one) => one.destination, {
      Destination: (one) => [h("strong", nameOf(one)), domains(one)],
      State: (one) => badge(one.state),
      "Why, and last reply": (one) => [
        one.restraints.map((own) =>
          restraintLine(own, nameOf(one), (id) =>
            post("v1/destinations/resume", { destination: one.destination, id }),
          ),
        ),
        one.paused_elsewhere.map((pause) =>
          h(
            "p",
            `The pause of ${mailTo(pause.destination, pause.class)} holds back ${number(pause.recipients)} here`,
          ),
        ),
        one.held_senders.map((sender) =>
          h("p", sender.why, " Waiting here for ", senderLink(sender), `: ${number(sender.queued)}.`),
        ),
      ],
      "Waiting #": (one) => [
        number(one.queued),
        one.classes.default !== one.queued &&
          Object.entries(one.classes).map(([name, count]) => h("small", `${number(count)} ${name}`)),
        one.overlaps && h("small", "also in other rows"),
      ],
      "Connections #": (one) => [
        `${one.connections}${one.most_connections ? ` of ${one.most_connections}` : ""}`,
        one.quotas.map((quota) => h("small", `${number(quota.used)} used of ${quota.rate}`)),
      ],
      Actions: ({ destination }) =>
        h(
          "div.buttons",
          button("Pause…", () => pause(destination)),
          button("Limit…", () => limit(destination)),
        ),
    }),
  );
}

function domains(one) {
  const waiting = (domain) => link(href("messages", { state: "queued,held", domain }), domain);
  return h("small", listed(one.domains.map(waiting)));
}

function nameOf({ destination }) {
  return destination === "*" ? "All destinations" : destination;
}

function mailTo(destination, mailClass) {
  return `${mailClass || "all"} mail to ${destination === "*" ? "all destinations" : destination}`;
}

function destinationField(destination) {
  return (
    !destination &&
    field("Destination", "destination", { required: true, placeholder: "A domain, a route, or *" })
  );
}

function pause(known) {
  const fieldsOf = (values) => given({ destination: known ?? values.destination, class: values.class });
  const effect = async (values) => {
    if (!fieldsOf(values).destination) return null;
    const request = { ...fieldsOf(values), dry_run: true };
    const { queued, fallback, replaces } = await post("v1/destinations/pause", request);
    return [
      replacement(replaces),
      h("p", `It applies to ${counted(queued, "waiting recipient")}, and to new mail.`),
      fallback
        ? choice("Meanwhile, that mail", "meanwhile", {
            fallback: `goes by the fallback, ${fallback}`,
            waits: "waits, and still expires",
          })
        : h("p.waits", "That mail waits, and still expires."),
    ];
  };
  ask({
    title: `Pause ${known ?? "a destination"}`,
    body: [
      destinationField(known),
      field("Only this class", "class", { placeholder: "Like bulk. Empty: all mail" }),
      endField("for", "Without an end, it lasts until it is resumed."),
      preview(effect),
    ],
    confirm: "Pause",
    work: async (values) => {
      // Mail takes a fallback only if the dialog has said so.
      const fallback = values.meanwhile === "fallback";
      const request = { ...fieldsOf(values), ...given({ for: zoned(values.for) }), fallback };
      const set = await post("v1/destinations/pause", request);
      return [
        `Paused ${mailTo(set.destination, values.class)} `,
        lasting(set),
        set.fallback
          ? `. It goes by ${set.fallback}.`
          : `, with ${counted(set.queued, "recipient")} waiting.`,
      ];
    },
  });
}

function limit(known) {
  const effect = async ({ destination = known, rate }) => {
    if (!destination || !rate) return null;
    const { replaces } = await post("v1/destinations/limit", { destination, rate, dry_run: true });
    return replacement(replaces);
  };
  ask({
    title: `Limit ${known ?? "a destination"}`,
    body: [
      h(
        "p",
        "Mail goes there no faster than this. Past an hourly or daily limit, it takes any fallback route.",
      ),
      destinationField(known),
      field("Rate", "rate", { required: true, placeholder: "Like 10/s or 500/h" }),
      endField("for", "Without an end, it lasts until it is lifted."),
      preview(effect),
    ],
    confirm: "Limit",
    work: async (values) => {
      const request = given({ destination: known, ...values, for: zoned(values.for) });
      const set = await post("v1/destinations/limit", request);
      return [`Limited ${mailTo(set.destination)} to ${values.rate} `, lasting(set, "lifted"), "."];
    },
  });
}
