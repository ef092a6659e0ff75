// The first page: is mail flowing, and if not, where is it stuck?

import { get } from "./api.js";
import { chart, OUTCOMES } from "./charts.js";
import { destinationTable } from "./destinations.js";
import { h, patch } from "./dom.js";
import { CAUSES, ZONE, counted, number, relative, roughly, secondsSince, words } from "./format.js";
import { groupTable } from "./groups.js";
import { live } from "./live.js";
import { senderLink } from "./restraints.js";
import { href } from "./route.js";
import { rekey, upkeepButtons } from "./upkeep.js";
import { button, card, empty, heading, link, notice, table, tile } from "./widgets.js";

const WAITING = { state: "queued,held" };
const FAILED = { state: "failed", order: "finished" };
const GROUNDS = {
  user_rate: "it is over its rate",
  untrusted: "it is neither logged in nor in trusted_networks",
};
const SOURCE_STATES = {
  paused: "has a pause from an operator",
  limited: "has a limit from an operator",
  absent: "is on no running relay, so nothing is sent from it",
};

export function overviewPage() {
  const buttons = h("div.buttons");
  return [
    heading("Overview", buttons),
    live(() => condition(buttons)),
    h("div.halves", live(causes), live(failures)),
  ];
}

async function condition(buttons) {
  const [status, history] = await Promise.all([get("v1/status"), get("dashboard/history")]);
  patch(buttons, h("div", upkeepButtons(status)));
  const all = link(href("destinations", { troubled: "true" }), `All ${number(status.troubled)}`);
  return [
    status.problems.map((problem) => notice("bad", `New mail is refused: ${problem}.`)),
    status.only_to &&
      notice(
        "warn",
        `delivery.only_to is on: mail is sent only to ${status.only_to.join(", ") || "nobody"}.`,
      ),
    status.turned_away.map(({ reason, who, refusals }) =>
      notice("warn", `${who} was refused ${counted(refusals, "time")}: ${GROUNDS[reason]}.`),
    ),
    status.webhooks
      .filter((hook) => hook.error)
      .map((hook) =>
        notice(
          "warn",
          `The webhook ${hook.url} is ${counted(hook.events_behind, "event")} behind: ${hook.error}`,
        ),
      ),
    status.key_faults.map((fault) =>
      notice(
        "bad",
        `Mail that needs a key waits: ${fault}. `,
        fault.startsWith("store.key does not decrypt") && button("Give the old key…", rekey),
      ),
    ),
    status.sources.map(({ source, state }) =>
      notice("warn", "Our address ", link(href("sources", { source }), source), ` ${SOURCE_STATES[state]}.`),
    ),
    tiles(status),
    charts(history.minutes, status),
    status.troubled > 0 &&
      card("Destinations that are held back", all, destinationTable(status.destinations)),
    status.held_senders.length > 0 && card("Senders that are held back", null, senders(status.held_senders)),
  ];
}

function senders(held) {
  return table(held, (one) => `${one.kind} ${one.name} ${one.why}`, {
    Sender: senderLink,
    Why: (one) => one.why,
    "Waiting #": (one) => number(one.queued),
  });
}

function tiles({ queued, held, oldest, recent, inbound_connections, outbound_connections }) {
  const period = `last ${roughly(recent.seconds)}`;
  // Each tile leads to the mail that it counts.
  const span = `${recent.seconds}s`;
  const finished = (state) => href("messages", { state, finished_within: span, order: "finished" });
  const linked = (label, value, note, target) => tile(label, value, note, { href: target });
  return h(
    "div.tiles",
    linked(
      "Waiting",
      number(queued + held),
      held ? `${number(held)} of them held` : "none held",
      href("messages", WAITING),
    ),
    linked(
      "Longest wait",
      oldest ? roughly(secondsSince(oldest)) : "–",
      oldest ? "of queued mail" : "nothing is late",
      href("messages", { state: "queued", order: "oldest" }),
    ),
    linked("Accepted", number(recent.accepted), period, href("messages", { newer_than: span })),
    linked("Delivered", number(recent.delivered), period, finished("delivered")),
    linked("Failed", number(recent.failed), period, finished("failed")),
    linked(
      "Connections out",
      number(outbound_connections),
      `${number(inbound_connections)} in`,
      href("destinations"),
    ),
  );
}

function charts(minutes, { queued, held }) {
  // Going back from the queue as it is now, each minute's changes are undone.
  let waiting = queued + held;
  for (const minute of minutes.toReversed()) {
    minute.waiting = Math.max(0, waiting);
    waiting -= minute.accepted - minute.delivered - minute.failed - minute.cancelled;
  }
  const axis = { step: 60, timeZone: ZONE };
  const depth = { key: "waiting", label: "Waiting", tone: "info", shape: "area" };
  return h(
    "div.charts",
    chart("Recipients per minute", minutes, OUTCOMES, axis),
    chart("Waiting in the queue", minutes, [depth], axis),
  );
}

async function causes() {
  const found = await get("v1/queue/groups", { by: "why" });
  return card(
    "Why mail waits",
    link(href("messages", { ...WAITING, by: "reply" }), "By reply"),
    found.total ? groupTable(found, "why", WAITING) : empty("The queue is empty."),
  );
}

async function failures() {
  const { recipients } = await get("v1/queue", { ...FAILED, limit: 5 });
  return card(
    "Newest mail that failed",
    link(href("messages", FAILED), "All"),
    recipients.length === 0
      ? empty("Nothing has failed.")
      : table(recipients, (row) => row.queue_id + row.recipient, {
          Recipient: (row) => link(href(`messages/${row.queue_id}`), row.recipient),
          Why: (row) => [
            row.reason === "suppressed" ? "Suppressed" : (CAUSES[row.cause] ?? words(row.reason)),
            row.resent_as && h("small", link(href(`messages/${row.resent_as}`), "resent")),
          ],
          Failed: (row) => relative(row.finished),
        }),
  );
}
