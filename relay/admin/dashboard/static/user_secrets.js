// A user's tokens and its webhook, whose secrets are shown only once.

import { get, post, put, remove } from "./api.js";
import { ask, perform, tellSecret } from "./dialog.js";
import { h } from "./dom.js";
import { moment, relative, words } from "./format.js";
import { path } from "./route.js";
import { button, card, empty, facts, field, notice, table } from "./widgets.js";

export function tokensCard(user) {
  if (user.in_file) return null;
  return card(
    "Tokens",
    button("Add a token…", () => addToken(user)),
    user.tokens.length
      ? table(user.tokens, (token) => token.id, {
          Token: (token) => [token.label, h("small", `ID ${token.id}`)],
          Made: (token) => relative(token.created),
          Actions: (token) => button("End…", () => endToken(user, token)),
        })
      : empty("It has no token, so it cannot log in."),
  );
}

function addToken({ name }) {
  ask({
    title: `Add a token for ${name}`,
    body: [
      h("p", "Its other tokens go on working. To rotate one, deploy the new token and then end the old."),
      field("What it is for", "label", { maxlength: 100 }),
    ],
    confirm: "Add",
    work: async ({ label }) => {
      const { token } = await post(path`v1/users/${name}/tokens`, { label });
      const use = `It is a bearer token for the API, and the password of the SMTP login ${name}.`;
      tellSecret(`The new token of ${name}`, token, `${use} It does not open the dashboard.`);
    },
  });
}

function endToken({ name, tokens }, { id, label, created }) {
  ask({
    title: `End this token of ${name}?`,
    body: [
      facts({ For: label, ID: id, Made: moment(created) }),
      h("p", "It stops working at once, also on open connections. Mail that it submitted is still sent."),
      tokens.length === 1 && notice("warn", "This is its only token, so the user can then not log in."),
    ],
    confirm: "End the token",
    danger: true,
    work: async () => {
      await remove(path`v1/users/${name}/tokens/${id}`);
      return "Ended the token.";
    },
  });
}

export function webhookCard(user) {
  const { webhook } = user;
  return card(
    "Webhook",
    h(
      "div.buttons",
      button(webhook ? "Change the webhook…" : "Add a webhook…", () => perform(() => setWebhook(user))),
      webhook && button("Remove the webhook…", () => removeWebhook(user)),
    ),
    webhook
      ? facts({
          "Posts to": [webhook.url, h("small", "Any path is hidden, as it may be a secret.")],
          Events: webhook.events.join(", ") || "all",
          "Last POST": webhook.error && notice("bad", `It failed: ${webhook.error}`),
        })
      : empty("It has no webhook of its own."),
  );
}

async function setWebhook({ name, webhook }) {
  const { events } = await get("dashboard/choices");
  const box = (value) =>
    h(
      "label.choice",
      h("input", { type: "checkbox", name: "events", value, checked: webhook?.events.includes(value) }),
      words(value),
    );
  ask({
    title: `The webhook of ${name}`,
    body: [
      field("URL", "url", {
        type: "url",
        required: true,
        hint: [
          webhook && "Give all of it again, with its path. ",
          "The relay posts to any address, so check a customer's first.",
        ],
      }),
      field("Secret", "secret", { placeholder: webhook ? "Empty: keep the one it has" : "Empty: make one" }),
      h(
        "details",
        { open: webhook?.events.length > 0 },
        h("summary", "Only some events"),
        h("p.quiet", "With none ticked, it gets all of this user's events."),
        h("div.pair", events.map(box)),
      ),
    ],
    confirm: "Save",
    work: async ({ url, secret }, dialog) => {
      const events = new FormData(dialog.querySelector("form")).getAll("events");
      const set = await put(path`v1/users/${name}/webhook`, { url, secret, events });
      if (secret || !set.secret) return `Saved the webhook of ${name}.`;
      tellSecret(
        `The webhook secret of ${name}`,
        set.secret,
        "It signs each POST, so the receiver needs it.",
      );
    },
  });
}

function removeWebhook({ name, webhook }) {
  ask({
    title: `Remove the webhook of ${name}?`,
    body: h("p", `Nothing more is posted to ${webhook.url}, not even events that it has yet to take.`),
    confirm: "Remove the webhook",
    danger: true,
    work: async () => {
      await remove(path`v1/users/${name}/webhook`);
      return "Removed the webhook.";
    },
  });
}
