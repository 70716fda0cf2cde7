"use strict";
// One clip plays at a time, and a playhead crosses its spectrogram.
const player = new Audio();
const playhead = make("div.playhead");
let playing = null;

function stopPlaying() {
  player.pause();
  playhead.remove();
  playing?.element.classList.remove("playing");
  playing = null;
}

function play(card, share = 0) {
  stopPlaying();
  if (!card || source.whyNoClip(card)) return;
  playing = card;
  card.element.classList.add("playing");
  card.element.querySelector(".sheet").append(styled(playhead, { left: percent(share) }));
  player.src = source.clip(card, "audio", card.isAround);
  player.currentTime = share * stretchOf(card).seconds;
  player.play().catch(() => {}); // rejected whenever a key cuts it short
}

const togglePlaying = (card) => (playing === card ? stopPlaying() : play(card));

// What the card shows and plays, in seconds from its window's start.
function stretchOf(card) {
  const margin = card.isAround ? data.around_s : 0;
  const before = Math.min(margin, card.start_s);
  return { before, seconds: before + state.facts.model.window_s + margin };
}

function toggleAround(card) {
  if (!card || source.isSample) return;
  card.isAround = !card.isAround;
  drawPlot(card);
  if (card.isAround) play(card);
  else stopPlaying();
}

function movePlayhead() {
  if (!playing || player.paused) return;
  playhead.style.left = percent(Math.min(player.currentTime / stretchOf(playing).seconds, 1));
  requestAnimationFrame(movePlayhead);
}

player.onplaying = movePlayhead;
player.onended = stopPlaying;
player.onerror = () => {
  if (playing) tell(missingClip());
  stopPlaying();
};

function missingClip() {
  if (source.isSample) return "This clip is missing. Unzip the whole folder, or load the page again.";
  return "This clip cannot be read. Is its drive plugged in, and is fieldmark still running?";
}
