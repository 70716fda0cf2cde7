"use strict";
// The small windows: a card's options, another species, a note, a rule, and adapting.
const dialog = byId("dialog");
const MAX_CHOICES = 8;

function showDialog(title, ...children) {
  const top = make(
    "div.line",
    having(make("h2", title), { id: "dialog-title" }),
    button("", () => dialog.close(), "Close"),
  );
  dialog.replaceChildren(top, ...children.filter(Boolean));
  if (!dialog.open) dialog.showModal();
  (dialog.querySelector("input, textarea, .choices button, .primary") ?? top.lastChild).focus();
  dialog.scrollTop = 0;
}

function closing(action) {
  return () => {
    dialog.close();
    return action();
  };
}

const choice = (label, hint, action) => button("", closing(action), make("span", label), hint);

function offerOptions(card) {
  const option = (label, key, action) => choice(label, make("kbd", key), () => action(card));
  const options = make(
    "div.choices",
    option("It is another species", "C", offerCorrection),
    lastCorrection && option(`It is ${nameOf(lastCorrection)}`, "R", correctAgain),
    option("Another species is heard too", "H", offerAddition),
    option("Write a note", "T", offerNote),
    !source.isSample && option("More like this", "M", showSimilar),
    option("This species is never here", "X", offerRule),
  );
  showDialog(nameOf(card.species), make("p.faint", `${card.file} at ${offsetName(card.start_s)}`), options);
}

function pickSpecies(title, card, picked) {
  const detected = state.tally.species.filter((each) => each.detections).map((each) => each.names);
  const { names: likely, unlikely_names: unlikely } = state.facts;
  const all = [...detected, ...likely, ...state.tally.species.map((each) => each.names), ...unlikely];
  const others = [...new Map(all.map((names) => [names[0], names])).values()].filter(
    ([code]) => code !== card.species[0],
  );
  const outOfRange = new Set(unlikely.map(([code]) => code));
  for (const [code] of detected) outOfRange.delete(code);
  const list = make("div.choices");
  const input = having(make("input"), {
    type: "search",
    placeholder: "Any of its names",
    ariaLabel: "Species",
    maxLength: 100,
  });
  input.oninput = () => {
    const typed = input.value.trim();
    const found = findSpecies(others, typed, outOfRange).slice(0, MAX_CHOICES);
    const hint = (names) => make("i.faint", joined(names[1], outOfRange.has(names[0]) && "unlikely here"));
    const entries = found.map((names) => choice(nameOf(names), hint(names), () => picked(names)));
    const unlisted = typed && choice(`Add “${typed}”, which is not listed`, "", () => picked([typed, "", typed]));
    if (wordsOf(typed).length && entries.length) entries[0].ariaCurrent = true;
    list.replaceChildren(...entries, unlisted);
  };
  input.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    list.querySelector("[aria-current]")?.click();
  };
  input.oninput();
  showDialog(title, input, list);
}

function offerCorrection(card) {
  pickSpecies(`Not ${nameOf(card.species)}, but`, card, (corrected) => correct(card, corrected));
}

const offerAddition = (card) => pickSpecies("Also heard in this clip", card, (species) => addSpecies(card, species));

function offerNote(card) {
  const value = asGiven(card).note ?? "";
  const text = having(make("textarea"), { value, rows: 3, maxLength: 2000, ariaLabel: "Note" });
  const keep = closing(() => writeNote(card, text.value.trim()));
  text.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    keep();
  };
  const remark = !card.said && make("p.faint", "The clip counts as unsure until you judge it.");
  showDialog("Note", text, remark, button(".primary", keep, "Keep the note"));
}

function offerRule(card) {
  const rule = (label, site) => choice(label, "", () => setRule(card.species, site, true));
  showDialog(
    `${nameOf(card.species)} is never here`,
    make("p.faint", "Its detections leave the tables, except those marked right. The overview can lift the rule."),
    make("div.choices", card.site && rule(`Never at ${card.site}`, card.site), rule("Never at any site", "")),
  );
}

function offerAdapting() {
  const { adapted_from: base } = state.facts;
  showDialog(
    "Adapt to your verdicts",
    make(
      "p",
      "The model learns from every verdict, and the scan gets its new scores. No audio is read, and it can be undone.",
    ),
    button(".primary", () => adapt(false), "Adapt now"),
    base && button("", () => adapt(true), `Go back to ${base}`),
  );
}

async function adapt(isUndoing) {
  const waitingText = make("p", "This takes seconds for a small scan, and minutes for a season. You can listen on.");
  showDialog("Adapting", waitingText);
  let announce;
  try {
    await storing;
    const outcome = await source.adapt(isUndoing);
    const undone = () => showDialog("Undone", make("p", `The scores are those of ${state.facts.model.name} again.`));
    announce = isUndoing ? undone : () => showChanges(outcome);
  } catch (error) {
    announce = () => showDialog("Not adapted", make("p", error.message));
  }
  // The listener may be typing a note by now.
  while (dialog.open && !waitingText.isConnected) {
    await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  }
  announce();
  await go(state.view, {}, placeOf(currentCard()));
}

function showChanges({ species, precision }) {
  const change = ([before, after]) =>
    after === null ? "too few examples" : `${before.toFixed(2)} → ${after.toFixed(2)}`;
  const rows = species.map((each) => {
    const detections = each.detections.map((count) => number(count)).join(" → ");
    return [nameOf(each.names), each.examples.join(" / "), detections, change(each.precision)];
  });
  showDialog(
    "What changed",
    make("p", `Average precision on held-out recordings: ${change(precision)}. The tables now hold the new scores.`),
    table(["Species", "Right / wrong", "Detections", "Average precision"], rows),
    button("", () => adapt(true), "Undo this"),
  );
}

dialog.onkeydown = (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const stops = [...dialog.querySelectorAll("input, .choices button")];
  if (!step || !stops.length) return;
  event.preventDefault();
  stops[stops.indexOf(document.activeElement) + step]?.focus();
};
