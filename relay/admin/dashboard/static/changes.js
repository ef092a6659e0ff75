// Retry, hold, release, resend and cancel, for one message or for all that a search finds.

import { post } from "./api.js";
import { ask, perform } from "./dialog.js";
import { h } from "./dom.js";
import { counted, number, words } from "./format.js";
import { href } from "./route.js";
import { button, facts, link, notice } from "./widgets.js";

const AT_ONCE = 5000;
const ACTIONS = {
  retry: {
    states: ["queued"],
    done: "Retrying",
    effect: "They are tried now. A pause, a limit, a suspension or a sender's time to send still applies.",
  },
  hold: {
    states: ["queued"],
    done: "Held",
    effect: "They are not sent until you release them, but still expire.",
  },
  release: { states: ["held"], done: "Released", effect: "They go back into the queue." },
  resend: {
    states: ["failed"],
    done: "Resent to",
    effect: "Their mail is queued again, as new messages. Any address that is suppressed is skipped.",
  },
  cancel: {
    states: ["queued", "held"],
    done: "Cancelled",
    effect: "Their mail is never sent, and no bounce tells its sender. This cannot be undone.",
  },
};

/** For a search. At the click, `scopeOf` gives its `filter`, and that filter in words as `described`. */
export function searchButtons(states, scopeOf) {
  return Object.keys(ACTIONS)
    .filter((action) => ACTIONS[action].states.some((state) => states.includes(state)))
    .map((action) =>
      actionButton(action, `${words(action)}…`, async () => countAndAsk(action, await scopeOf())),
    );
}

/** Only the actions that would do something. Those that can be undone need no confirmation. */
export function messageButtons({ queue_id, recipients }) {
  const filter = { queue_id: [queue_id] };
  const helps = {
    retry: (row) => row.can_retry,
    resend: (row) => row.can_resend,
  };
  return Object.keys(ACTIONS).map((action) => {
    const rows = recipients.filter(
      (row) => ACTIONS[action].states.includes(row.state) && (helps[action]?.(row) ?? true),
    );
    if (rows.length === 0) return null;
    if (action !== "cancel" && action !== "resend")
      return actionButton(action, words(action), () => change(action, filter));
    const label = `${words(action)}${rows.every((row) => row.resent_as) ? " again" : ""}…`;
    return actionButton(action, label, () =>
      countAndAsk(action, { filter, described: { Message: queue_id } }),
    );
  });
}

function actionButton(action, label, work) {
  const element = button(label, () => perform(work), action === "cancel" ? "risky" : "plain");
  element.id = `action-${action}`;
  return element;
}

async function countAndAsk(action, { filter, described }) {
  // The count's cursor keeps out the mail that arrives while the person reads.
  const counting = { ...filter, all: true, dry_run: true, breakdown: true };
  const { matched, cursor, breakdown } = await post(`v1/queue/${action}`, counting);
  const states = ACTIONS[action].states.filter((one) => filter.state?.includes(one) ?? true);
  const gone = breakdown.without_content;
  if (!matched) {
    const unless = action === "resend" ? ", or it has been resent already" : "";
    return `There is nothing to ${action}: no ${states.join(" or ")} mail matches${unless}.`;
  }
  if (matched === gone) return "Nothing can be resent: the content of that mail is no longer kept.";
  const what = `${words(action)} ${counted(matched - gone, "recipient")}`;
  const progress = h("progress", { max: matched, value: 0, hidden: true });
  const again = breakdown.resent_before;
  ask({
    title: `${what}?`,
    body: [
      Object.keys(described).length === 0 &&
        notice("warn", `No filter is set, so this is all ${states.join(" and ")} mail.`),
      facts({ State: words(states.join(" or ")), ...described }),
      h("div.breakdown", facts({ "By class": shares(breakdown.classes), "By tag": shares(breakdown.tags) })),
      again > 0 &&
        notice("warn", `Resent before: ${counted(again, "recipient")}, who may get the mail twice.`),
      gone > 0 && h("p", `Left out, as the content is no longer kept: ${counted(gone, "recipient")}.`),
      h("p", ACTIONS[action].effect),
      progress,
    ],
    confirm: what,
    danger: action === "cancel",
    work: (_, dialog) => {
      progress.hidden = false;
      return change(action, { ...filter, all: true, cursor }, (step) => {
        progress.value += step.matched;
        return dialog.open;
      });
    },
  });
}

function shares({ groups, total, group_count }) {
  const rest = total - groups.reduce((sum, group) => sum + group.recipients, 0);
  return [
    groups.map(({ value, recipients }) => h("p", `${value || "(none)"}: ${number(recipients)}`)),
    rest > 0 && h("p", `${counted(group_count - groups.length, "other")}: ${number(rest)}`),
  ];
}

/** A batch at a time, for as long as `goOn` says so. */
async function change(action, request, goOn = () => true) {
  const steps = [];
  let { cursor } = request;
  do {
    steps.push(await post(`v1/queue/${action}`, { ...request, cursor, limit: AT_ONCE }));
    cursor = steps.at(-1).cursor;
  } while (cursor && goOn(steps.at(-1)));
  const total = (name) => steps.reduce((sum, step) => sum + step[name], 0);
  const [skipped, resent] = [steps.flatMap((step) => step.skipped), steps.flatMap((step) => step.resent)];
  const kept = Map.groupBy(
    steps.flatMap((step) => step.still_waiting),
    (one) => one.because,
  );
  const waiting = [...kept].map(([because, all]) => [
    because,
    all.reduce((sum, one) => sum + one.recipients, 0),
  ]);
  const unmoved = action === "retry" ? waiting.reduce((sum, [, count]) => sum + count, 0) : 0;
  const moved = total("changed") - unmoved;
  return [
    moved > 0
      ? `${ACTIONS[action].done} ${counted(moved, "recipient")}. `
      : !waiting.length && "Nothing changed. ",
    waiting.map(([because, count]) => `Not sent now, because ${because}: ${number(count)}. `),
    cursor && "Stopped before the rest. ",
    total("in_flight") > 0 && `${number(total("in_flight"))} being sent must finish that attempt first. `,
    total("pending") > 0 &&
      `${number(total("pending"))} will follow when their relay, or its heir, answers. `,
    skipped.length > 0 &&
      `Skipped ${number(skipped.length)}, such as ${skipped[0].recipient}: ${skipped[0].why}. `,
    resent.length === 1 && link(href(`messages/${resent[0].queue_id}`), "Show the new message"),
  ];
}
