"use strict";
// The grid of species by site, and the walk through its cells, which leaves each one at its first right clip.
const placeName = ([site, year], places) =>
  places.some((other) => other[1] !== year) ? `${site} ${year || "undated"}` : site;

function cellsToHear({ rows, places }) {
  return rows.flatMap(({ names, cells }) =>
    cells
      .filter(([, status, , unheard]) => status !== "confirmed" && unheard)
      .map(([at]) => ({ species: names, site: places[at][0], year: places[at][1], label: placeName(places[at], places) })),
  );
}

function drawGrid(grid) {
  const { rows, places, statuses } = grid;
  const cells = source.isSample ? [] : cellsToHear(grid);
  const cellOf = (names, [at, status, detections]) => {
    const [site, year] = places[at];
    const hear = () => {
      const start = cells.findIndex((each) => each.species === names && each.site === site && each.year === year);
      return start >= 0 ? startWalk(cells, start) : go("listen", { ...NO_FILTER, species: names[0], site });
    };
    const title = `${nameOf(names)} at ${placeName(places[at], places)}: ${status}, ${plural(detections, "detection")}`;
    return having(button(`.${status}`, hear, number(detections)), { title, ariaLabel: title });
  };
  const rowOf = ({ names, cells: own }) => {
    const row = [nameOf(names), ...places.map(() => "")];
    for (const cell of own) row[cell[0] + 1] = cellOf(names, cell);
    return row;
  };
  const counts = grouped(rows.flatMap((row) => row.cells), ([, status]) => status);
  const key = statuses.map(([status, title]) =>
    having(make(`span.${status}`, `${number(counts.get(status)?.length ?? 0)} ${status}`), { title }),
  );
  const verify = cells.length && button(".primary", () => startWalk(cells, 0), `Verify ${plural(cells.length, "cell")}`);
  const targets = !source.isSample && state.facts.has_targets ? ["night", "day"] : [];
  const offers = targets.map((each) => button("", () => walkTargets(each), `Best of each ${each}`));
  byId("grid").hidden = !rows.length && !offers.length;
  byId("grid").replaceChildren(
    make("div.line", make("h3", "Species by site"), make("div.key", ...key), make("div.tools", ...offers, verify)),
    make("div.rows", table(["", ...places.map((place) => placeName(place, places))], rows.map(rowOf))),
  );
}

async function walkTargets(each) {
  tell("Looking for the best windows…");
  const { cells, confirmed, missed } = await source.targets(each);
  const labelled = cells.map((cell) => ({ ...cell, label: joined(cell.site, cell.day && `${each} of ${dayName(cell.day)}`) }));
  if (cells.length) await startWalk(labelled, 0);
  const lost = `The threshold misses ${number(missed)} of the ${plural(confirmed, `${each} that is`, `${each}s that are`)} confirmed so far.`;
  tell(joined(!cells.length && `Every ${each} has been heard.`, confirmed && lost));
}

async function startWalk(cells, at) {
  state.walk = { cells, at };
  await go("walk");
  if (state.autoplay) play(currentCard());
}

async function stepCell(step) {
  const { walk } = state;
  if (walk.at + step >= walk.cells.length) {
    await storing;
    await refreshTally();
    await go("overview");
    return tell("That was the last cell.");
  }
  walk.at = Math.max(walk.at + step, 0);
  await show("walk");
  if (state.autoplay) play(currentCard());
}

function drawExamples(cards = []) {
  const exampleOf = (card) => {
    card.element = make("article.card", make("p.where.one-line", joined(card.site, whenOf(card))), make("div.plot"));
    drawPlot(card);
    return card.element;
  };
  byId("examples").hidden = !cards.length;
  byId("examples").lastElementChild.replaceChildren(...cards.map(exampleOf));
}

byId("next-cell").onclick = () => stepCell(1);
