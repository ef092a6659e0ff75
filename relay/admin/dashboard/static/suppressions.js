// The addresses that are sent nothing.

import { get, getFile, post, remove } from "./api.js";
import { ask, perform, tell } from "./dialog.js";
import { h } from "./dom.js";
import { counted, moment, momentAndRelative, number, relative, zoned } from "./format.js";
import { live } from "./live.js";
import { endField } from "./previews.js";
import { given, href, path } from "./route.js";
import {
  button,
  download,
  empty,
  field,
  heading,
  link,
  notice,
  pager,
  reply,
  searchForm,
  table,
} from "./widgets.js";

const PAGE = 50;
const REASONS = {
  manual: ["Listed by an admin", "stops all mail"],
  bad_mailbox: ["No such mailbox", "stops new mail"],
  soft_bounces: ["Repeatedly full or unavailable", "stops all but urgent mail"],
  complaint: ["Complained", "stops all but urgent and transactional mail"],
  unsubscribe: ["Unsubscribed", "stops all but urgent and transactional mail"],
};

export function suppressionsPage({ search, cursor }) {
  const load = async () => {
    const found = await get("v1/suppressions", { search, cursor, limit: PAGE });
    const nothing = search
      ? empty("No suppressed address matches.")
      : empty(
          "No address is suppressed.",
          "Those that do not exist, stay full or complain are listed by themselves.",
        );
    return [
      !found.enabled &&
        notice(
          "warn",
          "Suppression is off, as suppression.enabled is false. No entry stops mail, and none is added.",
        ),
      h("div.card.suppressions", found.suppressions.length ? entries(found) : nothing),
      pager(found.cursor),
    ];
  };
  return [
    heading(
      "Suppressions",
      button("Export all", () => perform(exportAll)),
      button("Import…", importFile),
      button("Add an address…", add),
    ),
    searchForm(field("Address contains", "search", { value: search })),
    live(load),
  ];
}

function entries({ suppressions, enabled }) {
  return table(suppressions, (one) => `${one.address} ${one.reason} ${one.sender_domain}`, {
    Address: (one) => link(href("messages", { recipient: one.address }), one.address),
    Reason: ({ reason, sender_domain }) => [
      REASONS[reason][0],
      h("small", enabled ? REASONS[reason][1] : "stops nothing", sender_domain && ` from ${sender_domain}`),
    ],
    Detail: (one) => reply(one.detail),
    Listed: (one) => one.created && relative(one.created),
    Ends: (one) => (one.expires ? [relative(one.expires), h("small", moment(one.expires))] : "never"),
    Actions: (one) => button("Remove…", () => removeEntry(one)),
  });
}

function add() {
  ask({
    title: "Suppress an address",
    body: [
      h(
        "p",
        "It is sent nothing, not even mail that is already waiting. *@example.net lists a whole domain.",
      ),
      field("Address", "address", { required: true, inputmode: "email" }),
      endField("expires", "Without an end, it lasts until it is removed."),
      field("Note", "detail"),
    ],
    confirm: "Suppress",
    work: async (entry) => {
      const added = await post("v1/suppressions", {
        entries: [given({ ...entry, expires: zoned(entry.expires) })],
      });
      if (added.listed_for_longer)
        return `${entry.address} is already listed for longer, and that entry stays.`;
      return [
        `Suppressed ${entry.address} until `,
        added.expires ? momentAndRelative(added.expires) : "removed",
        ".",
      ];
    },
  });
}

function removeEntry({ address, reason, sender_domain }) {
  const which = `${REASONS[reason][0]}${sender_domain && `, about mail from ${sender_domain}`}`;
  ask({
    title: `Remove this entry for ${address}?`,
    body: [
      h("p", h("strong", which)),
      h("p", "Only this entry is forgotten. Any other for the address stays."),
    ],
    confirm: "Remove",
    work: async () => {
      // An empty sender domain names the entry for all senders, so it must be sent too.
      const only = new URLSearchParams({ reason, sender_domain });
      const answer = await remove(`${path`v1/suppressions/${address}`}?${only}`);
      const { still_listed_as: domain, still_listed_for: reasons = [] } = answer;
      const left = [...reasons.map((one) => REASONS[one][0]), domain].filter(Boolean);
      return `Removed the entry. ${address} ${left.length ? `is still listed: ${left.join("; ")}` : "has no other"}.`;
    },
  });
}

function importFile() {
  const reasons = Object.entries(REASONS).map(([reason, [name, effect]]) => [reason, `${name}: ${effect}`]);
  ask({
    title: "Import addresses",
    body: [
      field("A CSV file in UTF-8, or one address a line", "file", { type: "file", required: true }),
      field("Reason, for lines that give none", "reason", { options: Object.fromEntries(reasons) }),
    ],
    confirm: "Import",
    work: async ({ file, reason }, dialog) => {
      const done = await post(`v1/suppressions/import?reason=${reason}`, file);
      const summary = [
        `Imported ${counted(done.imported, "address", "addresses")}.`,
        done.already_listed > 0 &&
          ` Already listed, or repeated in the file: ${number(done.already_listed)}.`,
      ];
      dialog.close();
      if (done.left_out) tell(`${counted(done.left_out, "line")} left out`, h("p", summary), badLines(done));
      return summary;
    },
  });
}

function badLines({ bad_lines, left_out }) {
  const text = bad_lines.map(({ line, problem }) => `Line ${line}: ${problem}\n`).join("");
  return [
    h("pre.lines", { tabindex: 0 }, text),
    left_out > bad_lines.length && h("p.quiet", `These are the first ${number(bad_lines.length)}.`),
    h(
      "p",
      button("Save this list", () => download("lines-left-out.txt", text)),
    ),
  ];
}

async function exportAll() {
  download("suppressions.csv", await getFile("v1/suppressions/export"));
}
