"use strict";
// Helpers for the other scripts. Users' text only ever enters the page as text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const BANDS = 10;

function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.filter((child) => child));
  return element;
}

const having = (element, properties) => Object.assign(element, properties);
const button = (selector, onclick, ...children) => having(make(`button${selector}`, ...children), { onclick });

function styled(element, styles) {
  for (const [name, value] of Object.entries(styles)) element.style.setProperty(name, value);
  return element;
}

function table(titles, rows) {
  const row = (tag, cells) => make("tr", ...cells.map((cell) => make(tag, cell)));
  return make("table", row("th", titles), ...rows.map((cells) => row("td", cells)));
}

function tell(message) {
  byId("alert").firstChild.textContent = message;
  byId("alert").hidden = !message;
}

// A species is [code, scientific name, common name], and a card is one species in one window.
const nameOf = ([code, scientific, common]) => common || scientific || code;
const keyOf = (card) => JSON.stringify([card.recording, card.start_s, card.species[0]]);
const percent = (share) => `${100 * share}%`;
const number = (value, digits = 1) => value.toLocaleString("en", { maximumFractionDigits: digits });
const plural = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;
const hourName = (hour) => `${String(hour).padStart(2, "0")}:00`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const joined = (...parts) => parts.filter(Boolean).join(" · ");

function grouped(items, keyOfItem) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOfItem(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

const listenerOf = (who) => who.normalize("NFKC").toLowerCase().trim().replace(/\s+/g, " ");
const isDecided = ({ verdict }) => verdict === "right" || verdict === "wrong";
const differ = (one, other) =>
  one.verdict !== other.verdict || Boolean(one.corrected && other.corrected && one.corrected[0] !== other.corrected[0]);

function dayName(day) {
  return new Date(`${day}T00:00Z`).toLocaleDateString("en-GB", { dateStyle: "medium", timeZone: "UTC" });
}

function debounced(action, milliseconds) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, milliseconds);
  };
}
