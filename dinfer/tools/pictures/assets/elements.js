// Builds elements. A string always becomes a text node, so no name from a model is ever parsed.

const byId = (id) => document.getElementById(id);

// Control characters, and those that reorder or hide text, become escapes.
function visible(text) {
  return String(text).replace(/(?! )[\p{C}\p{Z}]/gu, (char) => `\\u{${char.codePointAt(0).toString(16)}}`);
}

function fill(element, properties, children) {
  for (const [key, value] of Object.entries(properties)) {
    if (key.startsWith("--") || key === "flex-grow") element.style.setProperty(key, value);
    else if (key === "click") element.addEventListener(key, value);
    else element.setAttribute(key, visible(value));
  }
  for (const child of children.flat(Infinity)) element.append(child instanceof Node ? child : visible(child));
  return element;
}

const html = (tag, properties = {}, ...children) => fill(document.createElement(tag), properties, children);
const svg = (tag, properties = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);
const put = (id, ...children) => {
  byId(id).replaceChildren();
  return fill(byId(id), {}, children);
};

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const number = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

function formatBytes(count) {
  const units = ["B", "KiB", "MiB", "GiB"];
  for (; count >= 999.5 && units.length > 1; count /= 1024) units.shift();
  return `${Number(count.toPrecision(3))} ${units[0]}`;
}

function grouped(items, key) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(key(item))) groups.set(key(item), []);
    groups.get(key(item)).push(item);
  }
  return groups;
}
