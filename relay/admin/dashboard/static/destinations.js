// Destinations: how each is doing, and an operator's pauses and limits.

import { get, post } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { CAUSES, counted, momentAndRelative, number, relative, zoned } from "./format.js";
import { live } from "./live.js";
import { endField, preview } from "./previews.js";
import { given, href } from "./route.js";
import {
  badge,
  button,
  choice,
  empty,
  field,
  heading,
  link,
  notice,
  pager,
  reply,
  searchForm,
  table,
  tabs,
} from "./widgets.js";

const PAGE = 50;
// For each kind of restraint: the words on its button, and what comes of lifting it.
const LIFTS = {
  paused: ["Resume", "The mail that only this pause holds back is sent at once."],
  limited: ["Lift the limit", "Mail goes at the usual pace again."],
  down: [
    "End the back-off",
    "All of this mail is tried at once, not one probe at a time. If the trouble has not ended, it may fail for good.",
  ],
  slowed: ["Forget the pace", "Mail goes at full speed, until the receiver objects again."],
};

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
      Destination: (one) => [
        h("strong", one.destination === "*" ? "All destinations" : one.destination),
        domains(one),
      ],
      State: (one) => badge(one.state === "ok" && one.paused_elsewhere.length ? "paused" : one.state),
      "Why, and last reply": (one) => [
        one.restraints.map((own) => restraintLine(one.destination, own)),
        one.paused_elsewhere.map((pause) =>
          h(
            "p",
            `The pause of ${mailTo(pause.destination, pause.class)} holds back ${number(pause.recipients)} here`,
          ),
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
  return h(
    "small",
    one.domains.map((domain, index) => [
      index > 0 && ", ",
      link(href("messages", { state: "queued,held", domain }), domain),
    ]),
  );
}

function mailTo(destination, mailClass) {
  return `${mailClass || "all"} mail to ${destination === "*" ? "all destinations" : destination}`;
}

function restraintLine(destination, one) {
  return h(
    "div.restraint",
    { "data-key": one.id || `${one.kind} ${one.source} ${one.reply}` },
    h("div", h("p", sentence(one)), one.kind !== "stalled" && reply(one.reply)),
    one.id && button(`${LIFTS[one.kind][0]}…`, () => lift(destination, one)),
  );
}

function sentence(one) {
  const { kind, class: mailClass, domain, sender_domain, user, source, rate, until, cause, fallback } = one;
  const part = [
    domain && ` to ${domain}`,
    sender_domain && ` from ${sender_domain}`,
    user && ` from the user ${user}`,
    source && ` sent from ${source}`,
  ].filter(Boolean);
  const which = part.length > 0 && [" for mail", part];
  const replied = one.replied && ["; it last replied ", relative(one.replied)];
  const ends = until ? ["; ends ", relative(until)] : " until resumed";
  const instead = fallback && `; its mail goes by ${fallback}`;
  const sentences = {
    paused: [`An operator paused ${mailClass ? `${mailClass} mail` : "it"}`, which, ends, instead],
    limited: [`An operator limited it${rate && ` to ${rate}`}`, which, ends],
    over_quota: [`The quota of ${rate} is spent`, ends],
    warming: [`Our address ${source} is warming up, and has sent its day's allowance`, until && ends],
    slowed: ["It asked for less", which, rate && `; the learned pace is ${rate}`, replied],
    down: [CAUSES[cause] ?? "Down", which, until && ["; next probe ", relative(until)], replied],
    stalled: one.reply,
  };
  return sentences[kind];
}

function lift(destination, one) {
  const [confirm, effect] = LIFTS[one.kind];
  const isLearned = one.kind === "down" || one.kind === "slowed";
  ask({
    title: `${confirm}: ${destination === "*" ? "all destinations" : destination}`,
    body: [
      h("p", sentence(one), "."),
      reply(one.reply),
      isLearned ? notice("warn", effect) : h("p", effect),
      h("p.quiet", "Any other pause, limit or back-off stays."),
    ],
    confirm,
    danger: one.kind === "down",
    work: async () => {
      const { ended } = await post("v1/destinations/resume", { destination, id: one.id });
      return ended ? "Lifted." : "It had already ended.";
    },
  });
}

function destinationField(destination) {
  return (
    !destination &&
    field("Destination", "destination", { required: true, placeholder: "A domain, a route, or *" })
  );
}

function lasting({ until }) {
  return until ? ["until ", momentAndRelative(until)] : "until it is resumed";
}

function pause(known) {
  const fieldsOf = (values) => given({ destination: known ?? values.destination, class: values.class });
  const effect = async (values) => {
    if (!fieldsOf(values).destination) return null;
    const { queued, fallback } = await post("v1/destinations/pause", { ...fieldsOf(values), dry_run: true });
    return [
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
    ],
    confirm: "Limit",
    work: async (values) => {
      const request = given({ destination: known, ...values, for: zoned(values.for) });
      const set = await post("v1/destinations/limit", request);
      return [`Limited ${mailTo(set.destination)} to ${values.rate} `, lasting(set), "."];
    },
  });
}
