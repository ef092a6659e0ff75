// Mail that --dev or only_to caught.

import { get, getFile } from "./api.js";
import { perform } from "./dialog.js";
import { h } from "./dom.js";
import { moment, relative, size } from "./format.js";
import { live, once } from "./live.js";
import { href } from "./route.js";
import { isWebAddress, sandboxed } from "./sandbox.js";
import {
  button,
  card,
  download,
  empty,
  facts,
  field,
  heading,
  here,
  link,
  pager,
  searchForm,
  table,
  tabs,
} from "./widgets.js";

const PAGE = 25;
const TEXT_SHOWN = 200_000;

export function caughtPage({ search, cursor }) {
  const load = async () => {
    const { messages } = await get("v1/captured", {
      search,
      before: cursor,
      limit: PAGE + 1,
      bodies: "false",
    });
    const page = messages.reverse().slice(0, PAGE);
    const hint = "With --dev or delivery.only_to, mail shows up here instead of being sent.";
    const nothing =
      search || cursor ? empty("No caught mail matches.") : empty("No mail has been caught.", hint);
    return [
      h("div.card", page.length ? list(page, { search, page: cursor }) : nothing),
      pager(messages.length > PAGE && page.at(-1).id),
    ];
  };
  const sought = field("Address or subject contains", "search", { value: search });
  return [heading("Caught mail"), searchForm(sought), live(load)];
}

/** Each link carries the search, so that its page can lead back to it. */
function list(messages, place) {
  return table(messages, (mail) => mail.id, {
    Subject: (mail) => link(href(`caught/${mail.id}`, place), mail.subject || "(no subject)"),
    Recipients: (mail) => mail.to.join(", "),
    From: (mail) => mail.from || "<>",
    "Size #": (mail) => size(mail.size),
    Caught: (mail) => relative(mail.time),
  });
}

export function caughtMailPage({ view, search, page }, id) {
  const back = link(
    href("caught", { search, cursor: page }),
    search ? "← Back to the search" : "← All caught mail",
  );
  return [heading("Caught mail", back), once(() => opened(`v1/captured/${encodeURIComponent(id)}`, view))];
}

async function opened(path, view) {
  const mail = await get(path);
  const files = mail.attachments.map((one, index) => ({ ...one, path: `${path}/attachments/${index}` }));
  const views = {
    html: async () =>
      mail.html ? sandboxed(mail.html, await inlineImages(files)) : empty("It has no HTML part."),
    text: () => (mail.text ? h("pre.body", mail.text) : empty("It has no text part.")),
    links: () => (mail.links.length ? h("ul.body", mail.links.map(linkItem)) : empty("It has no links.")),
    raw: async () => asText(await getFile(`${path}/raw`)),
    ...Object.fromEntries(files.map((file, index) => [`file${index}`, () => shownFile(file)])),
  };
  const chosen = Object.hasOwn(views, view) ? view : mail.html ? "html" : "text";
  const labels = { html: "HTML", text: "Text", links: `Links (${mail.links.length})`, raw: "Raw" };
  const { from, to, cc, bcc, reply_to } = mail.addresses ?? {};
  return h(
    "div.story",
    card(mail.subject || "(no subject)", tabs("view", chosen, labels), await views[chosen]()),
    h(
      "div.stack",
      card(
        "Details",
        saveButton("Download", `${mail.id}.eml`, `${path}/raw`),
        facts({
          From: from,
          "Reply-To": reply_to,
          To: to,
          Cc: cc,
          Bcc: bcc,
          Envelope: `${mail.from || "<>"} → ${mail.to.join(", ")}`,
          Caught: moment(mail.time),
          Size: size(mail.size),
          "Queue ID": mail.queue_id && link(href(`messages/${mail.queue_id}`), mail.queue_id),
        }),
      ),
      files.length > 0 && card("Attachments", null, files.map(fileLine)),
    ),
  );
}

function saveButton(label, name, path) {
  return button(label, () => perform(async () => download(name, await getFile(path))));
}

function fileLine(file, index) {
  const name = file.filename || file.content_id || `attachment-${index + 1}`;
  return h(
    "div.file",
    h(
      "div",
      isImage(file) || isText(file) ? link(here({ view: `file${index}` }), name) : name,
      h("small", `${file.content_type}, ${size(file.size)}`),
    ),
    saveButton("Save", name, file.path),
  );
}

function isImage({ content_type }) {
  return content_type.startsWith("image/");
}

function isText({ content_type }) {
  return /^(text|message)\/|[/+](json|xml)$/.test(content_type);
}

/** Nothing in it can run: an image, even SVG, is only drawn, and HTML is shown as its source. */
async function shownFile(file) {
  const content = await getFile(file.path);
  if (!isImage(file)) return asText(content);
  return h("div.body", h("img.attached", { src: await dataUrl(content), alt: file.filename }));
}

async function asText(blob) {
  const text = await blob.slice(0, TEXT_SHOWN).text();
  return h("pre.body", text, blob.size > TEXT_SHOWN && "\n\n[Save it to read the rest.]");
}

async function inlineImages(files) {
  const load = async (file) => [file.content_id, await dataUrl(await getFile(file.path))];
  return new Map(await Promise.all(files.filter((file) => file.content_id).map(load)));
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(blob);
  });
}

function linkItem(target) {
  return h(
    "li",
    isWebAddress(target) ? h("a", { href: target, target: "_blank", rel: "noreferrer" }, target) : target,
  );
}
