"use strict";
// Where the listener is. `source` is served.js or sample.js.
const NO_FILTER = { site: null, day: null, hour: null, min_score: 0, max_score: 1, verdict: "" };
const state = {
  view: "overview", // or listen, queue, similar, walk
  filter: { ...NO_FILTER, species: null, order: "best" },
  like: null, // the card that the view `similar` started from
  walk: null, // the cells of the view `walk`, and which one is shown
  autoplay: true,
  facts: data.facts,
  places: data.places,
  tally: { species: [], rules: [], verdicts: 0 },
  cards: [],
  current: 0,
  next: null,
};

const currentCard = () => (state.view === "overview" ? undefined : state.cards[state.current]);
const chosenSpecies = () => state.tally.species.find((each) => each.names[0] === state.filter.species);

const placeOf = (card) => (card ? { key: keyOf(card), from: card.from } : null);

const rememberPlace = debounced(() => {
  const view = { similar: "listen", walk: "overview" }[state.view] ?? state.view;
  const at = state.view === "listen" ? placeOf(currentCard() ?? state.cards.at(-1)) : null;
  source.writePlace({ view, filter: state.filter, autoplay: state.autoplay, at });
}, 250);

// Each view and filter is a step in the browser's history, so that Back stays in the page.
function recordStep(view, filter) {
  const step = JSON.stringify({ view, filter });
  if (history.state?.step === step) return;
  if (history.state) history.replaceState({ ...history.state, at: placeOf(currentCard()) }, "");
  history.pushState({ step }, "");
}

addEventListener("popstate", ({ state: entry }) => {
  const { view, filter } = JSON.parse(entry?.step ?? '{"view": "overview"}');
  dialog.close();
  Object.assign(state.filter, filter);
  const isLost = (view === "similar" && !state.like) || (view === "walk" && !state.walk);
  show(isLost ? "listen" : view, entry?.at);
});

function go(view, changes = {}, at = null) {
  Object.assign(state.filter, changes);
  if (history.state || view !== "overview") recordStep(view, state.filter);
  return show(view, at);
}

async function show(view, at) {
  state.view = view;
  stopPlaying();
  byId("side").classList.remove("open");
  byId("overview").hidden = view !== "overview";
  byId("listening").hidden = view === "overview";
  for (const tab of document.querySelectorAll(".tabs button")) {
    tab.ariaCurrent = tab.id === `to-${["similar", "walk"].includes(view) ? "listen" : view}`;
  }
  markChosenSpecies();
  document.querySelector("main").scrollTop = 0;
  await (view === "overview" ? showOverview() : showCards(at));
  rememberPlace();
}

async function refreshTally() {
  state.tally = await source.tally();
  drawSpecies();
  drawHeading();
  source.showStatus();
}
