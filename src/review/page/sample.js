"use strict";
// The source of `fieldmark report`: the sample inside the page, with verdicts in the browser until they are saved.
const source = (() => {
  const RULE_WORDS = ["never here", "allowed here"];
  const STORED = `fieldmark-${data.id}`; // pairs of a key and a row of the table, as the first release kept them
  const isRule = (row) => RULE_WORDS.includes(row.verdict);
  const rowKey = (row) =>
    JSON.stringify(isRule(row) ? [row.site, row.species_code] : [row.file, row.start_s, row.species_code]);
  const cardKey = (card) => JSON.stringify([card.file, card.start_s, card.species[0]]);
  const namesIn = (row, prefix) => [
    row[`${prefix || "species_"}code`],
    row[`${prefix}scientific_name`] ?? "",
    row[`${prefix}common_name`] ?? "",
  ];
  const fallback = new Map(); // for a browser that stores nothing
  const cards = new Map(data.cards.map((card) => [cardKey(card), card]));
  const renamed = new Map(data.cards.map((card) => [keyOf(card), card.file]));

  function read(name) {
    try {
      return JSON.parse(fallback.get(name) ?? localStorage.getItem(name));
    } catch {
      return null;
    }
  }

  function write(name, value) {
    try {
      localStorage.setItem(name, JSON.stringify(value));
      fallback.delete(name);
    } catch {
      fallback.set(name, JSON.stringify(value));
    }
  }

  // Read anew each time, as another tab may have added some. A row follows its recording to a new name.
  function rows() {
    const stored = (read(STORED) ?? []).map(([, row]) => followed(row));
    return new Map(stored.map((row) => [rowKey(row), row]));
  }

  function followed(row) {
    const file = cards.has(rowKey(row)) ? row.file : renamed.get(keyOf({ ...row, species: [row.species_code] }));
    return { ...row, file: file ?? row.file };
  }

  const isSaved = () => read(`${STORED}-saved`) ?? rows().size === 0;

  function add(added) {
    const all = rows();
    for (const row of added.map(followed)) {
      if (!(all.get(rowKey(row))?.when > row.when)) all.set(rowKey(row), row);
    }
    write(STORED, [...all]);
    write(`${STORED}-saved`, false);
  }

  function newRow([species_code, scientific_name, common_name], cells) {
    const signed = { who: read("fieldmark-listener") ?? "", when: new Date().toISOString() };
    return { format_version: data.format_version, species_code, scientific_name, common_name, ...signed, ...cells };
  }

  function saidOf(card, all) {
    const row = all.get(cardKey(card));
    const isOfAnother = row?.recording && row.recording !== card.recording && !row.recording.startsWith("unhashed");
    if (!row || isOfAnother || Date.parse(row.when) < Date.parse(card.said?.when)) return card.said;
    const corrected = row.corrected_code ? namesIn(row, "corrected_") : null;
    return row.verdict === "cleared" ? null : { verdict: row.verdict, corrected, note: row.note ?? "", who: row.who };
  }

  function rules(all) {
    const inForce = new Map(data.tally.rules.map((rule) => [JSON.stringify([rule.site, rule.species[0]]), rule]));
    for (const [key, row] of all) {
      if (row.verdict === "never here") inForce.set(key, { species: namesIn(row, ""), site: row.site });
      if (row.verdict === "allowed here") inForce.delete(key);
    }
    return [...inForce.values()];
  }

  function shown() {
    const all = rows();
    const never = rules(all);
    const judged = data.cards.map((card) => {
      const isRuledOut = never.some(
        ({ species, site }) => species[0] === card.species[0] && (!site || site === card.site),
      );
      return { ...card, said: saidOf(card, all), remark: isRuledOut ? "ruled out here" : card.remark };
    });
    return judged.filter((card) => !card.earlier || all.has(cardKey(card)));
  }

  function tally() {
    const unheard = { right: 0, wrong: 0, unsure: 0, unheard: 0 };
    const species = new Map(data.tally.species.map((each) => [each.names[0], { ...each, ...unheard }]));
    for (const card of shown()) {
      if (!species.has(card.species[0]))
        species.set(card.species[0], { names: card.species, detections: 0, ...unheard });
      species.get(card.species[0])[card.said?.verdict ?? "unheard"] += 1;
    }
    const all = rows();
    const verdicts = [...all.values()].filter((row) => row.verdict !== "cleared" && !isRule(row)).length;
    return { species: [...species.values()], rules: rules(all), verdicts };
  }

  function passes(card, filter) {
    const aside = { "unlikely here and now": "unlikely", "ruled out here": "never" }[card.remark];
    return (
      [null, card.species[0]].includes(filter.species) &&
      [null, card.site].includes(filter.site) &&
      [null, card.time.slice(0, 10)].includes(filter.day) &&
      [null, parseInt(card.time.slice(11), 10)].includes(filter.hour) &&
      ["", card.said?.verdict ?? "unheard", aside].includes(filter.verdict) &&
      card.score >= filter.min_score &&
      (card.score < filter.max_score || filter.max_score >= 1)
    );
  }

  function charts(code) {
    const counts = Object.entries(data.charts.counts).filter(([each]) => [null, each].includes(code));
    const along = (axis, size) => {
      const numbers = Array(size).fill(0);
      for (const [at, count] of counts.flatMap(([, pairs]) => pairs[axis])) numbers[at] += count;
      return numbers;
    };
    const axes = Object.entries(data.charts.hours).map(([axis, hours]) => [
      axis,
      { hours, counts: along(axis, hours.length) },
    ]);
    return { ...Object.fromEntries(axes), score: along("score", BANDS) };
  }

  function detections(filter, from) {
    const byTime = (a, b) => a.time.localeCompare(b.time) || a.file.localeCompare(b.file) || a.start_s - b.start_s;
    const order = { worst: (a, b) => a.score - b.score, time: byTime }[filter.order] ?? ((a, b) => b.score - a.score);
    const passing = shown()
      .sort(order)
      .map((card, at) => ({ ...card, from: at }))
      .filter((card) => passes(card, filter));
    const later = passing.filter((card) => card.from >= (from ?? 0));
    const page = { cards: later.slice(0, 48), next: later[48]?.from ?? null, before: passing.length - later.length };
    return { ...page, total: passing.length, charts: charts(filter.species), places: data.places };
  }

  function judge(card, { verdict, corrected, note }) {
    const { file, start_s, end_s, score, site, recording } = card;
    const [corrected_code, corrected_scientific_name, corrected_common_name] = corrected ?? [];
    const correction = { corrected_code, corrected_scientific_name, corrected_common_name };
    const sought = card.sought ? "yes" : "";
    const row = newRow(card.species, {
      file,
      start_s,
      end_s,
      score,
      site,
      recording,
      verdict,
      note,
      sought,
      ...correction,
    });
    add([row]);
    return { who: row.who, when: row.when };
  }

  function save() {
    const who = read("fieldmark-listener") ?? "";
    const text = verdictsToText([...rows().values()].map((row) => ({ ...row, who: row.who || who })));
    const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
    having(make("a"), { href, download: "verdicts.csv" }).click();
    write(`${STORED}-saved`, true);
    showStatus();
  }

  async function load(file) {
    const loaded = verdictsFromText(await file.text());
    const wasEmpty = rows().size === 0;
    add(loaded);
    write(`${STORED}-saved`, wasEmpty);
    await refreshTally();
    await go(state.view);
    const absent = loaded.filter((row) => !isRule(row) && !cards.has(rowKey(followed(row)))).length;
    tell(
      `Loaded ${plural(loaded.length, "verdict")}.${absent ? ` Those on other clips (${absent}) are saved with the rest.` : ""}`,
    );
  }

  function showStatus() {
    const warning = fallback.has(STORED) ? "; this browser forgets them, so save before you leave" : "";
    byId("status").textContent =
      `${plural(state.tally.verdicts, "new verdict")}${isSaved() ? "" : `, not saved${warning}`}`;
    byId("status").classList.toggle("pending", !isSaved());
  }

  function start() {
    byId("save").onclick = save;
    byId("load").onclick = () => byId("load-file").click();
    byId("load-file").onchange = async ({ target }) => {
      await load(target.files[0]).catch((error) => tell(error.message));
      target.value = "";
    };
    addEventListener("beforeunload", (event) => !isSaved() && fallback.has(STORED) && event.preventDefault());
    const name = having(make("input"), {
      id: "listener",
      value: read("fieldmark-listener") ?? "",
      autocomplete: "name",
    });
    name.oninput = () => write("fieldmark-listener", name.value.trim());
    byId("notices").before(make("label", "Your name, for the verdicts that you save: ", name));
  }

  return {
    isSample: true,
    start,
    showStatus,
    save,
    tally,
    detections,
    judge,
    readPlace: () => read(`${STORED}-place`),
    writePlace: (place) => write(`${STORED}-place`, place),
    rule: (species, site, active) => add([newRow(species, { site, verdict: RULE_WORDS[active ? 0 : 1] })]),
    clip: (card, kind) => `clips/${card.clip}.${kind === "image" ? "jpg" : "mp3"}`,
    whyNoClip: (card) => {
      if (card.clip) return "";
      return card.withheld
        ? "Withheld: someone speaks in this clip."
        : "The recording has moved or changed since the scan.";
    },
  };
})();
