"use strict";
// The file that a report saves and loads back: rows with the columns of verdict_table.py.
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

function verdictsFromText(text) {
  const WORDS = ["right", "wrong", "unsure", "cleared", "never here", "allowed here"];
  const [header, ...lines] = splitCells(text, text.match(/[,;\t]/)?.[0] ?? ",");
  const titles = header.map((title) => title.toLowerCase());
  const missing = ["file", "start_s", "end_s", "species_code", "verdict"].filter((name) => !titles.includes(name));
  if (missing.length) throw new Error(`This is no file of verdicts: it has no column ${missing.join(", ")}.`);
  const rows = lines.map((cells) => Object.fromEntries(titles.map((title, at) => [title, cells[at] ?? ""])));
  return rows
    .filter((row) => row.verdict)
    .map((row) => {
      if (row.format_version > data.format_version) throw new Error("A newer fieldmark saved this file.");
      const verdict = row.verdict.toLowerCase();
      if (!WORDS.includes(verdict))
        throw new Error(`Nothing was loaded: "${row.verdict}" is not right, wrong or unsure.`);
      const loaded = { ...row, verdict, format_version: data.format_version };
      for (const name of ["start_s", "end_s", "score"]) {
        if (row[name]) loaded[name] = Number(row[name].replace(",", "."));
        if (Number.isNaN(loaded[name])) throw new Error(`Nothing was loaded: "${row[name]}" is not a number.`);
      }
      return loaded;
    });
}
