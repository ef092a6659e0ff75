// The audit log: who changed what.

import { get } from "./api.js";
import { h } from "./dom.js";
import { moment, relative } from "./format.js";
import { live } from "./live.js";
import { badge, empty, field, heading, pager, searchForm, table } from "./widgets.js";

const PAGE = 50;

export function auditPage({ search, cursor }) {
  const load = async () => {
    const found = await get("v1/audit", { search, cursor, limit: PAGE });
    const nothing = empty(
      search ? "No entry matches." : "No change is on record.",
      "Entries are kept for retention.audit. Submissions, feedback and dry runs are left out.",
    );
    return [
      h("div.card.audit", found.entries.length ? entryTable(found.entries) : nothing),
      pager(found.cursor),
    ];
  };
  return [
    heading("Audit log"),
    searchForm(
      field("Entry contains", "search", { value: search, placeholder: "Like users.remove. Case matters" }),
    ),
    live(load),
  ];
}

function entryTable(entries) {
  return table(entries, (entry) => entry.id, {
    When: (entry) => [moment(entry.time), h("small", relative(entry.time))],
    Who: ({ by, via, client }) => [by, h("small", via && `by ${via}`, client && ` from ${client}`)],
    What: ({ operation, request }) => [
      h("strong", operation),
      Object.entries(request).map(([name, value]) =>
        h("small", `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`),
      ),
    ],
    Result: result,
  });
}

function result({ status }) {
  if (status === null) return [badge("unfinished"), h("small", "still running, or cut short")];
  if (status < 400) return badge("done");
  return [badge(status < 500 ? "refused" : "failed"), h("small", `HTTP ${status}`)];
}
