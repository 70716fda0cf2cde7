"use strict";
// A card: one species in one window, with its spectrogram and buttons.
const LABELS = { right: "Right", wrong: "Wrong", unsure: "Unsure" };

function offsetName(seconds) {
  return `${Math.floor(seconds / 3600)}:${new Date(seconds * 1000).toISOString().slice(14, 19)}`;
}

function whenOf(card) {
  return card.time
    ? `${dayName(card.time.slice(0, 10))}, ${card.time.slice(11, 19)}`
    : `at ${offsetName(card.start_s)}`;
}

function ticksOf({ before, seconds }) {
  const top = state.facts.top_khz;
  const kilohertz = [0, 4, 8].map((khz) => styled(make("span.khz", String(khz)), { bottom: percent(khz / top) }));
  const ticks = [...kilohertz, styled(make("span.khz", "kHz"), { bottom: "97%" })];
  const step = seconds > 20 ? 5 : seconds > 6 ? 2 : 1;
  for (let second = -Math.floor(before / step) * step; second <= seconds - before; second += step) {
    ticks.push(styled(make("span.second", `${second || 0} s`), { left: percent((second + before) / seconds) }));
  }
  return ticks;
}

function drawPlot(card) {
  const stretch = stretchOf(card);
  const sheet = make("div.sheet");
  if (source.whyNoClip(card)) {
    sheet.append(make("p", source.whyNoClip(card)));
  } else {
    const onerror = () => sheet.replaceChildren(make("p", missingClip()));
    const src = source.clip(card, "image", card.isAround);
    sheet.append(having(make("img"), { loading: "lazy", fetchPriority: "low", alt: "Spectrogram", onerror, src }));
    sheet.onclick = (event) => {
      const box = sheet.getBoundingClientRect();
      if (playing === card) stopPlaying();
      else play(card, card.isAround ? (event.clientX - box.left) / box.width : 0);
    };
  }
  if (card.isAround) {
    const width = percent(state.facts.model.window_s / stretch.seconds);
    sheet.append(styled(make("div.window"), { left: percent(stretch.before / stretch.seconds), width }));
  }
  card.element.querySelector(".plot").replaceChildren(sheet, ...ticksOf(stretch));
  card.element.querySelector(".around")?.setAttribute("aria-pressed", Boolean(card.isAround));
}

// The listener's own verdict shows on the buttons, so it needs words only beside a different one.
function opinionText(opinion, { verdict }) {
  const note = opinion.note && !opinion.instead_of && `“${opinion.note}”`;
  if (isMine(opinion) && verdict !== "disputed") return note;
  const word = opinion.corrected && verdict === "disputed" ? `really ${nameOf(opinion.corrected)}` : opinion.verdict;
  return `${isMine(opinion) ? "You" : opinion.who || "Someone"}: ${word}${note ? ` ${note}` : ""}`;
}

function drawVerdict(card) {
  const { element, said } = card;
  const pending = card.pending?.at(-1);
  element.dataset.verdict = pending ?? said?.verdict ?? "";
  element.classList.toggle("storing", Boolean(card.pending?.length));
  const pressed = pending ?? ownOpinion(card)?.verdict;
  for (const word in LABELS) element.querySelector(`.${word}`).ariaPressed = pressed === word;
  const opinions = said?.opinions ?? [];
  const rejected = opinions.find((each) => each.instead_of)?.instead_of;
  const text = joined(
    said?.verdict === "disputed" && (source.isSample ? "Listeners differ" : "Listeners differ: judge it to settle it"),
    said?.corrected && `Really ${nameOf(said.corrected)}`,
    rejected && `Corrected from ${nameOf(rejected)}`,
    ...opinions.map((each) => opinionText(each, said)),
    card.remark,
  );
  const signed = opinions.map((each) => joined(each.who, each.when && new Date(each.when).toLocaleString()));
  const line = having(element.querySelector(".said"), { textContent: text || card.file });
  having(line, { title: joined(...signed, card.file) }).classList.toggle("one-line", !text);
}

function controlsOf(card) {
  // The second click of a double click is no second opinion.
  const judging = (word) => (event) => event.detail < 2 && judgeByPointer(card, word);
  const disabled = Boolean(source.whyNoClip(card));
  const around = !source.isSample && button(".around", () => toggleAround(card), `±${data.around_s} s`);
  return make(
    "div.controls",
    having(
      button(".play", () => togglePlaying(card)),
      { ariaLabel: "Play", title: "Play (Space)" },
    ),
    around && having(around, { title: "Play the seconds around it (A)" }),
    ...Object.entries(LABELS).map(([word, label]) => having(button(`.${word}`, judging(word), label), { disabled })),
    having(
      button(".options", () => offerOptions(card), "…"),
      { ariaLabel: "More options", title: "More options" },
    ),
  );
}

function cardElement(card) {
  const where = make("p.where.one-line", joined(card.site, whenOf(card)));
  card.element = make(
    "article.card",
    make(
      "div.line",
      make("h3.one-line", nameOf(card.species)),
      having(make("strong", card.score.toFixed(2)), { title: "Score" }),
    ),
    having(where, { title: `${card.file} at ${offsetName(card.start_s)}` }),
    make("div.plot"),
    controlsOf(card),
    make("p.said.one-line"),
  );
  card.element.addEventListener("click", () => select(state.cards.indexOf(card)), true);
  drawPlot(card);
  drawVerdict(card);
  return card.element;
}

// It never scrolls, or the next card would come to lie under the pointer.
function select(at) {
  if (playing !== state.cards[at]) stopPlaying();
  state.current = at;
  state.cards.forEach((card, index) => card.element.classList.toggle("current", index === at));
  rememberPlace();
}

// After a verdict on the last card none is current, so that another key cannot overwrite it.
async function stepCard(step, { pastTheEnd = false } = {}) {
  if (state.view === "overview") return;
  const wanted = Math.min(state.current + step, state.cards.length);
  if (wanted === state.cards.length) {
    if (pastTheEnd) select(wanted);
    const [own, from] = [listing, state.current];
    if (state.next !== null) await loadMore();
    if (own !== listing || state.current !== from) return;
    if (pastTheEnd && !state.cards[wanted]) byId("ending").textContent = "That was the last clip.";
  }
  if (!state.cards[wanted]) return step > 0 && byId("ending").parentNode.scrollIntoView({ block: "nearest" });
  select(wanted);
  currentCard().element.scrollIntoView({ block: "nearest" });
  if (state.autoplay) play(currentCard());
}
