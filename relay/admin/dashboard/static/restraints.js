// What holds mail back, in words, with the button or link that leads to lifting it.

import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { CAUSES, relative } from "./format.js";
import { href } from "./route.js";
import { button, link, linkTo, notice, reply } from "./widgets.js";

// For each kind of restraint: the words on its button, and what comes of lifting it.
const LIFTS = {
  paused: ["Resume", "The mail that only this pause holds back is sent at once."],
  limited: ["Lift the limit", "Mail goes at the usual pace again."],
  down: [
    "End the back-off",
    "All of this mail is tried at once, not one probe at a time. If the trouble has not ended, it may fail for good.",
  ],
  slowed: ["Forget the pace", "Mail goes at full speed, until the receiver objects again."],
};

/** `name` is that of the destination or address that it is on. `resume` ends the restraint with an id. */
export function restraintLine(one, name, resume) {
  return h(
    "div.restraint",
    { "data-key": one.id || `${one.kind} ${one.source} ${one.reply}` },
    h("div", h("p", sentence(one)), one.id && reply(one.reply)),
    one.id && button(`${LIFTS[one.kind][0]}…`, () => lift(one, name, resume)),
  );
}

/** For a dialog whose pause or limit would take the place of `earlier`, if there is one. */
export function replacement(earlier) {
  if (!earlier) return null;
  return notice("warn", "This replaces what is set now. ", sentence({ ...earlier, source: "" }), ".");
}

/** A key may be in the settings file, and then its domain has no page. */
export function senderLink({ kind, name }) {
  return kind === "key" ? name : linkTo(`${kind}s`, name);
}

function sentence(one) {
  const { kind, class: mailClass, domain, sender_domain, user, source, rate, until, cause, fallback } = one;
  if (source && !one.id && kind !== "stalled") return aboutSource(one);
  const part = [
    domain && ` to ${domain}`,
    sender_domain && ` from ${sender_domain}`,
    user && ` from the user ${user}`,
    source && ` sent from ${source}`,
  ].filter(Boolean);
  const which = part.length > 0 && [" for mail", part];
  const replied = one.replied && ["; it last replied ", relative(one.replied)];
  const instead = fallback && `; its mail goes by ${fallback}`;
  const sentences = {
    paused: [`An operator paused ${mailClass ? `${mailClass} mail` : "it"}`, which, ending(one), instead],
    limited: [`An operator limited it${rate && ` to ${rate}`}`, which, ending(one)],
    over_quota: [`The quota of ${rate} is spent`, ending(one)],
    slowed: ["It asked for less", which, rate && `; the learned pace is ${rate}`, replied],
    down: [CAUSES[cause] ?? "Down", which, until && ["; next probe ", relative(until)], replied],
    stalled: one.reply,
  };
  return sentences[kind];
}

/** A destination's mail waits for one of our addresses. That is lifted where the address is shown. */
function aboutSource(one) {
  const address = link(href("sources", { source: one.source }), one.source);
  const more = one.until && ["; it may send more ", relative(one.until)];
  const sentences = {
    paused: [`An operator paused ${one.class || "all"} mail from our address `, address, ending(one)],
    limited: ["Our address ", address, " has reached an operator's limit", more],
    warming: ["Our address ", address, " is warming up, and has sent its day's allowance", more],
    down: ["No running relay has our address ", address],
  };
  return sentences[one.kind];
}

function ending({ kind, until }) {
  return until ? ["; ends ", relative(until)] : ` until ${kind === "limited" ? "lifted" : "resumed"}`;
}

function lift(one, name, resume) {
  const [confirm, effect] = LIFTS[one.kind];
  const isLearned = one.kind === "down" || one.kind === "slowed";
  ask({
    title: `${confirm}: ${name}`,
    body: [
      h("p", sentence(one), "."),
      reply(one.reply),
      isLearned ? notice("warn", effect) : h("p", effect),
      h("p.quiet", "Any other pause, limit, back-off or warm-up stays."),
    ],
    confirm,
    danger: one.kind === "down",
    work: async () => ((await resume(one.id)).ended ? "Lifted." : "It had already ended."),
  });
}
