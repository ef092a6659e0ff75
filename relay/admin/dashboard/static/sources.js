// Our own addresses: each one's warm-up and trouble at each site, and an operator's pauses and limits.

import { get, post } from "./api.js";
import { ask, perform } from "./dialog.js";
import { h } from "./dom.js";
import { counted, lasting, listed, number, relative, zoned } from "./format.js";
import { live } from "./live.js";
import { endField, preview } from "./previews.js";
import { replacement, restraintLine } from "./restraints.js";
import { given } from "./route.js";
import {
  badge,
  button,
  card,
  empty,
  field,
  heading,
  here,
  link,
  notice,
  reply,
  searchForm,
  table,
  usage,
} from "./widgets.js";

const SITES_OF_EACH = 8;
const SITES_OF_ONE = 200;

export function sourcesPage({ source, search }) {
  const load = async () => {
    const limit = source ? SITES_OF_ONE : SITES_OF_EACH;
    const { sources } = await get("v1/sources", { source, search, limit });
    const hint =
      "The system chooses the address. Add [[sources]] to send from several, and to warm up new ones.";
    return sources.length
      ? sources.map((one) => sourceCard(one, { isAlone: Boolean(source), search }))
      : h("div.card", empty("The settings name no address of ours.", hint));
  };
  return [
    heading("Sources", source && link(here({ source: "" }), "All addresses")),
    searchForm(field("Site contains", "search", { value: search })),
    live(load),
  ];
}

function sourceCard(one, { isAlone, search }) {
  const { source, sites, total_sites } = one;
  const quiet = one.warm_up.length ? "It has sent to no site lately." : "No site has trouble with it.";
  const element = card(
    [source, " ", badge(one.state)],
    h(
      "div.buttons",
      button("Pause…", () => perform(() => pause(source))),
      button("Limit…", () => perform(() => limit(source))),
    ),
    h(
      "div.stack",
      h("p.quiet", summary(one)),
      one.state === "absent" &&
        notice("bad", "No running relay has this address, so nothing is sent from it."),
      restraintLines(one.restraints, source, source),
    ),
    sites.length ? siteTable(one) : h("p.footnote", search ? "No site matches." : quiet),
    sites.some((site) => site.allowance) &&
      h("p.footnote", "A class with a max_share, like bulk, waits before all of an allowance is used."),
    total_sites > sites.length &&
      h(
        "p.footnote",
        `These are ${number(sites.length)} of ${number(total_sites)} sites: those with trouble, then the busiest. `,
        isAlone ? "Search for any other." : link(here({ source }), "Show more"),
      ),
  );
  element.dataset.key = source;
  return element;
}

function summary({ hostname, weight, routes, warm_up }) {
  const [first, last] = [warm_up[0], warm_up.at(-1)];
  return [
    `${hostname} · weight ${number(weight)}`,
    routes.length > 0 && ` · named by ${routes.length > 1 ? "the routes" : "the route"} ${routes.join(", ")}`,
    warm_up.length > 0 &&
      ` · warms up from ${number(first)} to ${number(last)} recipients a day at each site`,
  ];
}

function restraintLines(restraints, source, name) {
  const resume = (id) => post("v1/sources/resume", { source, id });
  return restraints.map((one) => restraintLine({ ...one, source: "" }, name, resume));
}

function siteTable({ source, sites, warm_up }) {
  const warming = {
    Step: (site) => (site.step ? `${site.step} of ${warm_up.length}` : "warm"),
    Today: (site) =>
      site.allowance && [
        usage(site.used, site.allowance),
        site.day_ends && h("small", "its day ends ", relative(site.day_ends)),
      ],
  };
  return h(
    "div.sites",
    table(sites, (site) => site.site, {
      Site: (site) => site.site,
      ...(warm_up.length > 0 && warming),
      Trouble: ({ site, restraints, objection }) => [
        restraintLines(restraints, source, `${source} at ${site}`),
        objection && [
          h("p", "It objected, so this day earns no step up."),
          !restraints.some((one) => one.reply === objection) && reply(objection),
        ],
      ],
    }),
  );
}

/** What the dialogs need: the address as it is now, and the others. */
async function surroundings(source) {
  const [{ sources }, { classes }] = await Promise.all([
    get("v1/sources", { limit: "0" }),
    get("dashboard/choices"),
  ]);
  const own = sources.find((one) => one.source === source);
  if (!own) throw new Error(`${source} is no longer in the settings.`);
  return { own, others: sources.filter((one) => one !== own), classes };
}

/** Where the mail goes that this address does not send: for each route that names it, and for the rest. */
function overflow({ own, others }, mailClass = "") {
  const stops = (one) => one.kind === "paused" && ["", mailClass].includes(one.class);
  const open = others.filter((one) => one.state !== "absent" && !one.restraints.some(stops));
  const line = (which, from) => {
    const names = from.map((one) => `${one.source}${one.warm_up.length ? " (within its warm-up)" : ""}`);
    return from.length
      ? h("p", `${which} goes from `, listed(names), ".")
      : notice(
          "warn",
          `${which} has no other address. It waits, and still expires, unless its route has a fallback.`,
        );
  };
  return [
    own.routes.map((route) =>
      line(
        `Mail of the route ${route}`,
        open.filter((one) => one.routes.includes(route)),
      ),
    ),
    line(own.routes.length ? "Any mail that may use every address" : "Its share of the mail", open),
  ];
}

function nowWaiting({ queued }) {
  return queued > 0 && ` Waiting for it, with no other address: ${counted(queued, "recipient")}.`;
}

async function pause(source) {
  const found = await surroundings(source);
  const options = { "": "All mail", ...Object.fromEntries(found.classes.map((name) => [name, name])) };
  ask({
    title: `Pause ${source}`,
    body: [
      field("Which mail", "class", { options }),
      endField("for", "Without an end, it lasts until it is resumed."),
      preview(async (values) => [
        replacement(found.own.restraints.find((one) => one.kind === "paused" && one.class === values.class)),
        h("p", `No ${values.class} mail is sent from it, by MX or through a provider.`),
        overflow(found, values.class),
      ]),
    ],
    confirm: "Pause",
    work: async (values) => {
      const set = await post("v1/sources/pause", given({ source, ...values, for: zoned(values.for) }));
      return [`Paused ${values.class || "all"} mail from ${source} `, lasting(set), ".", nowWaiting(set)];
    },
  });
}

async function limit(source) {
  const found = await surroundings(source);
  ask({
    title: `Limit ${source}`,
    body: [
      field("Rate, to all destinations together", "rate", {
        required: true,
        placeholder: "Like 10/s or 5000/d",
      }),
      endField("for", "Without an end, it lasts until it is lifted."),
      replacement(found.own.restraints.find((one) => one.kind === "limited")),
      h("div.preview.stack", h("p", "Past the limit:"), overflow(found)),
    ],
    confirm: "Limit",
    work: async (values) => {
      const set = await post("v1/sources/limit", given({ source, ...values, for: zoned(values.for) }));
      return [`Limited ${source} to ${values.rate} `, lasting(set, "lifted"), ".", nowWaiting(set)];
    },
  });
}
