// The list of users.

import { get } from "./api.js";
import { perform } from "./dialog.js";
import { h } from "./dom.js";
import { counted, listed, number } from "./format.js";
import { live } from "./live.js";
import { editUser } from "./user_settings.js";
import {
  badge,
  button,
  empty,
  field,
  heading,
  linkTo,
  pager,
  searchForm,
  table,
  tabs,
  usage,
} from "./widgets.js";

const PAGE = 50;
const DOMAINS_SHOWN = 3;

export function usersPage({ search, suspended, cursor }) {
  const load = async () => {
    const found = await get("v1/users", { search, suspended, cursor, limit: PAGE });
    const nothing =
      search || suspended || cursor
        ? empty("No user matches.")
        : empty(
            "There are no users.",
            "Give each customer or application one, with its own tokens and limits.",
          );
    return [
      found.total > 0 && h("p.quiet.total", counted(found.total, "user")),
      h("div.card", found.users.length ? userTable(found.users) : nothing),
      pager(found.cursor),
    ];
  };
  return [
    heading(
      "Users",
      button("Add a user…", () => perform(editUser)),
    ),
    searchForm(field("Name contains", "search", { value: search })),
    tabs("suspended", suspended ?? "", { "": "All", true: "Suspended" }),
    live(load),
  ];
}

function userTable(users) {
  return table(users, (user) => user.name, {
    User: (user) => [linkTo("users", user.name), user.in_file && h("small", "in the settings file")],
    State: (user) => [
      userBadge(user),
      h("small", user.suspension?.reason),
      user.webhook?.error && h("small", "Its webhook is failing"),
    ],
    Domains: ({ domains }) => [
      listed(domains.slice(0, DOMAINS_SHOWN).map((name) => linkTo("domains", name))),
      domains.length > DOMAINS_SHOWN && ` and ${number(domains.length - DOMAINS_SHOWN)} more`,
    ],
    "Quota used": quotaUse,
    "Tokens #": (user) => !user.in_file && user.tokens.length,
  });
}

export function userBadge(user) {
  return badge(user.suspended ? "suspended" : "active");
}

export function quotaUse({ quotas }) {
  return quotas.map(({ rate, used }) => {
    const [most, period] = rate.split("/");
    return usage(used, Number(most), `/${period}`);
  });
}
