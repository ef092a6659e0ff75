// Counts, rates and times to delivery over any period, from the roll-ups.

import { get, getFile } from "./api.js";
import { chart, OUTCOMES } from "./charts.js";
import { perform } from "./dialog.js";
import { h } from "./dom.js";
import { briefly, CAUSES, counted, number, percent, wait, words } from "./format.js";
import { live } from "./live.js";
import { given, href, queryOf } from "./route.js";
import {
  applyTyped,
  button,
  card,
  download,
  empty,
  field,
  heading,
  here,
  link,
  notice,
  searchForm,
  table,
  tabs,
  tile,
} from "./widgets.js";

const HOUR = 3600;
const DAY = 86400;
const ROWS = 100;
const PERIODS = { "24h": "24 hours", "7d": "7 days", "30d": "30 days", "90d": "90 days", "365d": "A year" };
const FIELDS = {
  site: "Site",
  user: "User",
  sender_domain: "Sender's domain",
  class: "Class",
  tag: "Tag",
  source: "Our address",
  cause: "Cause",
};
const GROUPINGS = { ...FIELDS, day: "Day (UTC)", hour: "Hour (UTC)" };
const COUNTS = ["accepted", "delivered", "deferred", "failed", "bounced", "complained", "unsubscribed"];
const RATES = { bounce_rate: "Bounce rate", complaint_rate: "Complaint rate" };
const WAITS = [
  { key: "p50_seconds", label: "Median", tone: "info", shape: "line" },
  { key: "p95_seconds", label: "95th percentile", tone: "plain", shape: "line" },
];

export function reportsPage(query) {
  const filter = filterOf(query);
  const chosen = query.from || query.to ? "" : query.last || "30d";
  return [
    heading(
      "Reports",
      button("Download CSV", () => perform(() => save(applyTyped()))),
    ),
    tabs("last", chosen, PERIODS, { title: "Period", also: { from: "", to: "" } }),
    searchForm([
      field("From (UTC)", "from", { type: "date", value: query.from }),
      field("To (UTC)", "to", { type: "date", value: query.to }),
      field("Group by", "by", { value: groupingOf(query)[0], options: GROUPINGS }),
      field("Then by", "then", { value: query.then, options: { "": "Nothing", ...GROUPINGS } }),
    ]),
    Object.keys(filter).length > 0 &&
      h(
        "p",
        Object.entries(filter).map(([name, value]) => [`${FIELDS[name]}: `, h("strong", value), ". "]),
        link(href("reports", { ...query, ...blank(FIELDS) }), "Show all mail"),
      ),
    live(async () => report(requestOf(query), groupingOf(query))),
  ];
}

function filterOf(query) {
  return given(Object.fromEntries(Object.keys(FIELDS).map((name) => [name, query[name]])));
}

function groupingOf(query) {
  return [...new Set([query.by || "site", query.then].filter(Boolean))];
}

function requestOf(query) {
  if (query.to && query.from > query.to) throw new Error("From: it is later than To.");
  return { ...filterOf(query), since: query.from || query.last || "30d", until: dayAfter(query.to) };
}

async function save(query) {
  const asked = { ...requestOf(query), by: groupingOf(query), format: "csv" };
  download("report.csv", await getFile(`v1/report${queryOf(asked)}`));
}

function blank(fields) {
  return Object.fromEntries(Object.keys(fields).map((name) => [name, ""]));
}

/** A person who names the last day means to include it. What is no date is left for the relay to refuse. */
function dayAfter(date) {
  const time = Date.parse(date);
  return Number.isNaN(time) ? date : new Date(time + DAY * 1000).toISOString();
}

