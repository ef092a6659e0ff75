// The pieces that pages are made of.

import { h } from "./dom.js";
import { number, words } from "./format.js";
import { currentRoute, go, href, path } from "./route.js";

const COPIED_TIME = 2000;
const TONES = {
  good: ["ok", "delivered", "confirmed", "active", "verified", "found", "done"],
  warn: [
    "deferred",
    "delayed",
    "slowed",
    "stalled",
    "limited",
    "over_quota",
    "warming",
    "suppressed",
    "unsubscribed",
    "troubled",
    "senders_held",
    "unverified",
    "not_found",
    "refused",
  ],
  bad: ["failed", "down", "bounced", "complained", "suspended", "absent", "unusable_key"],
  info: ["held", "paused", "sending", "rotating"],
};

export function toneOf(state) {
  return Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "plain";
}

export function badge(state) {
  return h(`span.badge.${toneOf(state)}`, state === "ok" ? "OK" : words(state));
}

/** A recipient's state, and what was heard after its delivery. Mail that bounced was not delivered. */
export function stateBadges({ state, waits_for, host, feedback }) {
  const undone = feedback.includes("bounced") ? ["delivered", "confirmed"] : [];
  const own = waits_for === "sending" ? "sending" : state === "delivered" && !host ? "not_sent" : state;
  return [own, ...feedback].filter((one) => !undone.includes(one)).map((one) => [badge(one), " "]);
}

export function heading(title, ...beside) {
  return h("div.heading", h("h1", title), h("div.buttons", beside));
}

export function card(title, aside, ...content) {
  return h("section.card", h("div.card-head", h("h2", title), aside), content);
}

export function tile(label, value, note, { href, tone } = {}) {
  const selector = `${href ? "a" : "div"}.tile.card${tone ? `.${tone}` : ""}`;
  return h(selector, { href }, h("span", label), h("strong", value), h("small", note));
}

export function notice(tone, ...text) {
  return h(`p.notice.${tone}`, { role: "alert" }, text);
}

export function empty(title, hint) {
  return h("div.empty", h("strong", title), hint && h("p", hint));
}

export function reply(text) {
  return text && h("samp.reply", { title: text }, text);
}

export function link(target, ...text) {
  return h("a", { href: target }, text);
}

export function button(label, onclick, kind = "plain") {
  return h(`button.${kind}`, { type: "button", "data-key": label, onclick }, label);
}

/** A link to the page of one user or domain. */
export function linkTo(page, name) {
  return link(href(path`${page}/${name}`), name);
}

/** Text that is to be pasted elsewhere. */
export function copyable(text, what) {
  const onclick = async ({ currentTarget: pressed }) => {
    const byClipboard = async () => navigator.clipboard.writeText(text);
    // Over plain HTTP, browsers offer the clipboard only to localhost.
    const bySelection = () => {
      getSelection().selectAllChildren(pressed.previousSibling);
      return document.execCommand("copy");
    };
    pressed.textContent = (await byClipboard().then(() => true, bySelection)) ? "Copied" : "Selected";
    setTimeout(() => (pressed.textContent = "Copy"), COPIED_TIME);
  };
  const copy = h(
    "button",
    { type: "button", title: `Copy: ${what}`, "aria-live": "polite", onclick },
    "Copy",
  );
  return h("div.copyable", h("code", text), copy);
}

/** How much of a quota or an allowance is used. */
export function usage(used, most, unit = "") {
  return h(
    "div.usage",
    `${number(used)} of ${number(most)}${unit}`,
    h("meter", { value: used, max: most, high: most * 0.9, optimum: 0, "aria-hidden": "true" }),
  );
}

