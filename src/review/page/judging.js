"use strict";
// Verdicts and rules, stored one after another, and their undoing.
const undoable = [];
let storing = Promise.resolve();
let waiting = 0;
const refreshSoon = debounced(() => Promise.all([refreshTally(), refreshCharts()]), 200);

function inTurn(action) {
  waiting += 1;
  const done = storing.then(action).finally(() => (waiting -= 1));
  storing = done.then(refreshSoon, (error) => tell(`Not stored. ${error.message}`));
  return done.then(
    () => true,
    () => false,
  );
}

function showSaid(card, said, isStoring) {
  card.said = said;
  for (const each of state.cards.filter((other) => keyOf(other) === keyOf(card))) {
    each.said = said;
    each.element.classList.toggle("storing", isStoring);
    drawVerdict(each);
  }
}

// The card shows the verdict at once, pale until it is stored, and loses it again if that fails.
function say(card, said) {
  if (!("stored" in card)) card.stored = card.said;
  showSaid(card, said, true);
  const { verdict = "cleared", corrected = null, note = "" } = said ?? {};
  return inTurn(async () => {
    try {
      const signed = await source.judge(card, { verdict, corrected, note });
      card.stored = said && { ...said, ...signed };
    } finally {
      if (card.said === said) showSaid(card, card.stored, false);
    }
  });
}

function remember(undoing) {
  undoable.push(undoing);
  byId("undo").disabled = false;
}

function judge(card, changes) {
  if (!card) return;
  const before = card.said;
  remember(() => {
    const at = state.cards.findIndex((each) => keyOf(each) === keyOf(card));
    if (at >= 0) select(at);
    else tell(`Undid the verdict on ${nameOf(card.species)}, ${whenOf(card)}.`);
    state.cards[at]?.element.scrollIntoView({ block: "nearest" });
    return say(state.cards[at] ?? card, before);
  });
  return say(card, changes && { corrected: null, note: before?.note ?? "", ...changes });
}

function judgeByKey(verdict) {
  if (byId("cards").ariaBusy === "true") return;
  judge(currentCard(), { verdict });
  return stepCard(1);
}

const judgeByPointer = (card, verdict) => judge(card, card.said?.verdict === verdict ? null : { verdict });

async function addSpecies(card, species) {
  const added = { ...card, species, score: "", said: null, sought: true };
  delete added.stored;
  remember(() => say(added, null).then(() => tell(`Took back ${nameOf(species)}.`)));
  if (await say(added, { verdict: "right" })) tell(`Added ${nameOf(species)}, ${whenOf(card)}.`);
}

async function setRule(species, site, active, isUndoing = false) {
  if (!(await inTurn(() => source.rule(species, site, active)))) return;
  if (!isUndoing) remember(() => setRule(species, site, !active, true));
  await refreshTally();
  await go(state.view);
  tell(`${nameOf(species)} is ${active ? "ruled out" : "allowed again"} at ${site || "every site"}.`);
}

function undo() {
  const undoing = undoable.pop();
  byId("undo").disabled = !undoable.length;
  return undoing?.();
}

byId("undo").onclick = undo;
addEventListener("beforeunload", (event) => waiting && event.preventDefault());
