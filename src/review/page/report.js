"use strict";
// Users' text only ever enters the page through textContent.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const COLUMNS = ["format_version", "file", "start_s", "end_s", "species_code", "score", "verdict"];
const everything = {
  common_name: "All species",
  total: data.species.reduce((sum, each) => sum + each.total, 0),
  counts: Object.fromEntries(Object.keys(data.axes).map((axis) => [axis, data.species.flatMap((each) => each.counts[axis])])),
  sample: [],
};
const entries = [everything, ...data.species];
const player = new Audio();
const storageKey = `fieldmark-${data.id}`;
let verdicts = new Map();
let remembered = true;
let unsaved = false;
let entry = everything;
let current = 0;

function make(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

const nameOf = (species) => species.common_name || species.code;
const keyOf = (clip) => JSON.stringify([clip.file, clip.start_s, entry.code]);
const rounded = (value) => value.toLocaleString("en", { maximumFractionDigits: 1 });
const clockOf = (seconds) => `${Math.floor(seconds / 3600)}:${new Date(seconds * 1000).toISOString().slice(14, 19)}`;

function drawChart(axis) {
  const counts = new Map();
  for (const [place, count] of entry.counts[axis]) counts.set(place, (counts.get(place) ?? 0) + count);
  const places = data.axes[axis].map(([name, hours]) => {
    const count = counts.get(name) ?? 0;
    return { name, hours, count, rate: hours ? count / hours : 0 };
  });
  if (!places.some((place) => place.hours)) return byId(axis).replaceChildren(make("p", "No file has a clock time.", "note"));
  const highest = places.reduce((most, place) => Math.max(most, place.rate), 0);
  const barOf = (place) => {
    const bar = make("div", "", place.hours ? "" : "unrecorded");
    bar.style.setProperty("--height", `${highest ? (100 * place.rate) / highest : 0}%`);
    bar.title = `${place.name}: ${place.hours ? `${place.count} in ${place.hours.toFixed(2)} h` : "not recorded"}`;
    if (axis === "site") bar.append(make("span", place.name), make("span", rounded(place.rate)));
    return bar;
  };
  if (axis === "site") return byId(axis).replaceChildren(...places.sort((a, b) => b.rate - a.rate).slice(0, 200).map(barOf));
  const bars = make("div", "", places.length < 60 ? "bars few" : "bars");
  bars.append(...places.map(barOf));
  const labels = make("div", "", "labels");
  const ticks = axis === "hour" ? ["0", "6", "12", "18", "24"] : new Set([places[0].name, places.at(-1).name]);
  labels.append(...[...ticks].map((tick) => make("span", tick)));
  byId(axis).replaceChildren(make("div", `up to ${rounded(highest)}`, "labels"), bars, labels);
}

function cardOf(clip, at) {
  const card = make("article", "", "card");
  card.dataset.verdict = verdicts.get(keyOf(clip))?.verdict ?? "";
  card.addEventListener("click", () => select(at), true);
  const controls = make("div", "", "controls");
  controls.append(make("strong", clip.score.toFixed(2)));
  if (clip.clip === null) {
    card.append(make("p", "The recording has moved or changed since the scan.", "note"));
  } else {
    card.append(Object.assign(make("img"), { src: `clips/${clip.clip}.jpg`, alt: "Spectrogram", loading: "lazy", onclick: play }));
    controls.append(Object.assign(make("button", "Play", "play"), { onclick: play }));
  }
  for (const [verdict, label] of [["right", "Right"], ["wrong", "Wrong"]]) {
    controls.append(Object.assign(make("button", label, verdict), { onclick: () => judge(verdict) }));
  }
  card.append(controls, make("p", `${clip.file} at ${clockOf(clip.start_s)}`, "where"));
  return card;
}

function show(chosen) {
  entry = chosen;
  player.pause();
  entries.forEach((each) => each.button.toggleAttribute("aria-current", each === entry));
  entry.button.scrollIntoView({ block: "nearest" });
  byId("name").textContent = nameOf(entry);
  const facts = entry === everything
    ? ["choose a species to check it by ear"]
    : [entry.scientific_name, entry.code, `threshold ${entry.threshold}`, `highest score ${entry.best.toFixed(2)}`];
  byId("about").textContent = [`${rounded(entry.total)} detections`, ...facts].filter(Boolean).join(" · ");
  Object.keys(data.axes).forEach(drawChart);
  byId("keys").hidden = !entry.sample.length;
  byId("cards").replaceChildren(...entry.sample.map(cardOf));
  select(0);
  document.querySelector("main").scrollTop = 0;
}

function select(at) {
  const cards = [...byId("cards").children];
  if (at !== current) player.pause();
  current = Math.max(0, Math.min(at, cards.length - 1));
  cards.forEach((card, index) => card.classList.toggle("current", index === current));
  cards[current]?.scrollIntoView({ block: "nearest" });
}

function play() {
  const number = entry.sample[current]?.clip ?? null;
  if (!player.paused || number === null) return player.pause();
  player.src = `clips/${number}.mp3`;
  player.play().catch(() => {}); // rejected whenever a key cuts it short
}

function judge(verdict) {
  const clip = entry.sample[current];
  if (!clip) return;
  recall(); // another tab may have added some
  if (verdict) verdicts.set(keyOf(clip), { ...clip, format_version: data.format_version, species_code: entry.code, verdict });
  else verdicts.delete(keyOf(clip));
  byId("cards").children[current].dataset.verdict = verdict;
  unsaved = true;
  try {
    localStorage.setItem(storageKey, JSON.stringify([...verdicts]));
  } catch {
    remembered = false;
  }
  showCount();
  if (verdict) select(current + 1);
}

function recall() {
  try {
    if (remembered) verdicts = new Map(JSON.parse(localStorage.getItem(storageKey)));
  } catch {
    remembered = false;
  }
}

function showCount() {
  const warning = remembered ? "" : "; this browser forgets them, so save before you leave";
  byId("judged").textContent = `${verdicts.size} judged${unsaved ? ", not saved" : ""}${warning}`;
}

function cellOf(value) {
  // The apostrophe keeps a name from being a formula in a spreadsheet.
  return typeof value === "number" ? value : `"${value.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
}

function save() {
  recall();
  const rows = [...verdicts.values()].map((row) => COLUMNS.map((column) => cellOf(row[column])));
  const text = [COLUMNS, ...rows].map((row) => `${row.join(",")}\n`).join("");
  Object.assign(make("a"), { href: URL.createObjectURL(new Blob([text], { type: "text/csv" })), download: "verdicts.csv" }).click();
  unsaved = false;
  showCount();
}

function stepSpecies(step) {
  const visible = entries.filter((each) => !each.button.hidden);
  const next = visible[visible.indexOf(entry) + step];
  if (next) show(next);
}

const KEYS = {
  " ": play,
  y: () => judge("right"),
  n: () => judge("wrong"),
  u: () => judge(""),
  s: save,
  arrowright: () => select(current + 1),
  arrowleft: () => select(current - 1),
  arrowdown: () => stepSpecies(1),
  arrowup: () => stepSpecies(-1),
};

addEventListener("keydown", (event) => {
  const action = KEYS[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey || event.target === byId("search")) return;
  event.preventDefault();
  document.activeElement.blur(); // or the space bar would also press the last button
  action();
});
addEventListener("beforeunload", (event) => unsaved && !remembered && event.preventDefault());
byId("save").onclick = save;
byId("search").oninput = ({ target }) => {
  for (const each of data.species) {
    const names = `${each.code} ${each.common_name} ${each.scientific_name}`;
    each.button.hidden = !names.toLowerCase().includes(target.value.trim().toLowerCase());
  }
};
for (const each of entries) {
  each.button = Object.assign(make("button"), { onclick: () => show(each) });
  each.button.append(make("span", nameOf(each)), make("span", rounded(each.total)));
  byId("species").append(each.button);
}
recall();
showCount();
show(entries[1] ?? everything);
