// Showing a stranger's HTML. The frame's sandbox and its policy (see site.py) each keep scripts from running.

import { h } from "./dom.js";

// These can make a browser look up or connect to a host, which a Content-Security-Policy does not prevent.
const REACHING_OUT = "link, meta, base, iframe, frame, object, embed";

export function isWebAddress(text) {
  return /^https?:\/\//i.test(text);
}

/** `images` has a data: URL for each Content-ID, which the HTML names as in RFC 2392. */
export function sandboxed(html, images) {
  const inline = (reference, name) => images.get(name) ?? images.get(unescape(name)) ?? reference;
  const whole = html.replace(/cid:([^\s"'<>)&]+)/gi, inline);
  // The same origin lets this page fill and measure the frame. Never add allow-scripts to it.
  const frame = h("iframe", {
    src: "dashboard/frame.html",
    sandbox: "allow-same-origin",
    title: "The mail's HTML",
  });
  frame.addEventListener("load", () => fill(frame, whole), { once: true });
  return [frame, h("p.footnote", "Scripts, remote images and remote styles are off.")];
}

function fill(frame, html) {
  // The frame's own parser works under the frame's policy, which allows the mail's styles.
  const mail = new frame.contentWindow.DOMParser().parseFromString(html, "text/html");
  for (const element of mail.querySelectorAll(REACHING_OUT)) element.remove();
  // The sandbox allows no new windows, so a link does nothing unless the listener below opens it.
  for (const anchor of mail.querySelectorAll("a, area")) anchor.setAttribute("target", "_blank");
  const root = mail.documentElement;
  frame.contentDocument.documentElement.replaceWith(root);
  root.addEventListener("click", (event) => {
    event.preventDefault();
    const target = event.target.closest("a, area")?.getAttribute("href")?.trim();
    if (isWebAddress(target)) open(target, "_blank", "noreferrer");
  });
  const fit = () => (frame.height = root.scrollHeight);
  root.addEventListener("load", fit, { capture: true }); // Each image makes it longer.
  fit();
}
