// Making and updating elements. A string only ever becomes a text node or an attribute's value.

/** `h("a.quiet", {href}, "text", [more])`. Children that are false, null or empty are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** Makes `shown`'s children like `wanted`'s, keeping the nodes that stay, and with them focus and scroll. */
export function patch(shown, wanted) {
  const spare = Map.groupBy(shown.childNodes, identity);
  const children = [...wanted.childNodes].map((fresh) => {
    const old = spare.get(identity(fresh))?.shift();
    return old ? update(old, fresh) : fresh;
  });
  for (const gone of [...spare.values()].flat()) gone.remove();
  // Moving a node takes its focus away, so the others move around the one that has it.
  let next = null;
  for (const child of children.reverse()) {
    const inPlace = child.parentNode === shown && child.nextSibling === next;
    if (!inPlace && !child.contains(document.activeElement)) shown.insertBefore(child, next);
    next = child;
  }
}

// Rows and buttons have keys, so that one under a finger never turns into another.
function identity(node) {
  return `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0]}`;
}

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  if (!old.ownsChildren) patch(old, fresh);
  return old;
}
