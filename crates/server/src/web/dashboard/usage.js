// Usage over time: a chart with a column for each day, and a table of the totals.

import { cell, fill, make, note, orElse, sum, time } from "./page.js";

const DAY_MS = 86400e3;
/** How many series have a colour of their own. The rest share one. */
const COLOURS = 7;
const TIMES = ["gpu_seconds", "held_seconds", "waiting_seconds"];
const FIGURES = [...TIMES, "memory_gib_seconds"];

/** Returns the last `count` days in UTC, the oldest first. */
export const lastDays = (count) =>
  Array.from({ length: count }, (_, at) => new Date(Date.now() - (count - 1 - at) * DAY_MS).toISOString().slice(0, 10));

/** Splits a row of usage into the parts that belong to each tenant, server or GPU. */
function partsOf(row, grouping) {
  if (grouping !== "gpu") return [{ ...row, name: row[grouping] }];
  const parts = Object.entries(row.gpus ?? {}).map(([gpu, part]) => ({ ...part, day: row.day, name: `${row.server}/${gpu}` }));
  const rest = { day: row.day, name: `${row.server} (not recorded)` };
  for (const figure of FIGURES) rest[figure] = Math.max(0, row[figure] - sum(parts.map((part) => part[figure])));
  return rest.held_seconds > 0.01 ? [...parts, rest] : parts;
}

const swatch = (rank) => make("i", { className: `series-${Math.min(rank, COLOURS)}` });

function chart(days, series, measure) {
  const columns = days.map((day) => series.map(({ parts }) => sum(parts.filter((it) => it.day === day).map((it) => it[measure]))));
  const highest = Math.max(1, ...columns.map(sum));
  const plot = make("div", { className: "plot" }, ...columns.map((values, at) => {
    const pieces = values.flatMap((seconds, rank) => {
      const piece = Object.assign(swatch(rank), { title: `${days[at]} · ${series[rank].name} · ${time(seconds)}` });
      piece.style.height = `${(100 * seconds) / highest}%`;
      return seconds > 0 ? [piece] : [];
    });
    return make("div", { title: days[at] }, ...pieces);
  }));
  const labels = (className, texts) => make("div", { className }, ...texts.map((text) => make("span", {}, text)));
  const dates = [days[0], days[days.length >> 1], days.at(-1)];
  return [labels("scale faint", [time(highest), time(highest / 2), "0"]), plot, labels("axis faint", dates)];
}

export function showUsage({ usage, problems }, days, grouping, measure) {
  const byName = new Map();
  for (const part of usage.flatMap((row) => partsOf(row, grouping))) {
    if (!byName.has(part.name)) byName.set(part.name, []);
    byName.get(part.name).push(part);
  }
  const total = (parts, figure) => sum(parts.map((part) => part[figure]));
  const series = [...byName].map(([name, parts]) => ({ name, parts }));
  series.sort((a, b) => total(b.parts, measure) - total(a.parts, measure) || a.name.localeCompare(b.name));
  const row = (label, parts) => make("tr", {}, make("td", { className: "legend" }, ...label),
    ...TIMES.map((figure) => cell(time(total(parts, figure)), "number")),
    cell((total(parts, "memory_gib_seconds") / 3600).toFixed(2), "number"));
  const rows = series.map(({ name, parts }, rank) => row([swatch(rank), name], parts));
  if (series.length > 1) rows.push(row(["Total"], usage));
  fill("#chart", chart(days, series, measure));
  fill("#usage", [...orElse(rows, "None"), ...problems.map(note)]);
}
