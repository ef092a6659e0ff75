// What is done to the relay as a whole.

import { post, remove } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { counted, moment, setNow } from "./format.js";
import { given, href } from "./route.js";
import { button, field, link } from "./widgets.js";

export function upkeepButtons(status) {
  return [
    status.dev && [button("Move the clock…", moveClock), button("Reset…", reset)],
    button("Send a test…", sendTest),
    status.draining ? button("End the drain…", () => undrain(status)) : button("Drain…", () => drain(status)),
  ];
}

function sendTest() {
  ask({
    title: "Send a test message",
    body: [
      h("p", "It is real mail, and is routed and signed like any other."),
      field("From", "from", { required: true, inputmode: "email" }),
      field("To", "to", { required: true, inputmode: "email" }),
      field("As the user", "user", { placeholder: "Empty: as the admin" }),
    ],
    confirm: "Send",
    work: async (values) => {
      const content = { subject: "A test message", text: "This was sent from the relay's dashboard.\n" };
      const { queue_id, refused } = await post("v1/messages", { ...given(values), ...content });
      return [
        "Queued. ",
        refused.map((one) => `Refused ${one.recipient}: ${one.reply}. `),
        link(href(`messages/${queue_id}`), "Follow the message"),
      ];
    },
  });
}

function drain({ hostname }) {
  ask({
    title: `Drain ${hostname}?`,
    body: [
      h(
        "p",
        "This relay refuses all new mail with a temporary error, and fails its health check. Waiting mail is still sent.",
      ),
      h(
        "p",
        "That lasts until you end the drain or the relay restarts. Other relays of a cluster go on taking mail.",
      ),
    ],
    confirm: "Refuse new mail",
    danger: true,
    work: async () => {
      const { queued, held } = await post("v1/drain");
      return `Draining, with ${counted(queued + held, "recipient")} waiting.`;
    },
  });
}

function undrain({ hostname }) {
  ask({
    title: `End the drain of ${hostname}?`,
    body: h("p", "This relay takes new mail again."),
    confirm: "Take new mail",
    work: async () => {
      await remove("v1/drain");
      return "The drain has ended.";
    },
  });
}

export function rekey() {
  ask({
    title: "Encrypt with the new store.key",
    body: [
      h("p", "What the old key encrypted is encrypted with the one now in force, and its mail is sent."),
      h("p", "In a cluster, give every relay the new store.key first."),
      field("What store.key was before", "old_key", { type: "password", required: true }),
    ],
    confirm: "Encrypt",
    work: async (_, dialog) => {
      // Spaces at its ends are part of a key, so this is not the trimmed value.
      const { changed, unreadable } = await post("v1/store/rekey", {
        old_key: dialog.querySelector("input").value,
      });
      const left = unreadable > 0 && ` Encrypted with yet another key, and left: ${unreadable}.`;
      return [
        `Encrypted the secrets of ${counted(changed, "domain or webhook", "domains and webhooks")}.`,
        left,
      ];
    },
  });
}

function moveClock() {
  ask({
    title: "Move the clock forward",
    body: [
      h("p", "Each retry, notice and expiry on the way is played. The clock cannot be moved back."),
      field("By", "advance", { required: true, placeholder: "Like 1h" }),
    ],
    confirm: "Move",
    work: async (values) => {
      const { now } = await post("v1/dev/clock", values);
      setNow(now);
      return `The relay's time is now ${moment(now)}.`;
    },
  });
}

function reset() {
  ask({
    title: "Reset this relay?",
    body: h("p", "It forgets all mail, suppressions and pauses. This cannot be undone."),
    confirm: "Reset",
    danger: true,
    work: async () => {
      await post("v1/dev/reset");
      return "The relay is reset.";
    },
  });
}
