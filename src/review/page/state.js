"use strict";
// Where the listener is. `source` is served.js or sample.js.
const NO_FILTER = { site: null, day: null, hour: null, min_score: 0, max_score: 1, verdict: "" };
const state = {
  view: "overview", // or listen, queue, similar
  filter: { ...NO_FILTER, species: null, order: "best" },
  like: null, // the card that the view `similar` started from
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

const rememberPlace = debounced(() => {
  const card = state.view === "listen" && currentCard();
  const view = state.view === "similar" ? "listen" : state.view;
  const at = card ? { key: keyOf(card), from: card.from } : null;
  source.writePlace({ view, filter: state.filter, autoplay: state.autoplay, at });
}, 250);

async function go(view, changes = {}, at = null) {
  state.view = view;
  Object.assign(state.filter, changes);
  stopPlaying();
  byId("side").classList.remove("open");
  byId("overview").hidden = view !== "overview";
  byId("listening").hidden = view === "overview";
  for (const tab of document.querySelectorAll(".tabs button")) {
    tab.ariaCurrent = tab.id === `to-${view === "similar" ? "listen" : view}`;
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
