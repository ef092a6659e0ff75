// Numbers, times and the API's names, as people say them.

import { h } from "./dom.js";

const UNITS = Object.entries({ d: 86400, h: 3600, min: 60, s: 1 });
const MOMENT = new Intl.DateTimeFormat(undefined, {
  year: "numeric",
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
  timeZoneName: "short",
});

export const ZONE = MOMENT.resolvedOptions().timeZone;

export const CAUSES = {
  greylisted: "Greylisted",
  rate_limited: "Rate limited",
  reputation: "Reputation or blocklist",
  mailbox_full: "Mailbox full",
  bad_mailbox: "No such mailbox",
  bad_domain: "No such domain",
  sender_auth: "SPF, DKIM or DMARC",
  content: "Content refused",
  too_large: "Too large",
  tls: "TLS trouble",
  server_error: "Fault at the receiver",
  account: "Provider account",
  dns: "DNS trouble",
  network: "Unreachable",
  local: "Fault on this relay",
  other: "Other refusal",
};

export const WHYS = {
  held: "Held by an operator or its user",
  paused: "Paused by an operator",
  scheduled: "Scheduled by its sender",
  limited: "At a rate or quota of ours",
  slowed: "Slowed at the receiver's request",
  warming: "Our address is warming up",
  absent: "No running relay has our address",
  route: "Needs a route that rewrites From",
  user: "Its user is suspended or removed",
  domain: "Its From domain is not verified, or not its user's",
  key: "Its DKIM key cannot be used",
  turn: "Waiting for its turn",
  ...CAUSES,
};

let relayAhead = 0; // The relay's clock is the one that counts, and --dev can move it.

export function setNow(time) {
  relayAhead = Date.parse(time) - Date.now();
}

export function secondsSince(time) {
  return (Date.now() + relayAhead - Date.parse(time)) / 1000;
}

export function roughly(seconds) {
  const [unit, size] = UNITS.find(([, size]) => seconds >= 1.5 * size) ?? UNITS.at(-1);
  return `${Math.max(0, Math.round(seconds / size))}\u00a0${unit}`;
}

export function moment(time) {
  return MOMENT.format(new Date(time));
}

/** Some parts of a moment, for a chart. Its clock has 24 hours too. */
export function partOfMoment(seconds, style, timeZone) {
  return new Date(seconds * 1000).toLocaleString(undefined, { ...style, hourCycle: "h23", timeZone });
}

export function relative(time) {
  const past = secondsSince(time);
  const words = past >= 1 ? `${roughly(past)} ago` : past <= -1 ? `in ${roughly(-past)}` : "now";
  return h("time", { datetime: time, title: moment(time) }, words);
}

/** For the end of something, which is worth reading twice. */
export function momentAndRelative(time) {
  return [moment(time), " (", relative(time), ")"];
}

export function lasting({ until }, ended = "resumed") {
  return until ? ["until ", momentAndRelative(until)] : `until it is ${ended}`;
}

/** A date that someone types is in their own zone. The relay would take it for UTC. */
export function zoned(text) {
  const [, day, clock = "00:00"] = text?.match(/^(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d(?::\d\d)?))?$/) ?? [];
  const isDay = day && new Date(day).toJSON()?.startsWith(day);
  return (isDay && new Date(`${day}T${clock}`).toJSON()) || text;
}

export function number(value) {
  return value.toLocaleString();
}

/** For a place that has no room for a large number's every digit. */
export function briefly(value) {
  return value < 1e6
    ? number(value)
    : value.toLocaleString(undefined, { notation: "compact", maximumSignificantDigits: 4 });
}

export function percent(rate) {
  return rate?.toLocaleString(undefined, { style: "percent", maximumSignificantDigits: 3 }) ?? "–";
}

/** A time to delivery, which is often under a second. */
export function wait(seconds) {
  if (seconds === null) return "–";
  return seconds < 10 ? `${number(Number(seconds.toPrecision(2)))}\u00a0s` : roughly(seconds);
}

export function counted(count, one, many = `${one}s`) {
  return `${number(count)} ${count === 1 ? one : many}`;
}

export function size(bytes) {
  if (bytes < 1000) return counted(bytes, "byte");
  return bytes < 1e6 ? `${(bytes / 1e3).toFixed(1)} KB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

/** Text or elements, with commas between them. */
export function listed(items) {
  return items.map((item, index) => [index > 0 && ", ", item]);
}

export function words(name) {
  return name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
}
