// Shows the login, or the page that the URL names.

import { PROOF, describeLogin, logIn, logOut } from "./api.js";
import { auditPage } from "./audit.js";
import { caughtPage, caughtMailPage } from "./caught.js";
import { destinationsPage } from "./destinations.js";
import { toast } from "./dialog.js";
import { h } from "./dom.js";
import { domainPage } from "./domain.js";
import { domainsPage } from "./domains.js";
import { eventsPage } from "./events.js";
import { forgetRegions } from "./live.js";
import { loginPage } from "./login.js";
import { messagePage } from "./message.js";
import { messagesPage } from "./messages.js";
import { overviewPage } from "./overview.js";
import { reportsPage } from "./reports.js";
import { currentRoute, href } from "./route.js";
import { sourcesPage } from "./sources.js";
import { suppressionsPage } from "./suppressions.js";
import { userPage } from "./user.js";
import { usersPage } from "./users.js";
import { badge, button, empty, heading, notice } from "./widgets.js";

const PAGES = new Map([
  ["", overviewPage],
  ["messages", messagesPage],
  ["messages/id", messagePage],
  ["destinations", destinationsPage],
  ["sources", sourcesPage],
  ["users", usersPage],
  ["users/id", userPage],
  ["domains", domainsPage],
  ["domains/id", domainPage],
  ["suppressions", suppressionsPage],
  ["reports", reportsPage],
  ["events", eventsPage],
  ["audit", auditPage],
  ["caught", caughtPage],
  ["caught/id", caughtMailPage],
]);
const header = document.querySelector("header");
const main = document.querySelector("main");

function show(makePage) {
  const { id, name } = main.contains(document.activeElement) ? document.activeElement : {};
  document.querySelector("dialog[open]")?.close();
  forgetRegions();
  main.replaceChildren(h("div.stack", makePage()));
  document.title = `${main.querySelector("h1").textContent} · relay`;
  scrollTo(0, 0);
  // Whoever has just searched, or chosen a tab, keeps their place.
  const control = document.getElementById(id) ?? main.querySelector(`[name="${name}"], [autofocus]`);
  (control ?? main).focus({ preventScroll: true });
}

function showRoute() {
  const { page, id, query } = currentRoute();
  if (page === "login") return start();
  if (header.hidden) return;
  for (const tab of header.querySelectorAll("nav a"))
    tab.ariaCurrent = tab.hash === href(page) ? "page" : null;
  const unknown = () => [heading("Not found"), empty("There is no such page.")];
  show(() => (PAGES.get(id ? `${page}/id` : page) ?? unknown)(query, id));
}

function fillHeader({ hostname, dev, catches_mail }) {
  document.getElementById("hostname").replaceChildren(hostname, dev ? badge("dev_mode") : "");
  document.getElementById("caught-link").hidden = !catches_mail;
}

async function start() {
  const { page, query } = currentRoute();
  if (page === "login") {
    history.replaceState(null, "", href("caught"));
    await logIn(query.key ?? "").catch(() =>
      toast("That link works only until the relay that printed it stops."),
    );
  }
  try {
    const login = await describeLogin();
    if (!login.logged_in && !header.hidden) toast("You are logged out.");
    header.hidden = !login.logged_in;
    if (!login.logged_in) return show(() => loginPage(login, start));
    fillHeader(login);
    showRoute();
  } catch (error) {
    show(() => [heading("Not connected", button("Try again", start)), notice("bad", error.message)]);
  }
}

document.getElementById("log-out").onclick = () => logOut().then(start, start);
addEventListener("hashchange", showRoute);
addEventListener("loggedout", () => header.hidden || start());
// Another tab has logged in or out.
addEventListener("storage", ({ key }) => [PROOF, null].includes(key) && start());
// A page that never refreshes must not outlast its login either.
addEventListener("visibilitychange", async () => {
  const login = await describeLogin().catch(() => null);
  if (login?.logged_in === false && !header.hidden) start();
});
// By the second click of a double click, another button may be under the pointer: Release after Hold.
addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
start();
