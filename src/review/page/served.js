"use strict";
// The source of `fieldmark open`: its server, which stores each verdict before it answers.
const source = (() => {
  const TABLES = { current: "tables up to date", behind: "tables will follow", writing: "writing the tables" };
  let status = { tables: "", problem: "", version: data.version, adapting: { state: "" } };
  let version = data.version;
  let isGone = false;

  async function ask(path, body) {
    const post = {
      method: "POST",
      priority: "high",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify(body),
    };
    const response = await fetch(path, body && post).catch(() => {
      throw new Error("fieldmark has stopped. Run `fieldmark open` again, and use the page that it opens.");
    });
    if (!response.ok) throw new Error(await response.text());
    return response.json();
  }

  async function readAgain() {
    const overview = await ask("overview");
    ({ facts: state.facts, places: state.places, version } = overview);
    await refreshTally();
    if (state.view === "overview") await showOverview();
  }

  async function poll() {
    try {
      status = await ask("status");
      isGone = false;
      if (status.version !== version) await readAgain();
    } catch {
      isGone = true;
    }
    showStatus();
  }

  function showStatus() {
    const tables = status.problem ? `tables wait: ${status.problem}` : TABLES[status.tables];
    const stored = `${plural(state.tally.verdicts, "verdict")} stored`;
    byId("status").textContent = isGone ? "fieldmark has stopped" : joined(stored, state.tally.verdicts && tables);
    byId("status").classList.toggle("pending", isGone || Boolean(status.problem));
    byId("tables").hidden = isGone || status.tables !== "behind";
  }

  async function changing(path, body) {
    const answer = await ask(path, body);
    status.tables = "behind";
    return answer;
  }

  async function adapt(undo) {
    status = await ask("adapt", { undo });
    while (status.adapting.state === "running") {
      await new Promise((resolve) => setTimeout(resolve, 300));
      status = await ask("status");
    }
    const outcome = status.adapting;
    if (outcome.state === "failed") throw new Error(outcome.message);
    await readAgain();
    return outcome;
  }

  function start() {
    byId("adapt").onclick = offerAdapting;
    byId("to-queue").onclick = () => go("queue", { species: null });
    byId("tables").onclick = async () => {
      await storing;
      status.tables = "writing";
      showStatus();
      status = await ask("tables", {});
      showStatus();
    };
    setInterval(poll, 2000);
    poll();
  }

  const clipOf = (card) => `clips/${encodeURIComponent(card.recording)}/${card.window}`;
  const windowOf = ({ recording, window, species }) => ({ recording, window, species });
  return {
    isSample: false,
    start,
    showStatus,
    adapt,
    readPlace: () => data.place,
    writePlace: (place) => ask("place", { place }).catch(() => {}), // a read-only scan forgets it
    tally: () => ask("tally"),
    grid: () => ask("grid"),
    targets: (each) => ask("targets", { each }),
    cell: (cell) => ask("cell", { cell }),
    detections: (filter, from) => ask("detections", { filter, from }),
    similar: (card) => ask("similar", windowOf(card)),
    queue: (species) => ask("queue", { species }),
    listener: () => data.who,
    card: (card) => ask("card", windowOf(card)),
    judge: (card, said) => changing("verdict", { said: { ...windowOf(card), ...said } }),
    rule: (species, site, active) => changing("rule", { species, site, active }),
    clip: (card, kind, around) => `${clipOf(card)}/${around ? "around" : "window"}.${kind === "image" ? "jpg" : "wav"}`,
    whyNoClip: () => "",
  };
})();
