// Building the page. A string always becomes a text node, so no name or value can turn into markup.

export const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Changes only what differs, so that a poll takes away neither the focus nor a selection. */
export function show(parent, ...children) {
  const old = [...parent.childNodes];
  children.forEach((child, index) => {
    const node = typeof child === "string" ? new Text(child) : child;
    if (!old[index]) parent.append(node);
    else if (!old[index].cloneNode().isEqualNode(node.cloneNode())) old[index].replaceWith(node);
    else show(old[index], ...node.childNodes);
  });
  old.slice(children.length).forEach((node) => node.remove());
}

export function bar(share) {
  const part = html("div", {});
  part.style.width = `${Math.min(100 * share, 100).toFixed(1)}%`;
  return html("div", { class: "bar" }, part);
}
