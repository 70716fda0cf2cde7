"use strict";
// The list of species at the side, and finding one by any of its names.
const wordsOf = (text) =>
  text
    .normalize("NFKD")
    .toLowerCase()
    .replaceAll("grey", "gray")
    .split(/[\s_-]+/)
    .map((word) => word.replace(/[^\p{L}\p{N}]|\p{Lm}/gu, ""))
    .filter(Boolean);
const knownWords = new WeakMap();

// Returns 0 for a whole name, 1 for whole words, 2 for their beginnings, 3 for any part, and -1 for no match.
function closeness(names, typed) {
  if (!knownWords.has(names)) knownWords.set(names, names.map(wordsOf));
  const words = knownWords.get(names).flat();
  const spelt = knownWords.get(names).map((name) => name.join(""));
  return [
    () => typed.length > 0 && spelt.includes(typed.join("")),
    () => typed.every((part) => words.includes(part)),
    () => typed.every((part) => words.some((word) => word.startsWith(part))),
    () => typed.every((part) => spelt.some((name) => name.includes(part))),
  ].findIndex((holds) => holds());
}

// Finds species whatever the hyphens, accents and case. A whole name comes first, and then those in range.
function findSpecies(list, text, outOfRange = new Set()) {
  const typed = wordsOf(text);
  const found = list.map((names) => [names, closeness(names, typed)]).filter(([, rank]) => rank >= 0);
  const place = ([names, rank]) => (rank && outOfRange.has(names[0]) ? rank + 3 : rank);
  return found.sort((a, b) => place(a) - place(b)).map(([names]) => names);
}

const judgedOf = (species) => species.right + species.wrong + species.unsure;

function meterOf(species) {
  const total = judgedOf(species) + species.unheard + species.disputed;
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
  const onlyAside = state.tally.species.find((each) => each.names[0] === code && !each.unheard);
  const isRuledOut = onlyAside?.never > (onlyAside && judgedOf(onlyAside));
  const wasAside = ["unlikely", "never"].includes(state.filter.verdict);
  const verdict = onlyAside?.unlikely ? "unlikely" : isRuledOut ? "never" : wasAside ? "" : state.filter.verdict;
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
  const countOf = ({ detections, unlikely, unheard }) => {
    const aside = unlikely && !unheard && `${number(unlikely)} unlikely`;
    return joined((detections || !aside) && number(detections), aside);
  };
  const entries = listedSpecies().map((each) => entry(each.names[0], nameOf(each.names), countOf(each), meterOf(each)));
  const total = sum(state.tally.species.map((each) => each.detections));
  if (!byId("search").value) entries.unshift(entry(null, "All species", number(total)));
  byId("species").replaceChildren(...(entries.length ? entries : [make("p.faint", "No such species was detected.")]));
  markChosenSpecies();
}

function markChosenSpecies() {
  const code = state.view === "walk" ? state.walk.cells[state.walk.at].species[0] : state.filter.species;
  for (const entry of byId("species").children) {
    entry.ariaCurrent = state.view !== "overview" && entry.code === code;
  }
}

function speciesAfter(step) {
  const codes = [null, ...listedSpecies().map((each) => each.names[0])];
  return codes[state.view === "overview" ? 1 : codes.indexOf(state.filter.species) + step];
}

async function stepSpecies(step) {
  if (state.view === "walk") return stepCell(step);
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
  const [first] = key === "Enter" && target.value.trim() ? listedSpecies() : [];
  if (!first && key !== "Escape") return;
  target.value = "";
  target.blur();
  drawSpecies();
  if (first) chooseSpecies(first.names[0]);
};
byId("open-side").onclick = () => byId("side").classList.add("open");
byId("close-side").onclick = () => byId("side").classList.remove("open");
