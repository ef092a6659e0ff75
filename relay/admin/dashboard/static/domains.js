// The list of registered domains, and registering one.

import { exists, get, put } from "./api.js";
import { ask, perform } from "./dialog.js";
import { h } from "./dom.js";
import { counted } from "./format.js";
import { live } from "./live.js";
import { given, go, href, path } from "./route.js";
import {
  badge,
  button,
  empty,
  field,
  heading,
  linkTo,
  notice,
  pager,
  searchForm,
  table,
  tabs,
} from "./widgets.js";

const PAGE = 50;
export const PURPOSES = { dkim: "DKIM", spf: "SPF", dmarc: "DMARC", return_path: "Return path" };

export function domainsPage({ search, user, unverified, cursor }) {
  const load = async () => {
    const found = await get("v1/domains", { search, user, unverified, cursor, limit: PAGE });
    const nothing =
      search || user || unverified || cursor
        ? empty("No registered domain matches.")
        : empty("No domain is registered.", "Those whose DKIM keys are in the settings file are not listed.");
    return [
      found.total > 0 && h("p.quiet.total", counted(found.total, "domain")),
      h("div.card", found.domains.length ? domainTable(found.domains) : nothing),
      pager(found.cursor),
    ];
  };
  return [
    heading(
      "Domains",
      button("Register a domain…", () => perform(() => register(user))),
    ),
    searchForm([field("Name contains", "search", { value: search }), field("User", "user", { value: user })]),
    tabs("unverified", unverified ?? "", { "": "All", true: "Unverified" }),
    live(load),
  ];
}

export function domainTable(domains, { withUser = true } = {}) {
  const missing = ({ records, rotating }) =>
    records
      .filter((one) => !one.published && !one.needed_until)
      .map(({ purpose }) => (rotating && purpose === "dkim" ? "the new DKIM key" : PURPOSES[purpose]));
  return table(domains, (one) => one.domain, {
    Domain: (one) => linkTo("domains", one.domain),
    ...(withUser && { User: owner }),
    State: (one) => [domainBadge(one), (one.key_error || !one.verified) && h("small", "its mail waits")],
    "Not in DNS": (one) => [...new Set(missing(one))].join(", "),
  });
}

export function owner({ user }) {
  return user ? linkTo("users", user) : h("span.quiet", "the operator's own");
}

export function domainBadge({ key_error, verified, rotating }) {
  return badge(key_error ? "unusable_key" : rotating ? "rotating" : verified ? "verified" : "unverified");
}

export function returnPathField(value) {
  return field("Return-path host", "return_path", {
    value,
    placeholder: "Empty: none",
    hint: "A subdomain, like bounces.shop.example, with which SPF aligns with From.",
  });
}

export async function register(user) {
  const { has_return_paths } = await get("dashboard/choices");
  ask({
    title: "Register a domain",
    body: [
      field("Domain", "domain", { required: true, placeholder: "Like shop.example" }),
      field("User", "user", { value: user, placeholder: "Empty: the operator's own" }),
      has_return_paths && returnPathField(),
      notice(
        "warn",
        "This makes its DKIM key. From then until the key's record is published, all mail from the domain waits.",
      ),
    ],
    confirm: "Register",
    work: async ({ domain, ...fields }, dialog) => {
      if (await exists(path`v1/domains/${domain}`))
        throw new Error(`Domain: ${domain} is already registered.`);
      const made = await put(path`v1/domains/${domain}`, given(fields));
      if (dialog.open) go(href(path`domains/${made.domain}`));
      return `Registered ${made.domain}. Publish its records next.`;
    },
  });
}
