// The form that makes a user, or changes one's settings.

import { exists, get, put } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { go, href, path } from "./route.js";
import { field, itemsOf } from "./widgets.js";

const SHARES = { bounces: "Suspend at % bounces", complaints: "Suspend at % complaints" };
const NEW_USER = { sender_domains: [], classes: [], rate: [] };

/** Without a name, it makes a user. */
export async function editUser(known) {
  // Saving replaces every setting, so the form starts from the latest.
  const [{ classes }, user] = await Promise.all([
    get("dashboard/choices"),
    known ? get(path`v1/users/${known}`) : NEW_USER,
  ]);
  ask({
    title: known ? `Change ${known}` : "Add a user",
    body: [
      !known && field("Name", "name", { required: true, hint: "It is also the SMTP login." }),
      settingFields(user, classes),
      known && h("p.quiet", "This holds at once, also on open connections."),
    ],
    confirm: known ? "Save" : "Add",
    work: async (values) => {
      const name = known ?? values.name;
      const isThere = await exists(path`v1/users/${name}`);
      if (isThere && !known) throw new Error(`Name: there is already a user ${name}.`);
      if (!isThere && known) throw new Error(`The user ${name} has been removed meanwhile.`);
      await put(path`v1/users/${name}`, settingsOf(values));
      if (known) return `Saved ${name}.`;
      go(href(path`users/${name}`));
      return `Added ${name}. It needs a token before it can send.`;
    },
  });
}

function settingFields(user, classes) {
  const list = (label, name, more) => field(label, name, { value: user[name]?.join(", "), ...more });
  const named = [...classes, user.class].filter(Boolean).map((name) => [name, name]);
  const share = ([name, label]) => {
    const value = user.suspend_at?.[name] && scaled(user.suspend_at[name], 100);
    return field(label, name, {
      type: "number",
      step: "any",
      min: 0.0001,
      max: 100,
      value,
      placeholder: "Never",
    });
  };
  return [
    list("Rates", "rate", {
      placeholder: "Like 10/s, 1000/h. Empty: no limit",
      hint: "Hours and days count recipients. Seconds and minutes count messages.",
    }),
    field("Class of its mail", "class", {
      value: user.class,
      options: { "": "Not set", ...Object.fromEntries(named) },
    }),
    list("Classes that it may have", "classes", {
      placeholder: "Empty: any",
      hint: `Of ${classes.join(", ")}.`,
    }),
    list("Other sender domains", "sender_domains", {
      placeholder: "Like *.shop.example",
      hint: "It may send as these and as its registered domains, and as nothing else.",
    }),
    h("div.pair", Object.entries(SHARES).map(share)),
  ];
}

function settingsOf(values) {
  const shares = Object.keys(SHARES)
    .filter((name) => values[name])
    .map((name) => [name, scaled(values[name], 0.01)]);
  return {
    rate: itemsOf(values.rate),
    class: values.class || null,
    classes: itemsOf(values.classes),
    sender_domains: itemsOf(values.sender_domains),
    suspend_at: Object.fromEntries(shares),
  };
}

/** Rounded, or a share of 0.07 would be shown as 7.000000000000001%. */
function scaled(value, factor) {
  return Number((value * factor).toPrecision(12));
}
