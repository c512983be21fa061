// What all parts of the dashboard share. Every node is built with `make`, which takes strings as text, so nothing that a
// user wrote is markup.

export const $ = (selector) => document.querySelector(selector);
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

export function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Gives `parent` these children. What has not changed is left alone, so that a selection or a click in it survives. */
function update(parent, nodes) {
  nodes.forEach((node, at) => {
    const old = parent.children[at];
    if (!old) parent.append(node);
    else if (old.dataset.key && old.dataset.key === node.dataset.key) update(old, [...node.children]);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.children.length > nodes.length) parent.lastElementChild.remove();
}

export const fill = (selector, nodes) => update($(selector), nodes);

/** Marks a node whose children `fill` updates one by one, for as long as its key stays the same. */
export function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${+(count / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function time(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${+(seconds / size).toFixed(1)} ${unit}`;
}

/** A button for one of the actions in actions.js, which gets `subject`. */
export function button(label, action, subject) {
  const node = make("button", { type: "button" }, label);
  Object.assign(node.dataset, { action, subject: JSON.stringify(subject) });
  return node;
}

export const faint = (text) => make("div", { className: "faint" }, text);
export const cell = (text, className = "") => make("td", { className, title: text }, text);
export const note = (text) => make("tr", {}, make("td", { colSpan: 10, className: "note" }, faint(text)));
export const orElse = (rows, text) => (rows.length ? rows : [note(text)]);

/** Calls the API. An error has the server's message, and its status if the server has answered. */
export async function call(method, route, query, signal) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const response = await fetch(`api/v1/${route}?${new URLSearchParams(query)}`, { method, headers, signal });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}
