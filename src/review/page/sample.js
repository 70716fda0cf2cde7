"use strict";
// The source of `fieldmark report`: the sample inside the page, with verdicts in the browser until they are saved.
const source = (() => {
  const STORED = `fieldmark-${data.id}`; // pairs of a key and a row of the table, as the first release kept them
  const isRule = (row) => RULE_WORDS.includes(row.verdict);
  const namesIn = (row, prefix) => [
    row[`${prefix || "species_"}code`],
    row[`${prefix}scientific_name`] ?? "",
    row[`${prefix}common_name`] ?? "",
  ];
  const fallback = new Map(); // for a browser that stores nothing
  const windowKey = ({ recording, window }) => `${recording} ${window}`;
  const cardsAt = grouped(data.cards, windowKey);
  const byRecording = new Map(data.cards.map((card) => [`${card.recording} ${card.start_s}`, card]));
  const byFile = new Map(data.cards.map((card) => [`${card.file} ${card.start_s}`, card]));
  const ofTheScan = grouped(data.verdicts, windowKey);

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

  // A listener who gives no name still needs one, to be told from the others.
  function listener() {
    if (!read("fieldmark-nameless")) write("fieldmark-nameless", `listener ${Math.random().toString(36).slice(2, 6)}`);
    return read("fieldmark-listener") || read("fieldmark-nameless");
  }

  // Returns a card in the row's window. A row goes by its recording, and by its file's name only if it knows none.
  function cardFor(row) {
    const isHashed = row.recording && !row.recording.startsWith("unhashed");
    return byRecording.get(`${row.recording} ${row.start_s}`) ?? (!isHashed && byFile.get(`${row.file} ${row.start_s}`));
  }

  // Read anew each time, as another tab may have added some.
  function rows() {
    const me = listener();
    return (read(STORED) ?? []).map(([, row]) => {
      const { file, recording } = (!isRule(row) && cardFor(row)) || row;
      return { ...row, file, recording, who: row.who || me };
    });
  }

  function latestRows() {
    const clipOf = (row) => (isRule(row) ? [row.site] : [row.recording || row.file, row.start_s, row.end_s]);
    return latestOf(rows(), (row) => JSON.stringify([listenerOf(row.who), row.species_code, ...clipOf(row)]));
  }

  const isSaved = () => read(`${STORED}-saved`) ?? rows().length === 0;

  function add(added) {
    const texts = [...(read(STORED) ?? []).map(([, row]) => row), ...added].map((row) => JSON.stringify(row));
    write(
      STORED,
      [...new Set(texts)].map((text, at) => [at, JSON.parse(text)]),
    );
    write(`${STORED}-saved`, false);
  }

  function newRow([species_code, scientific_name, common_name], cells) {
    const earlier = [...rows(), ...data.verdicts].filter((row) => listenerOf(row.who) === listenerOf(listener()));
    const time = earlier.reduce((latest, row) => Math.max(latest, (Date.parse(row.when) || 0) + 1), Date.now());
    const signed = { who: read("fieldmark-listener") ?? "", when: new Date(time).toISOString() };
    return { format_version: data.format_version, species_code, scientific_name, common_name, ...signed, ...cells };
  }

  // Returns the verdicts of this browser on each of the page's windows.
  function ownVerdicts() {
    const verdicts = rows().flatMap((row) => {
      const card = !isRule(row) && cardFor(row);
      const corrected = row.corrected_code ? namesIn(row, "corrected_") : null;
      const given = { species: namesIn(row, ""), corrected, span: [row.start_s, row.end_s], overrules: [] };
      return card ? [{ ...row, ...given, window: card.window }] : [];
    });
    return grouped(verdicts, windowKey);
  }

  const outcomesAt = (key, own) => outcomesOf([...(ofTheScan.get(key) ?? []), ...(own.get(key) ?? [])]);

  function rules() {
    const keyOfRule = (site, code) => JSON.stringify([site, code]);
    const inForce = new Map(data.tally.rules.map((rule) => [keyOfRule(rule.site, rule.species[0]), rule]));
    for (const row of latestRows()) {
      const key = keyOfRule(row.site, row.species_code);
      if (row.verdict === "never here") inForce.set(key, { species: namesIn(row, ""), site: row.site });
      if (row.verdict === "allowed here") inForce.delete(key);
    }
    return [...inForce.values()];
  }

  // A species that a listener has named in a window gets a card with that window's clip.
  function shown() {
    const own = ownVerdicts();
    const never = rules();
    return [...cardsAt].flatMap(([key, cards]) => {
      const outcomes = outcomesAt(key, own);
      const named = new Map(own.get(key)?.flatMap((each) => [each.species, each.corrected ?? each.species]).map((names) => [names[0], names]));
      const lacking = [...named.values()].filter(([code]) => outcomes.has(code) && !cards.some((card) => card.species[0] === code));
      const added = lacking.map((species) => ({ ...cards[0], species, score: 0, remark: "", sought: true }));
      return [...cards, ...added]
        .filter((card) => !card.earlier || named.has(card.species[0]))
        .map((card) => {
          const [code] = card.species;
          const isRuledOut = never.some(({ species, site }) => species[0] === code && (!site || site === card.site));
          const remark = isRuledOut ? "ruled out here" : card.remark;
          return { ...card, said: outcomes.get(code) ?? null, aside: card.remark, remark };
        });
    });
  }

  // These are the scan's own counts, changed by the verdicts of this browser. Only `unheard` counts just the cards.
  function tally() {
    const none = { detections: 0, right: 0, wrong: 0, unsure: 0, disputed: 0, unlikely: 0, never: 0 };
    const species = new Map(data.tally.species.map((each) => [each.names[0], { ...each, unheard: 0 }]));
    for (const card of shown()) {
      const [code] = card.species;
      if (!species.has(code)) species.set(code, { ...none, names: card.species, is_species: true, unheard: 0 });
      const counts = species.get(code);
      const isDetected = !card.aside && card.score >= (counts.threshold ?? Infinity);
      const count = (word, sign) => {
        if (word) counts[word] += sign;
        else if (card.aside === "unlikely here and now") counts.unlikely += sign;
        if (word === "right" || (isDetected && word !== "wrong")) counts.detections += sign;
      };
      count(outcomesAt(windowKey(card), new Map()).get(code)?.verdict, -1);
      count(card.said?.verdict, 1);
      if (isDetected && card.clip && !card.remark && !card.said) counts.unheard += 1;
    }
    const verdicts = latestRows().filter((row) => row.verdict !== "cleared" && !isRule(row)).length;
    return { species: [...species.values()], rules: rules(), verdicts };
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
    const byClock = (a, b) =>
      !a.time - !b.time || a.time.localeCompare(b.time) || a.file.localeCompare(b.file) || a.start_s - b.start_s;
    const order = { worst: (a, b) => a.score - b.score, time: byClock }[filter.order] ?? ((a, b) => b.score - a.score);
    const passing = shown()
      .sort(order)
      .map((card, at) => ({ ...card, from: at }))
      .filter((card) => passes(card, filter));
    const later = passing.filter((card) => card.from >= (from ?? 0));
    const page = { cards: later.slice(0, 48), next: later[48]?.from ?? null, before: passing.length - later.length };
    return { ...page, total: passing.length, charts: charts(filter.species), places: data.places };
  }

  function judge(card, { verdict, corrected, note, sought, species = card.species, span }) {
    const { file, site, recording, window } = card;
    const [start_s, end_s] = span ?? [card.start_s, card.end_s];
    const [corrected_code, corrected_scientific_name, corrected_common_name] = corrected ?? [];
    const correction = { corrected_code, corrected_scientific_name, corrected_common_name };
    const clip = { file, start_s, end_s, site, recording, step_s: data.facts.model.step_s };
    const score = species === card.species ? card.score : "";
    const before = outcomesAt(windowKey(card), ownVerdicts());
    add([newRow(species, { ...clip, score, verdict, note, sought: sought ? "yes" : "", ...correction })]);
    const after = outcomesAt(windowKey(card), ownVerdicts());
    const codes = [...new Set([...before.keys(), ...after.keys()])];
    return { changed: codes.map((code) => ({ window, code, said: after.get(code) ?? null })) };
  }

  function rule(species, site, active) {
    const { recording } = data.cards.find((card) => card.site === site) ?? {};
    add([newRow(species, { site, recording, verdict: RULE_WORDS[active === null ? 2 : Number(!active)] })]);
  }

  // Verdicts that were given before a name was typed become that listener's for good.
  function signRows() {
    const signed = (read(STORED) ?? []).map(([key, row]) => [key, { ...row, who: row.who || listener() }]);
    if (signed.length) write(STORED, signed);
  }

  // Those that were already saved without a name are withdrawn there, and given again under it.
  function takeName() {
    signRows();
    const nameless = read("fieldmark-nameless");
    const earlier = latestRows().filter((row) => row.who === nameless && !["cleared", RULE_WORDS[2]].includes(row.verdict));
    if (!earlier.length || listener() === nameless) return;
    const none = { note: "", corrected_code: "", corrected_common_name: "", corrected_scientific_name: "" };
    const when = new Date().toISOString();
    add(earlier.map((row) => ({ ...row, ...none, when, verdict: isRule(row) ? RULE_WORDS[2] : "cleared" })));
    add(earlier.map((row) => ({ ...row, who: listener() })));
    showStatus();
  }

  function save() {
    signRows();
    const href = URL.createObjectURL(new Blob([verdictsToText(latestRows())], { type: "text/csv" }));
    having(make("a"), { href, download: "verdicts.csv" }).click();
    write(`${STORED}-saved`, true);
    showStatus();
  }

  async function load(file) {
    const loaded = verdictsFromText(await file.text(), file);
    const wasEmpty = rows().length === 0;
    add(loaded);
    write(`${STORED}-saved`, wasEmpty);
    await refreshTally();
    await go(state.view);
    const absent = loaded.filter((row) => !isRule(row) && !cardFor(row)).length;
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
    name.onchange = takeName;
    byId("notices").before(make("label", "Your name, for the verdicts that you save: ", name));
  }

  return {
    isSample: true,
    start,
    showStatus,
    save,
    tally,
    grid: () => data.grid,
    detections,
    listener,
    judge,
    rule,
    card: (card) => {
      const said = outcomesAt(windowKey(card), ownVerdicts()).get(card.species[0]) ?? null;
      return { ...card, element: null, score: "", said };
    },
    readPlace: () => read(`${STORED}-place`),
    writePlace: (place) => write(`${STORED}-place`, place),
    clip: (card, kind) => `clips/${card.clip}.${kind === "image" ? "jpg" : "mp3"}`,
    whyNoClip: (card) => {
      if (card.clip) return "";
      return card.withheld
        ? "Withheld: someone may speak in this clip. The scan's owner can hear it with fieldmark open."
        : "The recording has moved or changed since the scan.";
    },
  };
})();
