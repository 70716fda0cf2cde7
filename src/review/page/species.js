"use strict";
// The list of species at the side, and finding one by any of its names.
const plain = (text) =>
  text
    .normalize("NFKD")
    .toLowerCase()
    .replace(/[^\p{L}\p{N}]|\p{Lm}/gu, "");
const plainNames = new WeakMap();

// Those that hold every word, whatever the hyphens, accents and case. A whole name comes first.
function findSpecies(list, typed) {
  const words = typed
    .split(/[\s-]+/)
    .map(plain)
    .filter(Boolean);
  const spelt = (names) => plainNames.get(names) ?? plainNames.set(names, names.map(plain)).get(names);
  const found = list.filter((names) => words.every((word) => spelt(names).some((name) => name.includes(word))));
  const isWhole = (names) => words.length > 0 && spelt(names).includes(words.join(""));
  return [...found.filter(isWhole), ...found.filter((names) => !isWhole(names))];
}

const judgedOf = (species) => species.right + species.wrong + species.unsure;

function meterOf(species) {
  const total = judgedOf(species) + species.unheard;
  const part = (word) => styled(make(`span.${word}`), { width: percent(species[word] / (total || 1)) });
  const title = `${number(judgedOf(species))} of ${number(total)} judged`;
  return having(make("span.meter", ...["right", "wrong", "unsure"].map(part)), { title });
}

let speciesOrder = [];

// Verdicts change the counts, but a list that reorders itself would lose the listener.
function listedSpecies() {
  const byCode = new Map(state.tally.species.map((each) => [each.names[0], each]));
  speciesOrder = [...new Set([...speciesOrder, ...byCode.keys()])].filter((code) => byCode.has(code));
  const found = findSpecies(
    speciesOrder.map((code) => byCode.get(code).names),
    byId("search").value,
  );
  return found.map(([code]) => byCode.get(code));
}

function chooseSpecies(code) {
  const onlyAside = state.tally.species.find((each) => each.names[0] === code && !each.unheard && !judgedOf(each));
  const wasAside = ["unlikely", "never"].includes(state.filter.verdict);
  const verdict = onlyAside?.unlikely ? "unlikely" : onlyAside?.never ? "never" : wasAside ? "" : state.filter.verdict;
  return go(state.view === "queue" ? "queue" : "listen", { species: code, verdict });
}

function drawSpecies() {
  const entry = (code, name, count, meter) => {
    const label = having(make("span.one-line", name), { title: name });
    return having(
      button("", () => chooseSpecies(code), label, make("span.faint", count), meter),
      { code },
    );
  };
  const countOf = (each) =>
    each.unlikely && !each.detections ? `${number(each.unlikely)} unlikely` : number(each.detections);
  const entries = listedSpecies().map((each) => entry(each.names[0], nameOf(each.names), countOf(each), meterOf(each)));
  const total = sum(state.tally.species.map((each) => each.detections));
  if (!byId("search").value) entries.unshift(entry(null, "All species", number(total)));
  byId("species").replaceChildren(...(entries.length ? entries : [make("p.faint", "No such species was detected.")]));
  markChosenSpecies();
}

function markChosenSpecies() {
  for (const entry of byId("species").children) {
    entry.ariaCurrent = state.view !== "overview" && entry.code === state.filter.species;
  }
}

function speciesAfter(step) {
  const codes = [null, ...listedSpecies().map((each) => each.names[0])];
  return codes[state.view === "overview" ? 1 : codes.indexOf(state.filter.species) + step];
}

async function stepSpecies(step) {
  if (speciesAfter(step) === undefined) return;
  await chooseSpecies(speciesAfter(step));
  byId("species").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
}

function openSearch() {
  byId("side").classList.add("open");
  byId("search").select();
}

byId("search").oninput = drawSpecies;
byId("search").onkeydown = ({ key, target }) => {
  const [first] = key === "Enter" ? listedSpecies() : [];
  if (!first && key !== "Escape") return;
  target.value = "";
  target.blur();
  drawSpecies();
  if (first) chooseSpecies(first.names[0]);
};
byId("open-side").onclick = () => byId("side").classList.add("open");
byId("close-side").onclick = () => byId("side").classList.remove("open");
