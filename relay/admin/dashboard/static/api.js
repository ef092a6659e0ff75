// Requests to the relay. Paths are relative, so that a proxy may serve the dashboard under a prefix.

import { setNow, words } from "./format.js";
import { queryOf } from "./route.js";

export const PROOF = "X-Relay-Proof"; // The half of the login that is not a cookie; see logins.py.
const LOGIN = "dashboard/login";

/** Throws an Error whose message is for people. */
export async function request(method, path, body) {
  const isFile = body instanceof Blob; // It goes as it is, so that the relay can check its encoding.
  const response = await fetch(path, {
    method,
    headers: {
      "Content-Type": isFile ? "text/csv" : "application/json",
      [PROOF]: localStorage.getItem(PROOF) ?? "",
    },
    body: isFile ? body : body && JSON.stringify(body),
    signal: method === "GET" ? AbortSignal.timeout(60_000) : null,
  }).catch(() => {
    throw new Error("The relay does not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401 && path !== LOGIN) dispatchEvent(new Event("loggedout"));
  const { error } = await response.json().catch(() => ({ error: `the answer was HTTP ${response.status}` }));
  const message = `${labelled(error)}${/[.?]$/.test(error) ? "" : "."}`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** An error starts with the API's name for the field at fault. People know the field by its label. */
function labelled(error) {
  const [, name, rest] = error.match(/^(?:\w+\[\d+\]\.|suspend_at\.)?([a-z_]+)(?:\[\d+\])?: (.*)/s) ?? [];
  if (!name) return error[0].toUpperCase() + error.slice(1);
  const input = (document.querySelector("dialog[open]") ?? document).querySelector(`[name=${name}]`);
  return `${input?.labels?.[0]?.firstChild.textContent ?? words(name)}: ${rest}`;
}

export async function get(path, fields = {}) {
  const answer = await (await request("GET", path + queryOf(fields))).json();
  if (answer.now) setNow(answer.now);
  return answer;
}

export async function getFile(path) {
  return (await request("GET", path)).blob();
}

export async function post(path, body) {
  return (await request("POST", path, body)).json();
}

export async function put(path, body) {
  return (await request("PUT", path, body)).json();
}

export async function remove(path) {
  return (await request("DELETE", path)).json();
}

/** A PUT both makes and changes, so a form that means only one of those asks this first. */
export function exists(path) {
  return get(path).then(
    () => true,
    (error) => (error.status === 404 ? false : Promise.reject(error)),
  );
}

export function describeLogin() {
  return get(LOGIN);
}

export async function logIn(token) {
  const response = await request("POST", LOGIN, { token });
  localStorage.setItem(PROOF, response.headers.get(PROOF));
}

export async function logOut() {
  await request("DELETE", LOGIN).finally(() => localStorage.removeItem(PROOF));
}
