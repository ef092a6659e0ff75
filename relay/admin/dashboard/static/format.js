// Numbers, times and the API's names, as people say them.

import { h } from "./dom.js";

const UNITS = Object.entries({ d: 86400, h: 3600, min: 60, s: 1 });
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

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

export function relative(time) {
  const past = secondsSince(time);
  const words = past >= 1 ? `${roughly(past)} ago` : past <= -1 ? `in ${roughly(-past)}` : "now";
  return h("time", { datetime: time, title: moment(time) }, words);
}

export function number(value) {
  return value.toLocaleString();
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

export function words(name) {
  return name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
}
