// One domain: the DNS records that it needs, what was found of them, and its key.

import { exists, get, post, put, remove } from "./api.js";
import { ask, perform } from "./dialog.js";
import { h, patch } from "./dom.js";
import { PURPOSES, domainBadge, owner, returnPathField } from "./domains.js";
import { counted, moment, momentAndRelative } from "./format.js";
import { live, refreshAll } from "./live.js";
import { go, href, path } from "./route.js";
import { badge, button, card, copyable, facts, heading, link, notice } from "./widgets.js";

const ADVICE = {
  dkim: "Needed. Some DNS hosts want the value cut into strings of 255 characters.",
  spf: "Advised. If the domain has an SPF record, add these terms to it. Behind a provider, use the provider's.",
  dmarc: "Advised. Any policy of the domain or of a parent will do.",
  return_path: "The host is used once this is found.",
};

export function domainPage(_, name) {
  // The relay keeps whether a record is published. Only the answer to a check says what is wrong with it.
  const check = { isRunning: false, time: null, records: [] };
  const verify = async () => {
    check.isRunning = true;
    const found = await post(path`v1/domains/${name}/verify`).finally(() => (check.isRunning = false));
    Object.assign(check, { time: Date.now(), records: found.records });
    return found;
  };
  const verifyNow = () => {
    if (check.isRunning) return;
    perform(async () => {
      const { records } = await verify();
      const faults = records.filter((one) => one.problem).length;
      return faults ? `Not confirmed: ${faults} of ${records.length} records.` : "Every record was found.";
    });
    refreshAll();
  };
  const buttons = h("div.buttons");
  const load = async () => {
    const domain = await get(path`v1/domains/${name}`);
    patch(buttons, h("div", domainButtons(domain)));
    return [
      await whyMailWaits(domain),
      h("div.story", recordsCard(domain, check, verifyNow), detailsCard(domain)),
    ];
  };
  verify().then(refreshAll, refreshAll);
  return [heading(`Domain ${name}`, buttons), live(load)];
}

function domainButtons(domain) {
  return [
    (!domain.rotating || domain.key_error) && button("Rotate the key…", () => rotate(domain)),
    button("Remove…", () => removeDomain(domain), "risky"),
  ];
}

async function whyMailWaits({ domain, verified, key_error, rotating }) {
  if (verified && !key_error)
    return rotating && notice("info", "A new key awaits its record. The old one signs until that is found.");
  const held = (await get("v1/status")).held_senders.filter(
    (one) => one.kind !== "user" && one.name === domain,
  );
  const count = held.reduce((sum, one) => sum + one.queued, 0);
  return notice(
    verified ? "bad" : "warn",
    verified
      ? `Mail from this domain waits, because its key cannot be used: ${key_error}. Mend store.key, or rotate the key.`
      : "Mail from this domain waits until its DKIM record is found.",
    " It is never sent unsigned, and it still expires.",
    count > 0 && [
      ` Waiting now: ${counted(count, "recipient")}. `,
      link(href("messages", { why: verified ? "key" : "domain" }), "All mail that waits for such a reason"),
    ],
  );
}

function recordsCard(domain, check, verifyNow) {
  return card(
    "DNS records to publish",
    h(
      "div.buttons",
      h("span.quiet", check.isRunning ? "Checking…" : check.time && `Checked on ${moment(check.time)}`),
      button("Verify now", verifyNow),
    ),
    domain.records.map((record) => recordPart(record, domain, check)),
    h("p.footnote", "The relay also checks by itself: often after a change, and then every hour."),
  );
}

function recordPart(record, { verified, rotating }, check) {
  const { name, type, value, purpose, published, needed_until } = record;
  const checked = check.records.find((one) => one.name === name && one.value === value);
  const problem = checked?.published === published && checked.problem;
  const isKey = purpose === "dkim";
  const age = needed_until ? ", replaced" : isKey && rotating ? (published ? ", in use" : ", new") : "";
  const title = PURPOSES[purpose] + age;
  return h(
    "div.fate",
    { "data-key": `${purpose} ${name}` },
    h("p", h("strong", title), " ", badge(published ? "found" : "not_found")),
    h(
      "p.quiet",
      needed_until
        ? ["Keep it until ", momentAndRelative(needed_until), ", so that mail in transit still verifies."]
        : ADVICE[purpose],
    ),
    problem && h(`p.notice.${isKey && !verified ? "bad" : "warn"}`, problem),
    facts({ Type: type, Name: copyable(name, `${title} name`), Value: copyable(value, `${title} value`) }),
  );
}

function detailsCard(domain) {
  const isUsed = domain.records.some((one) => one.purpose === "return_path" && one.published);
  return card(
    "Details",
    button("Set the return path…", () => perform(() => setReturnPath(domain))),
    facts({
      State: domainBadge(domain),
      User: owner(domain),
      "Return path": domain.return_path ? [domain.return_path, !isUsed && h("small", "not in use")] : "none",
      Registered: moment(domain.created),
    }),
    h(
      "nav.related.body",
      { "aria-label": "More about this domain" },
      link(href("reports", { sender_domain: domain.domain }), "Its reports"),
      link(href("audit", { search: JSON.stringify(domain.domain) }), "Changes to it"),
    ),
  );
}

async function setReturnPath({ domain, return_path }) {
  const { has_return_paths } = await get("dashboard/choices");
  if (!has_return_paths && !return_path) return "A return-path host needs feedback.domain in the settings.";
  ask({
    title: `The return path of ${domain}`,
    body: [
      returnPathField(return_path),
      h("p", "A new host is used once its CNAME is found. Mail is sent without it until then."),
    ],
    confirm: "Save",
    work: async (values) => {
      if (!(await exists(path`v1/domains/${domain}`)))
        throw new Error(`${domain} has been removed meanwhile.`);
      const saved = await put(path`v1/domains/${domain}`, values);
      return `The return-path host of ${domain} is ${saved.return_path ?? "removed"}.`;
    },
  });
}

function rotate({ domain, verified, key_error }) {
  const effect = !verified
    ? "The DKIM record on this page is replaced, so whoever was given it needs the new one."
    : key_error
      ? "Mail goes on waiting until the new record is found."
      : "The old key signs until the new record is found, so no mail waits. Keep the old record for a week after that.";
  ask({
    title: `Rotate the key of ${domain}?`,
    body: [h("p", "This makes a new DKIM key, with a new record to publish."), h("p", effect)],
    confirm: "Rotate",
    work: async () => {
      await post(path`v1/domains/${domain}/rotate`);
      return "Made a new key. Publish its record next.";
    },
  });
}

function removeDomain({ domain, user }) {
  ask({
    title: `Remove ${domain}?`,
    body: [
      user &&
        h(
          "p",
          `Unless its other sender domains cover the name, ${user} may no longer send as it. `,
          "Its waiting mail from the domain then stays until it expires or you cancel it.",
        ),
      h(
        "p",
        "Any mail that is still sent from the domain, waiting mail included, goes without this key's signature.",
      ),
      notice("warn", "Its DKIM keys are destroyed. Registering it again makes a new key, with a new record."),
    ],
    confirm: "Remove the domain",
    danger: true,
    work: async (_, dialog) => {
      await remove(path`v1/domains/${domain}`);
      if (dialog.open) go(href("domains"));
      return `Removed ${domain}.`;
    },
  });
}
