"use strict";
// Four small charts. Each bar is also a filter.
const MAX_SITES = 200;
const rateName = (rate) => number(rate, rate < 10 ? 2 : 0);

function barOf({ share, title, chosen, changes, unrecorded }, ...children) {
  const undone = Object.fromEntries(Object.keys(changes).map((name) => [name, NO_FILTER[name]]));
  const fromOverview = state.view === "overview" ? { ...NO_FILTER, species: null } : {};
  const choose = () => go("listen", { ...fromOverview, ...(chosen ? undone : changes) });
  const bar = button(unrecorded ? ".unrecorded" : "", choose, ...children);
  // The lists under the charts do the same by keyboard.
  having(bar, { title, ariaLabel: title, ariaPressed: chosen, tabIndex: -1, disabled: unrecorded && !chosen });
  return styled(bar, { "--share": percent(share && Math.max(share, 0.03)) });
}

function figureOf(axis, title, unit, ...children) {
  return make(`figure.by-${axis}`, make("figcaption", make("b", title), make("span", unit)), ...children);
}

// A tick is its text, and the share of the axis at which it stands. Those at the ends stay inside the chart.
function columnsOf(bars, ticks, highest) {
  const label = ([text, at]) => styled(make("span", text), { left: percent(at), translate: percent(at % 1 ? -0.5 : -at) });
  const labels = make("div.labels", ...ticks.map(label));
  const scale = make("div.scale", ...[highest, highest / 2, 0].map((value) => make("span", rateName(value))));
  return make("div.axes", scale, make(bars.length < 32 ? "div.bars.few" : "div.bars", ...bars.map((bar) => barOf(bar))), labels);
}

function ratesOf(axis, { counts, hours }, filter, label) {
  const rates = counts.map((count, at) => (hours[at] ? count / hours[at] : 0));
  const highest = rates.reduce((most, rate) => Math.max(most, rate), 0);
  const bars = state.places[axis].map((place, at) => {
    const found = `${plural(counts[at], "detection")} in ${number(hours[at], 2)} h recorded`;
    const title = `${label(place)}: ${hours[at] || counts[at] ? found : "not recorded"}`;
    const choice = {
      chosen: filter[axis] === place,
      changes: { [axis]: place },
      unrecorded: !hours[at] && !counts[at],
    };
    return { place, rate: rates[at], share: highest && rates[at] / highest, title, ...choice };
  });
  return { bars, highest };
}

function timeChart(axis, title, chart, filter, label, ticks) {
  if (!state.places.day.length) return figureOf(axis, title, "", make("p.faint", "No file has a clock time."));
  const { bars, highest } = ratesOf(axis, chart, filter, label);
  return figureOf(axis, title, "detections/h", columnsOf(bars, ticks, highest));
}

function siteChart(chart, filter) {
  const { bars } = ratesOf("site", chart, filter, String);
  const rows = bars.sort((a, b) => b.rate - a.rate).slice(0, MAX_SITES);
  const row = (bar) => barOf(bar, make("span.one-line", bar.place), make("span", rateName(bar.rate)));
  return figureOf("site", "Site", "detections/h", make("div.sites", ...rows.map(row)));
}

function scoreChart(counts, filter) {
  const highest = Math.max(...counts);
  const bars = counts.map((count, band) => {
    const changes = { min_score: band / BANDS, max_score: (band + 1) / BANDS };
    const chosen = filter.min_score === changes.min_score && filter.max_score === changes.max_score;
    const title = `${changes.min_score} to ${changes.max_score}: ${plural(count, "detection")}`;
    return { share: highest && count / highest, title, chosen, changes };
  });
  const ticks = [0, 0.5, 1].map((score) => [String(score), score]);
  return figureOf("score", "Score", "detections", columnsOf(bars, ticks, highest));
}

function drawCharts(element, { charts, places }, filter) {
  state.places = places;
  const days = [...new Set([places.day[0], places.day.at(-1)])].filter(Boolean).map((day, at) => [dayName(day), at]);
  const hours = [0, 6, 12, 18].map((hour) => [String(hour), (hour + 0.5) / 24]);
  element.replaceChildren(
    timeChart("hour", "Hour", charts.hour, filter, hourName, hours),
    timeChart("day", "Day", charts.day, filter, dayName, days),
    siteChart(charts.site, filter),
    scoreChart(charts.score, filter),
  );
}