/** `columns` gives, by heading, the function that fills a row's cell. A heading that ends in # is numeric. */
export function table(rows, keyOf, columns) {
  const shown = Object.entries(columns).map(([name, cell]) => ({
    label: name.replace(/ #$/, ""),
    kind: name.endsWith("#") ? "numeric" : name === "Actions" ? "actions" : "text",
    cell,
  }));
  const cells = (row) =>
    shown.map(({ label, kind, cell }) => h(`td.${kind}`, { "data-label": label }, cell(row)));
  return h(
    "table",
    h(
      "thead",
      h(
        "tr",
        shown.map(({ label, kind }) => h(`th.${kind}`, { scope: "col" }, label)),
      ),
    ),
    h(
      "tbody",
      rows.map((row) => h("tr", { "data-key": keyOf(row) }, cells(row))),
    ),
  );
}

export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value);
  return h(
    "dl.facts",
    known.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}

/** A link to this page with some of its URL's fields changed, from its first row on. */
export function here(changes) {
  const { page, id, query } = currentRoute();
  return href(id ? path`${page}/${id}` : page, { ...query, cursor: "", ...changes });
}

/** Searches for what has been typed, if that has not been done, so that it is neither lost nor ignored. */
export function applyTyped(changes = {}) {
  const form = document.querySelector("form.search");
  const wanted = { ...(form && valuesOf(form)), ...changes };
  const { query } = currentRoute();
  if (Object.entries(wanted).some(([name, value]) => value !== (query[name] ?? ""))) go(here(wanted));
  return currentRoute().query;
}

/** `also` has any other fields of the URL that choosing a tab sets. */
export function tabs(name, chosen, labels, { title = words(name), also } = {}) {
  const choose = (value) => (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    applyTyped({ ...also, [name]: value, cursor: "" });
  };
  return h(
    "nav.tabs",
    { "aria-label": title },
    Object.entries(labels).map(([value, label]) =>
      h(
        "a",
        {
          id: `tab-${value}`,
          href: here({ ...also, [name]: value }),
          "aria-current": value === chosen && "true",
          onclick: choose(value),
        },
        label,
      ),
    ),
  );
}

export function pager(cursor) {
  const later = currentRoute().query.cursor;
  return (
    (later || cursor) &&
    h(
      "nav.pager",
      { "aria-label": "Paging" },
      later && h("a.first", { href: here({}) }, "← First page"),
      cursor && h("a.next", { href: here({ cursor }) }, "Next page →"),
    )
  );
}

/** With `options`, a choice among them. Other attributes, but for the `hint`, go to the input. */
export function field(label, name, { options, value, hint, ...attributes } = {}) {
  const choices = Object.entries(options ?? {}).map(([key, text]) =>
    h("option", { value: key, selected: key === value }, text),
  );
  const control = options
    ? h("select", { name }, choices)
    : h("input", {
        name,
        value,
        autocomplete: "off",
        autocapitalize: "off",
        spellcheck: "false",
        ...attributes,
      });
  return h("label", h("span", label), control, hint && h("small", hint));
}

/** One of a few, each with a sentence. The first is chosen to begin with. */
export function choice(legend, name, options) {
  return h(
    "fieldset",
    h("legend", legend),
    Object.entries(options).map(([value, text], index) =>
      h("label.choice", h("input", { type: "radio", name, value, checked: index === 0 }), text),
    ),
  );
}

/** The items of a field that takes a list. */
export function itemsOf(text) {
  return text.split(/[\s,]+/).filter(Boolean);
}

export function valuesOf(form) {
  return Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim?.() ?? value]));
}

/** Its fields go into the URL. */
export function searchForm(fields, ...more) {
  const onsubmit = (event) => {
    event.preventDefault();
    go(here(valuesOf(event.target)));
  };
  return h(
    "form.search",
    { role: "search", onsubmit },
    h("div.fields", fields, h("button.primary", { id: "search" }, "Search")),
    more,
  );
}

/** The type is one that no browser displays, as a blob has this page's origin. */
export function download(name, content) {
  const url = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href: url, download: name }).click();
  URL.revokeObjectURL(url);
}
