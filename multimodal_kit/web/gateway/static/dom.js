// Views describe the page with `h`, and `patch` changes only what differs. So focus, a selection and
// a playing video all survive a redraw. Strings only ever become text nodes: nothing is parsed as HTML.

const PROPERTIES = new Set(["value", "checked"]);
const drawn = new WeakMap();

// `key` tells siblings apart. `onmount` is called with the element once it is on the page.
export const h = (tag, attributes, ...children) => ({ tag, attributes: attributes ?? {}, children });

export function patch(parent, children) {
  const unused = new Map([...parent.childNodes].map((node) => [drawn.get(node)?.name ?? node, node]));
  const counts = new Map();
  const placed = children.flat(Infinity).filter(Boolean).map((child) => {
    const kind = typeof child === "string" ? "" : `${child.tag} ${child.attributes.key ?? ""}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    const name = `${counts.get(kind)} ${kind}`;
    const node = unused.get(name) ?? (kind ? document.createElement(child.tag) : new Text());
    unused.delete(name);
    return { name, node, child };
  });
  for (const node of unused.values()) node.remove();
  let next = parent.firstChild;
  for (const { name, node, child } of placed) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
    const before = drawn.get(node);
    drawn.set(node, { name, attributes: child.attributes });
    if (typeof child !== "string") update(node, before?.attributes, child);
    else if (node.data !== child) node.data = child;
  }
}

function update(element, before, { attributes, children }) {
  for (const name of Object.keys({ ...before, ...attributes })) {
    const value = attributes[name];
    if (name === "key" || name === "onmount") continue;
    // A handler's result is dropped, because `false` would cancel the event.
    if (name.startsWith("on")) element[name] = (event) => void value?.(event);
    else if (PROPERTIES.has(name)) {
      if (element[name] !== value) element[name] = value;
    } else if (value === before?.[name]) continue;
    else if (value === false || value == null) element.removeAttribute(name);
    else element.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
  }
  patch(element, children);
  if (!before) attributes.onmount?.(element);
}

// A button that is not `enabled` can still hold the focus. The second click of a double click is
// ignored, because by then something else may have moved under the pointer.
export function button(label, action, { enabled = true, ...attributes } = {}) {
  const onclick = (click) => enabled && click.detail < 2 && action();
  return h("button", { type: "button", key: label, "aria-disabled": !enabled, onclick, ...attributes }, label);
}
