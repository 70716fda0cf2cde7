"use strict";
// The file that a report saves and loads back: rows with the columns of verdict_table.py.
const RULE_WORDS = ["never here", "allowed here", "rule withdrawn"];

function verdictsToText(rows) {
  // The apostrophe keeps a name from being a formula in a spreadsheet.
  const quoted = (text) => `"${text.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
  const cell = (value = "") => (typeof value === "number" || value === "" ? value : quoted(value));
  const lines = rows.map((row) => data.columns.map((column) => cell(row[column])));
  return [data.columns, ...lines].map((line) => `${line.join(",")}\n`).join("");
}

function splitCells(text, separator) {
  const lines = [[]];
  const cell = new RegExp(`(?:"((?:[^"]|"")*)"|([^${separator}\\r\\n]*))(${separator}|\\r\\n|\\r|\\n|$)`, "gy");
  for (const [, quoted, bare, ending] of text.matchAll(cell)) {
    lines.at(-1).push((quoted?.replaceAll('""', '"') ?? bare).trim().replace(/^'(?=[=+\-@])/, ""));
    if (ending !== separator) lines.push([]);
  }
  return lines;
}

// Returns a row's time. One that a spreadsheet has rewritten counts as the earliest that it can mean.
function timeOf(cell, saved) {
  if (!cell) return saved;
  const exact = /\d:\d\d(\.\d+)?\s*(Z|[+-]\d\d:?\d\d)$/.test(cell) && Date.parse(cell);
  const [a, b, c, hour = 0, minute = 0, second = 0] = cell.match(/\d+/g)?.map(Number) ?? [];
  const clock = [/[ap]m/i.test(cell) ? (hour % 12) + 12 * /pm/i.test(cell) : hour, minute, second];
  const year = c < 100 ? 2000 + c : c;
  const days = a > 31 ? [[a, b - 1, c]] : [[year, a - 1, b], [year, b - 1, a]];
  const valid = days.filter(([number, month, day]) => number > 1971 && month < 12 && day < 32);
  const readings = valid.flatMap((day) => [Date.UTC(...day, ...clock), new Date(...day, ...clock).getTime()]);
  return new Date(exact || (readings.length ? Math.min(...readings) : Date.UTC(1971))).toISOString();
}

function verdictsFromText(text, file) {
  const saved = new Date(file.lastModified).toISOString();
  const checksum = [...text].reduce((sum, letter) => (31 * sum + letter.codePointAt(0)) % 36 ** 4, 0);
  const nameless = `${file.name} (${checksum.toString(36)})`;
  const WORDS = ["right", "wrong", "unsure", "cleared", ...RULE_WORDS];
  const [header, ...lines] = splitCells(text, text.match(/[,;\t]/)?.[0] ?? ",");
  const titles = header.map((title) => title.toLowerCase());
  const missing = ["file", "start_s", "end_s", "species_code", "verdict"].filter((name) => !titles.includes(name));
  if (missing.length) throw new Error(`This is no file of verdicts: it has no column ${missing.join(", ")}.`);
  const rows = lines.map((cells) => Object.fromEntries(titles.map((title, at) => [title, cells[at] ?? ""])));
  return rows
    .map((row) => Object.fromEntries(Object.entries(row).filter(([, cell]) => cell !== "NA")))
    .filter((row) => row.verdict && !(row.confirmed && row.verdict.toLowerCase() === "right"))
    .map((row) => {
      if (row.format_version > data.format_version) throw new Error("A newer fieldmark saved this file.");
      const verdict = row.verdict.toLowerCase();
      if (!WORDS.includes(verdict))
        throw new Error(`Nothing was loaded: "${row.verdict}" is not right, wrong or unsure.`);
      const signed = { who: row.who || nameless, when: timeOf(row.when, saved), saved };
      const loaded = { ...row, ...signed, verdict, format_version: data.format_version };
      for (const name of ["start_s", "end_s", "score", "step_s"]) {
        if (row[name]) loaded[name] = Number(row[name].replace(",", "."));
        if (Number.isNaN(loaded[name])) throw new Error(`Nothing was loaded: "${row[name]}" is not a number.`);
      }
      return loaded;
    });
}
