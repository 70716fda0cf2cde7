"use strict";
// The start: back to where the listener left, or else the overview.
async function start() {
  addEventListener("unhandledrejection", ({ reason }) => tell(reason.message));
  byId("alert").lastChild.onclick = () => tell("");
  byId("to-overview").onclick = () => go("overview");
  byId("to-listen").onclick = () => go("listen");
  source.start();
  await refreshTally();
  const place = source.readPlace() ?? {};
  Object.assign(state.filter, place.filter);
  state.autoplay = place.autoplay ?? true;
  if (!chosenSpecies()) state.filter.species = null;
  await go(place.view ?? "overview", {}, place.at);
}

start();
