"use strict";
// The keyboard. Each row is a key, its name, what it does, and that in words.
const onCard = (action) => () => currentCard() && action(currentCard());
const KEYS = [
  [" ", "Space", onCard(togglePlaying), "play or stop"],
  !source.isSample && ["a", "A", onCard(toggleAround), "play the seconds around it"],
  ["y", "Y", () => judgeByKey("right"), "right"],
  ["n", "N", () => judgeByKey("wrong"), "wrong"],
  ["d", "D", () => judgeByKey("unsure"), "unsure (don't know)"],
  ["c", "C", onCard(offerCorrection), "correct it to another species"],
  ["r", "R", onCard(correctAgain), "repeat the last correction"],
  ["h", "H", onCard(offerAddition), "another species is heard too"],
  ["t", "T", onCard(offerNote), "type a note"],
  ["x", "X", onCard(offerRule), "this species is never here"],
  ["u", "U", undo, "undo your last verdict"],
  ["backspace", "Backspace", onCard(withdraw), "withdraw your verdict"],
  !source.isSample && ["m", "M", onCard(showSimilar), "more like this"],
  !source.isSample && ["escape", "Esc", goBack, "back from there"],
  ["arrowright", "→", () => stepCard(1), "next clip"],
  ["arrowleft", "←", () => stepCard(-1), "previous clip"],
  ["arrowdown", "↓", () => stepSpecies(1), "next species"],
  ["arrowup", "↑", () => stepSpecies(-1), "previous species"],
  ["/", "/", openSearch, "find a species"],
  source.isSample && ["s", "S", source.save, "save the verdicts"],
  ["?", "?", showKeys, "these keys"],
].filter(Boolean);

function showKeys() {
  const autoplay = having(make("input"), { type: "checkbox", checked: state.autoplay });
  autoplay.onchange = () => {
    state.autoplay = autoplay.checked;
    rememberPlace();
  };
  const rows = KEYS.map(([, name, , words]) => [make("kbd", name), words]);
  showDialog("Keys", make("label", autoplay, " Play each clip when a key moves on to it"), table([], rows));
}

let isTabbing = false;

// Fields keep their keys. So do lists and buttons that were reached by Tab, but not those that were only clicked.
function isForControl(target, key) {
  if (target.closest("dialog")) return false; // it has just closed, and the focus has yet to leave
  if (target.matches("input, textarea")) return true;
  return isTabbing && target.matches(key === " " ? "select, button" : "select");
}

addEventListener("pointerdown", () => (isTabbing = false), true);
addEventListener("keydown", (event) => {
  const { target } = event;
  const key = event.key?.toLowerCase();
  if (key === "tab") isTabbing = true;
  const action = KEYS.find(([each]) => each === key)?.[2];
  if (!action || dialog.open || isForControl(target, key) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (event.repeat && !key.startsWith("arrow")) return; // a held key would judge clips that nobody has heard
  isTabbing = false;
  document.activeElement.blur(); // or the space bar would also press the last button
  tell("");
  action();
});
byId("help").onclick = showKeys;
