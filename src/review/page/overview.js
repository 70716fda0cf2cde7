"use strict";
// The first view: the scan as a whole, its failed files, and how far the listening has come.
function drawFacts() {
  const { facts, tally } = state;
  const zones = Object.entries(facts.zones)
    .map(([zone, files]) => `${zone} (${plural(files, "file")})`)
    .join(", ");
  const model = facts.adapted_from ? `${facts.adapted_from}, adapted` : facts.model.name;
  byId("about-scan").textContent = [
    `Scanned with ${model}. A detection is one window of ${facts.model.window_s} s.`,
    zones && `Times: ${zones}.`,
    "Charts count detections per recorded hour, and hatching means not recorded.",
    facts.model.licence && `${facts.model.licence}.`,
  ]
    .filter(Boolean)
    .join(" ");
  const notices = [
    !facts.finished && "This scan is not finished, so files are missing.",
    !source.isSample &&
      !tally.species.length &&
      `Nothing reached the threshold of ${facts.threshold}. Try --min-score.`,
  ];
  byId("notices").replaceChildren(...notices.filter(Boolean).map((text) => make("p.notice", text)));
  const unlikely = sum(tally.species.map((each) => each.unlikely ?? 0));
  if (unlikely) {
    const hear = button(".link", () => go("listen", { ...NO_FILTER, species: null, verdict: "unlikely" }), "Listen");
    const text = `Set aside as unlikely for the place and season: ${plural(unlikely, "detection")}. One marked right counts again.`;
    byId("notices").append(make("p.notice", text, hear));
  }
  const disputed = sum(tally.species.map((each) => each.disputed));
  if (disputed) {
    const hear = button(".link", () => go("listen", { ...NO_FILTER, species: null, verdict: "disputed" }), "Listen");
    const text = `Listeners differ on ${plural(disputed, "clip")}. Those count as unjudged until the scan's owner settles them.`;
    byId("notices").append(make("p.notice", text, hear));
  }
  const total = (value, one, many = `${one}s`) => make("div", make("strong", number(value)), value === 1 ? one : many);
  byId("totals").replaceChildren(
    total(facts.files, "file"),
    total(facts.hours, "hour"),
    total(sum(tally.species.map((each) => each.detections)), "detection"),
    total(tally.species.filter((each) => each.detections && each.is_species).length, "species", "species"),
    total(sum(tally.species.map(judgedOf)), "judged", "judged"),
  );
}

function drawProblems() {
  const { problems, n_problems: count } = state.facts;
  byId("problems").hidden = !count;
  byId("problems").replaceChildren(
    make("h3", `${plural(count, "file")} failed, wholly or in part`),
    make("div.rows", table(["File", "Status", "Why"], problems)),
    make("p.faint", count > problems.length && "files.csv lists the rest."),
  );
}

function drawProgress() {
  const link = ({ names }) => {
    const listen = () => Object.assign(state.filter, NO_FILTER) && chooseSpecies(names[0]);
    return button(".link", listen, nameOf(names));
  };
  const rows = state.tally.species.map((each) => {
    const counts = [each.detections, each.right, each.wrong, each.unheard].map((count) => number(count));
    return [link(each), ...counts, meterOf(each)];
  });
  const progress = table(["Species", "Detections", "Right", "Wrong", "To hear", "Progress"], rows);
  for (const cell of progress.querySelectorAll("tr > :is(:nth-child(3), :nth-child(4))")) cell.classList.add("wide");
  byId("progress").hidden = !rows.length;
  byId("progress").replaceChildren(progress);
}

function drawRules() {
  const row = ({ species, site }) => [
    nameOf(species),
    site || "every site",
    button(".link", () => setRule(species, site, false), "Lift"),
  ];
  byId("rules").hidden = !state.tally.rules.length;
  byId("rules").replaceChildren(make("h3", "Never here"), table(["Species", "Site", ""], state.tally.rules.map(row)));
}

async function showOverview() {
  drawFacts();
  drawProblems();
  drawProgress();
  drawRules();
  drawGrid(await source.grid());
  const everything = { ...NO_FILTER, species: null, order: "best" };
  drawCharts(byId("overview-charts"), await source.detections(everything, null), everything);
}
