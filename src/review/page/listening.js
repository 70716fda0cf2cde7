"use strict";
// The views with cards: filtered detections, the queue, and sounds like one of them.
let listing = 0; // so that a slow answer never replaces a later one
let loading = null;
let returnTo = null;

function drawHeading() {
  const species = chosenSpecies();
  const own = species ? nameOf(species.names) : "All species";
  const progress = species && `${number(judgedOf(species))} judged`;
  const threshold = species?.threshold && (species.threshold > 1 ? "switched off" : `threshold ${species.threshold}`);
  const cell = state.walk?.cells[state.walk.at];
  const [name, about] = {
    walk: cell && [
      `${nameOf(cell.species)}: ${cell.label}`,
      `${number(state.walk.at + 1)} of ${number(state.walk.cells.length)}. The first right clip settles it.`,
    ],
    queue: [
      species ? `Queue: ${own}` : "Queue",
      "The clips that teach the model most, likely misses included. Is it this species?",
    ],
    similar: [
      `Like this ${state.like && nameOf(state.like.species)}`,
      state.like && joined(state.like.site, whenOf(state.like)),
    ],
  }[state.view] ?? [
    own,
    species ? joined(species.names[1], plural(species.detections, "detection"), threshold, progress) : "",
  ];
  byId("name").textContent = name;
  byId("about").textContent = about || "Choose a species, or listen to all of them.";
  const isAside = state.filter.verdict === "unlikely";
  const aside = state.view === "listen" && species && (isAside ? species.detections : species.unlikely);
  const textContent = isAside ? "Show its detections" : `Show ${number(aside || 0)} set aside as unlikely`;
  having(byId("to-aside"), { hidden: !aside, textContent });
  byId("next-cell").hidden = state.view !== "walk";
  byId("back").hidden = state.view !== "similar";
  byId("filtering").hidden = byId("show-filters").hidden = state.view !== "listen";
}

function drawFilters() {
  for (const [axis, any, label] of [
    ["site", "All sites", String],
    ["day", "All days", dayName],
    ["hour", "All hours", hourName],
  ]) {
    const places = new Set([...state.places[axis], state.filter[axis] ?? state.places[axis][0]]);
    const options = [...places]
      .filter((place) => place !== undefined)
      .map((place) => new Option(label(place), JSON.stringify(place)));
    byId(`filter-${axis}`).replaceChildren(new Option(any, "null"), ...options);
  }
  let count = 0;
  for (const name of [...Object.keys(NO_FILTER), "order"]) {
    const control = byId(`filter-${name}`);
    const isSet = name !== "order" && state.filter[name] !== NO_FILTER[name];
    control.value = name in state.places ? JSON.stringify(state.filter[name]) : state.filter[name];
    control.classList.toggle("set", isSet);
    if (isSet) count += 1;
  }
  byId("clear-filters").hidden = !count;
  byId("show-filters").textContent = count ? `Filter (${count})` : "Filter";
}

function askForCards(from) {
  if (state.view === "walk") return source.cell(state.walk.cells[state.walk.at]);
  if (state.view === "queue") return source.queue(chosenSpecies()?.names ?? null);
  return state.view === "similar" ? source.similar(state.like) : source.detections(state.filter, from);
}

function append(page) {
  const known = new Set(state.cards.map((card) => card.file + keyOf(card)));
  const fresh = page.cards.filter((card) => !known.has(card.file + keyOf(card)));
  state.cards.push(...fresh);
  state.next = state.view === "queue" && fresh.length ? "" : page.next;
  byId("cards").append(...fresh.map(cardElement));
  byId("more").hidden = state.next === null;
  byId("ending").textContent = "";
  const following = state.tally.species.find((each) => each.names[0] === speciesAfter(1));
  byId("next-species").hidden = state.view !== "listen" || state.next !== null || !following;
  byId("next-species").textContent = following ? `Next: ${nameOf(following.names)}` : "";
}

function countText({ total }) {
  if (!total) return ["queue", "walk"].includes(state.view) ? "Everything has been judged." : "No clip matches.";
  if (state.view !== "listen") return "";
  return source.isSample
    ? `A sample of ${plural(total, "clip")}; the charts count every detection.`
    : plural(total, "clip");
}

// With `at`, it returns to that card, and starts there if it lies far down.
async function showCards(at) {
  const own = ++listing;
  drawHeading();
  drawFilters();
  byId("cards").ariaBusy = true;
  byId("count").textContent = "Looking…";
  let page = { cards: [], total: 0, before: 0, next: null };
  let problem = "";
  try {
    await storing;
    page = await askForCards(null);
    if (at?.from && page.next !== null && !page.cards.some((card) => keyOf(card) === at.key))
      page = await askForCards(at.from);
  } catch (error) {
    problem = error.message;
  }
  if (own !== listing) return;
  state.cards = [];
  byId("cards").replaceChildren();
  append(page);
  drawExamples(page.examples);
  if (page.charts) drawCharts(byId("charts"), page, state.filter);
  byId("count").textContent = problem || countText(page);
  having(byId("to-first"), { hidden: !page.before, textContent: `Show the ${number(page.before)} before these` });
  const returned = state.cards.findIndex((card) => keyOf(card) === at?.key);
  select(
    returned >= 0
      ? returned
      : Math.max(
          state.cards.findIndex((card) => !card.said || card.said.verdict === "disputed"),
          0,
        ),
  );
  if (state.current) currentCard()?.element.scrollIntoView({ block: "nearest" });
  byId("cards").ariaBusy = false;
}

function loadMore() {
  const own = listing;
  byId("ending").textContent = "Looking for more clips…";
  if (state.view === "queue") byId("ending").scrollIntoView({ block: "nearest" });
  loading ??= storing
    .then(() => askForCards(state.next))
    .then((page) => own === listing && append(page))
    .finally(() => (loading = null));
  return loading;
}

async function refreshCharts() {
  const own = listing;
  if (state.view !== "listen" || source.isSample) return;
  const page = await source.detections(state.filter, null);
  if (own === listing) drawCharts(byId("charts"), page, state.filter);
}

function showSimilar(card) {
  if (source.isSample) return;
  if (state.view !== "similar") returnTo = { view: state.view, at: placeOf(card) };
  state.like = { ...card, species: card.said?.corrected ?? card.species };
  return go("similar");
}

const goBack = () => state.view === "similar" && go(returnTo.view, {}, returnTo.at);

byId("filters").onchange = ({ target }) => {
  const name = target.id.replace("filter-", "");
  let value = name in state.places ? JSON.parse(target.value) : target.value;
  if (target.type === "number") value = value === "" ? NO_FILTER[name] : Math.min(Math.max(Number(value), 0), 1);
  go("listen", { [name]: value });
};
byId("clear-filters").onclick = () => go("listen", NO_FILTER);
byId("show-filters").onclick = ({ target }) => {
  target.ariaExpanded = byId("filtering").classList.toggle("open");
  document.querySelector("main").scrollTop = 0;
};
byId("back").onclick = goBack;
byId("more").onclick = loadMore;
byId("to-first").onclick = () => go(state.view);
byId("to-aside").onclick = () => go("listen", { verdict: state.filter.verdict === "unlikely" ? "" : "unlikely" });
byId("next-species").onclick = () => stepSpecies(1);
new IntersectionObserver(
  ([end]) => end.isIntersecting && state.view === "listen" && state.next !== null && loadMore(),
).observe(byId("more"));
