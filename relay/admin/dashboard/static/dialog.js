// Asking before a change, and telling what came of it.

import { h } from "./dom.js";
import { refreshAll } from "./live.js";
import { button, copyable, notice, valuesOf } from "./widgets.js";

const TOAST_TIME = 8000;
let toastTimer;

export function toast(text, tone = "plain") {
  const element = document.getElementById("toast");
  element.className = tone;
  element.replaceChildren(h("span", text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => element.replaceChildren(), TOAST_TIME);
}

/** `work` gives the words, if any, that say what it did. */
export async function perform(work) {
  try {
    const outcome = await work();
    if (outcome) toast(outcome);
  } catch (error) {
    toast(error.message, "bad");
  }
  refreshAll();
}

/** As `perform`, once confirmed. `work` gets the fields' values and the dialog, where a refusal is shown. */
export function ask({ title, body, confirm, danger, work }) {
  const trouble = h("div");
  const submit = h(danger ? "button.danger" : "button.primary", confirm);
  const onsubmit = async (event) => {
    event.preventDefault();
    submit.disabled = true;
    const dialog = event.target.closest("dialog");
    try {
      const outcome = await work(valuesOf(event.target), dialog);
      if (outcome) toast(outcome);
      dialog.close();
    } catch (error) {
      if (dialog.open) trouble.replaceChildren(notice("bad", error.message));
      else toast(error.message, "bad");
    }
    submit.disabled = false;
    refreshAll();
  };
  open(title, [body, trouble], submit, onsubmit);
}

/** For an outcome that is too long for a toast, or must not vanish by itself. */
export function tell(title, ...body) {
  open(title, body, null, (event) => event.preventDefault());
}

/** The relay never shows it again, so it takes the place of any dialog that is open. */
export function tellSecret(title, secret, use) {
  document.querySelector("dialog[open]")?.close();
  tell(title, notice("warn", "Copy it now. It is not shown again."), copyable(secret, title), h("p", use));
}

/** Only one is ever open, however many clicks asked for it. */
function open(title, body, submit, onsubmit) {
  if (document.querySelector("dialog[open]")) return;
  const close = button("Close", () => dialog.close());
  const dialog = h(
    "dialog",
    { "aria-label": title, onclose: () => dialog.remove() },
    h("form.stack", { onsubmit }, h("h2", title), body, h("div.buttons", close, submit)),
  );
  document.body.append(dialog);
  dialog.showModal();
}
