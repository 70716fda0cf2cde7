"use strict";
// What the verdicts on one window amount to, for a report. These are the rules of scan/judging.py.
const textOrder = (a = "", b = "") => (a < b ? -1 : a > b ? 1 : 0);

function byTime(a, b) {
  const times = (name) => (Date.parse(a[name]) || 0) - (Date.parse(b[name]) || 0);
  const texts = (name) => textOrder(String(a[name] ?? ""), String(b[name] ?? ""));
  return times("when") || times("saved") || texts("verdict") || texts("who") || texts("note") || texts("corrected");
}

// Returns the last row under each key, oldest first. A table need not repeat a note.
function latestOf(rows, keyOfRow) {
  const latest = new Map();
  for (const row of rows.toSorted(byTime)) {
    const earlier = latest.get(keyOfRow(row));
    const kept = row.saved && row.verdict !== "cleared" && earlier?.verdict !== "cleared" && earlier?.note;
    latest.delete(keyOfRow(row));
    latest.set(keyOfRow(row), { ...row, note: row.note || kept || "" });
  }
  return [...latest.values()];
}

// Returns one listener's opinion of each species. A correction is also a right verdict on the true species.
function opinionsOf(verdicts) {
  const opinions = new Map(verdicts.map((each) => [each.species[0], each]));
  for (const verdict of verdicts.toReversed()) {
    if (!verdict.corrected || opinions.get(verdict.species[0]) !== verdict) continue;
    const own = opinions.get(verdict.corrected[0]);
    if (own?.verdict === "right") continue;
    if (own && byTime(own, verdict) > 0) {
      opinions.set(verdict.species[0], { ...verdict, corrected: null });
    } else {
      const confirmed = { species: verdict.corrected, verdict: "right", instead_of: verdict.species };
      opinions.set(verdict.corrected[0], { ...verdict, ...confirmed, corrected: null, overrules: [] });
    }
  }
  return [...opinions.values()];
}

function outcomeOf(given) {
  const opinions = given.toSorted(byTime);
  const overruled = new Set();
  const counts = (each) => isDecided(each) && !overruled.has(listenerOf(each.who));
  for (const each of opinions.toReversed()) {
    const others = counts(each) ? each.overrules.map(listenerOf) : [];
    for (const other of others) if (other !== listenerOf(each.who)) overruled.add(other);
  }
  const deciding = opinions.filter(counts);
  if (deciding.some((one) => deciding.some((other) => differ(one, other)))) {
    return { verdict: "disputed", corrected: null, opinions };
  }
  const corrected = deciding.find((each) => each.corrected)?.corrected ?? null;
  return { verdict: deciding[0]?.verdict ?? "unsure", corrected, opinions };
}

// Returns the outcome of each species that the verdicts name, by its code.
function outcomesOf(verdicts) {
  const latest = latestOf(verdicts, (each) => JSON.stringify([listenerOf(each.who), each.species[0]]));
  const standing = latest.filter((each) => each.verdict !== "cleared");
  const opinions = [...grouped(standing, (each) => listenerOf(each.who)).values()].flatMap(opinionsOf);
  const weigh = (list) =>
    new Map([...grouped(list, (each) => each.species[0])].map(([code, own]) => [code, outcomeOf(own)]));
  const claimed = weigh(opinions);
  const isAgreed = (each) => !each.instead_of || claimed.get(each.instead_of[0]).corrected?.[0] === each.species[0];
  const outcomes = weigh(opinions.filter(isAgreed));
  for (const outcome of outcomes.values()) {
    if (outcomes.get(outcome.corrected?.[0])?.verdict !== "right") outcome.corrected = null;
  }
  return outcomes;
}