async function report(asked, by) {
  const found = await get("v1/report", { ...asked, by, limit: ROWS });
  const [since, until, now] = [found.since, found.until, found.now].map((time) => Date.parse(time) / 1000);
  const span = [found.since, found.until].map((time) => time.slice(0, 16).replace("T", " ")).join(" to ");
  if (!found.row_count)
    return h(
      "div.card",
      empty(
        "There was no such mail.",
        `From ${span} UTC. ${found.caveat || "Reports go back as far as retention.reports."}`,
      ),
    );
  const end = Math.min(until, now + 1);
  const [unit, step] = end - since <= 3 * DAY && now - since < 7 * DAY ? ["hour", HOUR] : ["day", DAY];
  const { rows } = await get("v1/report", { ...asked, by: unit });
  const known = new Map(rows.map((row) => [Date.parse(row[unit]) / 1000, row]));
  const points = [];
  for (let time = since - (since % step); time < end; time += step)
    points.push({ time, accepted: 0, delivered: 0, deferred: 0, failed: 0, ...known.get(time) });
  const axis = { step, timeZone: "UTC" };
  const cut = found.row_count > ROWS ? ` The CSV has all ${counted(found.row_count, "row")}.` : "";
  return [
    Object.keys(RATES)
      .filter((name) => isOver(found.total, name, found))
      .map((name) =>
        notice(
          "bad",
          `The ${words(name).toLowerCase()} is ${percent(found.total[name])}. The large providers object from ${percent(found.limits[name])}.`,
        ),
      ),
    tiles(found),
    h(
      "div.halves",
      chart(`Recipients per ${unit}`, points, OUTCOMES, axis),
      chart("Time to delivery", points, WAITS, { ...axis, unit: "seconds" }),
      Object.entries(RATES).map(([key, label]) =>
        chart(label, points, [{ key, label: "Rate", tone: "info", shape: "line" }], {
          ...axis,
          unit: "rate",
          limit: found.limits[key],
        }),
      ),
    ),
    card(
      `By ${by.map((name) => GROUPINGS[name].replace(/^./, (first) => first.toLowerCase())).join(" and ")}`,
      null,
      h("div.report", rowTable(found)),
    ),
    h("p.quiet", `From ${span} UTC.${cut} ${found.caveat}`),
  ];
}

function isOver(row, name, { limits }) {
  return row[name] >= limits[name];
}

function tiles(found) {
  const { total } = found;
  const rateTile = (name, note) =>
    tile(RATES[name], percent(total[name]), note, { tone: isOver(total, name, found) && "bad" });
  return h(
    "div.tiles",
    tile("Accepted", briefly(total.accepted), `${number(total.cancelled)} cancelled`),
    tile("Delivered", briefly(total.delivered), counted(total.deferred, "deferral")),
    rateTile("bounce_rate", `${number(total.failed)} failed, ${number(total.bounced)} later`),
    rateTile("complaint_rate", counted(total.complained, "complaint")),
    tile("Unsubscribed", briefly(total.unsubscribed), "recipients"),
    tile("Median delivery", wait(total.p50_seconds), `95% within ${wait(total.p95_seconds)}`),
  );
}

function rowTable(found) {
  const count = (name) => [`${words(name)} #`, (row) => number(row[name])];
  const rate = ([name, label]) => [
    `${label} #`,
    (row) =>
      isOver(row, name, found)
        ? h("span.badge.bad", { title: "Over the large providers' limit" }, `▲ ${percent(row[name])}`)
        : percent(row[name]),
  ];
  // Mail has no site, address or cause yet when it is accepted.
  const ofAttempts = found.by.some((name) => ["site", "source", "cause"].includes(name));
  const counts = COUNTS.filter((name) => !(ofAttempts && name === "accepted"));
  const rows = found.rows.filter((row) => counts.some((name) => row[name]));
  if (!rows.length) return empty("None of this mail has been tried yet.");
  const columns = [
    ...found.by.map((name) => [GROUPINGS[name], (row) => valueOf(row, name)]),
    ...counts.map(count),
    ...Object.entries(RATES).map(rate),
    ["Median #", (row) => wait(row.p50_seconds)],
    ["95% #", (row) => wait(row.p95_seconds)],
  ];
  return table(rows, (row) => JSON.stringify(found.by.map((name) => row[name])), Object.fromEntries(columns));
}

/** A value leads to the report on its own mail. */
function valueOf(row, name) {
  const value = row[name];
  if (!(name in FIELDS)) return h("time", value.slice(0, 16).replace("T", " "));
  if (!value) return h("span.quiet", "None");
  return link(here({ [name]: value }), name === "cause" ? (CAUSES[value] ?? value) : value);
}
