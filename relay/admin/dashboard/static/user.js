// One user: its settings, waiting mail and domains, and suspending or removing it.

import { get, post, remove } from "./api.js";
import { ask, perform } from "./dialog.js";
import { h, patch } from "./dom.js";
import { domainTable, register } from "./domains.js";
import { counted, moment, momentAndRelative, number, percent } from "./format.js";
import { groupTable } from "./groups.js";
import { live } from "./live.js";
import { go, href, path } from "./route.js";
import { tokensCard, webhookCard } from "./user_secrets.js";
import { editUser } from "./user_settings.js";
import { quotaUse, userBadge } from "./users.js";
import { button, card, empty, facts, field, heading, link, notice } from "./widgets.js";

const DOMAINS_SHOWN = 10;
const WAITING = "queued,held";

export function userPage(_, name) {
  const buttons = h("div.buttons");
  const load = async () => {
    const [user, domains, waiting] = await Promise.all([
      get(path`v1/users/${name}`),
      get("v1/domains", { user: name, limit: DOMAINS_SHOWN }),
      waitingOf(name),
    ]);
    patch(buttons, h("div", userButtons(user)));
    return [
      user.suspended && suspensionNotice(user.suspension),
      h(
        "div.halves",
        h("div.stack", settingsCard(user), tokensCard(user)),
        h("div.stack", waitingCard(name, waiting), domainsCard(name, domains), webhookCard(user)),
      ),
    ];
  };
  return [heading(`User ${name}`, buttons), related(name), live(load)];
}

function waitingOf(user) {
  return get("v1/queue/groups", { user, by: "why" });
}

function related(user) {
  return h(
    "nav.related",
    { "aria-label": "More about this user" },
    link(href("messages", { user }), "Its messages"),
    link(href("reports", { user }), "Its reports"),
    link(href("events", { user }), "Its events"),
    link(href("audit", { search: JSON.stringify(user) }), "Changes to it"),
  );
}

function userButtons(user) {
  // Each dialog counts the user's mail as it is at the click.
  const asking = (work) => () => perform(async () => work(user, await waitingOf(user.name)));
  const toggle = user.suspended ? button("Resume…", asking(resume)) : button("Suspend…", asking(suspend));
  return [toggle, !user.in_file && button("Remove…", asking(removeUser), "risky")];
}

function suspensionNotice({ since, reason }) {
  return notice(
    "bad",
    ["Suspended on ", momentAndRelative(since), reason && `: ${reason}`],
    ". Its new mail is refused, and its waiting mail is not sent.",
  );
}

function settingsCard(user) {
  const others = user.sender_domains?.map((pattern) => `, ${pattern}`);
  const shares = Object.entries(user.suspend_at ?? {}).filter(([, share]) => share);
  return card(
    "Settings",
    !user.in_file && button("Change…", () => perform(() => editUser(user.name))),
    facts({
      State: userBadge(user),
      "Sends as": others ? ["its registered domains", others] : "any domain that is not another user's",
      Class: user.class,
      Classes: user.classes.join(", ") || "any",
      Rates: user.rate.join(", ") || "no limit",
      "Quota used": user.quotas.length > 0 && quotaUse(user),
      "Suspend at": shares.map(([what, share]) => `${percent(share)} ${what}`).join(" or ") || "never",
      Added: user.created && moment(user.created),
    }),
    user.in_file &&
      h(
        "p.footnote",
        "This user is in the settings file. Its settings, password and token are read-only here; ",
        "change or remove them there.",
      ),
  );
}

function waitingCard(user, found) {
  const query = { user, state: WAITING };
  return card(
    "Waiting mail",
    found.total > 0 && link(href("messages", query), `All ${number(found.total)}`),
    found.total ? groupTable(found, "why", query) : empty("None of its mail is waiting."),
  );
}

function domainsCard(user, { domains, total }) {
  return card(
    "Domains",
    button("Register a domain…", () => perform(() => register(user))),
    total ? domainTable(domains, { withUser: false }) : empty("It has no registered domain."),
    total > domains.length && h("p.footnote", link(href("domains", { user }), `All ${number(total)}`)),
  );
}

function suspend({ name }, { total }) {
  ask({
    title: `Suspend ${name}?`,
    body: [
      h("p", "Its new mail is refused. Its tokens can still read and cancel its mail."),
      h(
        "p",
        total
          ? `Its waiting mail, now ${counted(total, "recipient")}, stays until you resume the user or cancel the mail. It still expires.`
          : "None of its mail is waiting.",
      ),
      field("Reason", "reason", { maxlength: 300, hint: "The user can see it." }),
    ],
    confirm: "Suspend",
    danger: true,
    work: async ({ reason }) => {
      await post(path`v1/users/${name}/suspend`, { reason });
      return `Suspended ${name}.`;
    },
  });
}

function resume({ name, suspend_at }, { groups, total }) {
  const freed = total - (groups.find((group) => group.value === "held")?.recipients ?? 0);
  ask({
    title: `Resume ${name}?`,
    body: [
      h(
        "p",
        "Its new mail is taken again.",
        suspend_at && " Its counts of bounces and complaints start afresh.",
      ),
      freed > 0 &&
        notice(
          "warn",
          `Its queued mail may go too: ${counted(freed, "recipient")}. If that mail should not go, `,
          link(href("messages", { user: name, state: WAITING }), "look at it and cancel it"),
          " first.",
        ),
    ],
    confirm: "Resume",
    work: async () => {
      await post(path`v1/users/${name}/resume`);
      return `Resumed ${name}.`;
    },
  });
}

function removeUser({ name, tokens, domains, webhook }, { total }) {
  ask({
    title: `Remove ${name}?`,
    body: [
      facts({
        "Waiting mail": total ? `${counted(total, "recipient")}, cancelled without a bounce` : "none",
        Tokens: tokens.length ? `${number(tokens.length)}, ended at once` : "none",
        Domains: domains.length ? `removed with their DKIM keys: ${domains.join(", ")}` : "none",
        Webhook: webhook && `removed: ${webhook.url}`,
      }),
      notice("warn", "This cannot be undone. To stop its mail for a while, suspend it instead."),
    ],
    confirm: "Remove the user",
    danger: true,
    work: async (_, dialog) => {
      const { cancelled } = await remove(path`v1/users/${name}`);
      if (dialog.open) go(href("users"));
      return `Removed ${name}, and cancelled ${counted(cancelled, "recipient")}.`;
    },
  });
}
