"use strict";
// The listener's verdicts and rules, stored one after another, and their undoing.
const undoable = [];
let storing = Promise.resolve();
let waiting = 0;
let lastCorrection = null;
const refreshSoon = debounced(() => Promise.all([refreshTally(), refreshCharts()]), 200);

const isMine = (opinion) => listenerOf(opinion.who) === listenerOf(source.listener());
const ownOpinion = (card) => card.said?.opinions.find(isMine);
const isOnCard = (own, card) => !own.instead_of && own.span[0] === card.start_s && own.span[1] === card.end_s;
const cardsLike = (card) => state.cards.filter((other) => keyOf(other) === keyOf(card));

function inTurn(action) {
  waiting += 1;
  const done = storing.then(action).finally(() => (waiting -= 1));
  storing = done.then(refreshSoon, (error) => tell(`Not stored. ${error.message}`));
  return done.then(
    () => true,
    () => false,
  );
}

// A verdict may change other cards too: those of a corrected species, and of overlapping windows.
async function store(card, said) {
  const { changed } = await source.judge(card, { corrected: null, note: "", overrules: [], ...said });
  const outcomes = new Map(changed.map(({ window, code, said: outcome }) => [`${window} ${code}`, outcome]));
  for (const each of new Set([card, ...state.cards])) {
    const outcome = outcomes.get(`${each.window} ${each.species[0]}`);
    if (each.recording !== card.recording || outcome === undefined) continue;
    each.said = outcome;
    if (each.element) drawVerdict(each);
  }
}

// The card shows `word` at once, pale until it is stored. `plan` returns the verdict, and the one that undoes it.
function say(card, word, plan) {
  const show = (change) =>
    cardsLike(card).forEach((each) => {
      each.pending = change(each.pending ?? []);
      drawVerdict(each);
    });
  show((pending) => [...pending, word]);
  return inTurn(async () => {
    try {
      const [said, undoing] = plan();
      await store(card, said);
      if (undoing) remember(() => undoVerdict(card, undoing));
    } finally {
      show((pending) => pending.slice(1));
    }
  });
}

function remember(undoing) {
  undoable.push(undoing);
  byId("undo").disabled = false;
}

function undoVerdict(card, said) {
  const at = state.cards.findIndex((each) => keyOf(each) === keyOf(card));
  if (at >= 0) select(at);
  else tell(`Undid your verdict on ${nameOf(card.species)}, ${whenOf(card)}.`);
  state.cards[at]?.element.scrollIntoView({ block: "nearest" });
  return say(card, null, () => [said]);
}

// Returns the listener's own verdict on just this card, as it would be stored again.
function asGiven(card) {
  const own = ownOpinion(card);
  if (!own || !isOnCard(own, card)) return { verdict: "cleared" };
  return { verdict: own.verdict, corrected: own.corrected, note: own.note, overrules: own.overrules };
}

// The owner has the others' verdicts in view, so theirs settles a clip. A report's listener only adds one.
function overruled(card, said) {
  const others = (card.said?.opinions ?? []).filter((each) => isDecided(each) && !isMine(each));
  const isSettling = card.said?.verdict === "disputed" || others.some((each) => differ(each, said));
  return !source.isSample && isDecided(said) && isSettling ? others.map((each) => each.who) : [];
}

// Nobody can judge what they cannot hear.
function cannotHear(card) {
  if (source.whyNoClip(card)) tell("That clip cannot be heard here, so it takes no verdict.");
  return Boolean(source.whyNoClip(card));
}

function judge(card, said) {
  if (cannotHear(card)) return;
  return say(card, said.verdict, () => {
    const before = asGiven(card);
    const sought = Boolean(card.sought || card.said?.opinions[0].instead_of);
    return [{ note: before.note ?? "", overrules: overruled(card, said), sought, ...said }, before];
  });
}

function writeNote(card, note) {
  return say(card, null, () => {
    const own = ownOpinion(card);
    const said = { verdict: own?.verdict ?? "unsure", corrected: own?.corrected, overrules: own?.overrules ?? [] };
    return [{ ...said, note, sought: Boolean(card.sought || own?.instead_of) }, asGiven(card)];
  });
}

// What the card shows may stem from a verdict on a longer stretch, or from a correction of another species.
function withdraw(card) {
  if (!ownOpinion(card) && !card.pending?.length) return card.said && tell("You have no verdict on this clip.");
  return say(card, null, () => {
    const own = ownOpinion(card);
    if (!own || isOnCard(own, card)) return [{ verdict: "cleared" }, asGiven(card)];
    const { span, note, instead_of: species } = own;
    if (!species) return [{ span, verdict: "cleared" }, own];
    const plainlyWrong = { span, note, species, verdict: "wrong" };
    return [plainlyWrong, { ...plainlyWrong, corrected: card.species }];
  });
}

const endsCell = (card, { verdict }) => state.view === "walk" && (verdict === "right" || card === state.cards.at(-1));

function judgeAndMoveOn(card, said) {
  if (!card || byId("cards").ariaBusy === "true") return;
  judge(card, said);
  if (endsCell(card, said)) return stepCell(1);
  if (keyOf(card) === keyOf(currentCard() ?? card)) return stepCard(1, { pastTheEnd: true });
}

const judgeByKey = (verdict) => judgeAndMoveOn(currentCard(), { verdict });

function judgeByPointer(card, verdict) {
  const isRepeated = (card.pending?.at(-1) ?? ownOpinion(card)?.verdict) === verdict;
  if (isRepeated && card.said?.verdict !== "disputed") return withdraw(card);
  return state.view === "walk" ? judgeAndMoveOn(card, { verdict }) : judge(card, { verdict });
}

function correct(card, corrected) {
  lastCorrection = corrected;
  return judgeAndMoveOn(card, { verdict: "wrong", corrected });
}

function correctAgain(card) {
  if (!lastCorrection) return tell("There is no correction to repeat yet. Press C for the first.");
  if (lastCorrection[0] === card.species[0]) return tell(`This clip is ${nameOf(card.species)} already. Press Y.`);
  return correct(card, lastCorrection);
}

async function addSpecies(card, species) {
  if (cannotHear(card)) return;
  const isStored = await inTurn(async () => {
    const added = { ...(await source.card({ ...card, species })), sought: true };
    const before = asGiven(added);
    await store(added, { verdict: "right", note: before.note ?? "", sought: true });
    remember(() => undoVerdict(added, before));
  });
  if (isStored) tell(`Added ${nameOf(species)}, ${whenOf(card)}. It is listed under that species.`);
}

async function setRule(species, site, active, isUndoing = false) {
  const wasActive = state.tally.rules.some((rule) => rule.species[0] === species[0] && rule.site === site);
  if (!(await inTurn(() => source.rule(species, site, active)))) return;
  // In a report, undoing must not lift a rule that someone else has made meanwhile.
  const before = wasActive || (source.isSample ? null : false);
  if (!isUndoing) remember(() => setRule(species, site, before, true));
  await refreshTally();
  await go(state.view);
  tell(`${nameOf(species)} is ${active ? "ruled out" : "allowed again"} at ${site || "every site"}.`);
}

async function undo() {
  if (state.view === "overview") return tell("Go to Listen to undo, where you can see what changes.");
  waiting += 1; // the last verdict may still be on its way
  await storing.finally(() => (waiting -= 1));
  const undoing = undoable.pop();
  byId("undo").disabled = !undoable.length;
  return undoing?.();
}

byId("undo").onclick = undo;
addEventListener("beforeunload", (event) => waiting && event.preventDefault());
