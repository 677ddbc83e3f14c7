// The two commit pickers, and their table on the page and as Markdown. The layout is that of comparison/render.

const VERDICTS = ["slower", "failed", "faster", "inconclusive", "added", "removed", "skipped", "unchanged"];
const ROUTINE = ["unchanged", "skipped"];
const TONES = { faster: "better", slower: "worse", failed: "worse" };
const ROWS_AT_FIRST = 100;
const MOST_FOLDED_ROWS = 250;

const labelOf = (order) => data.commits[order][0];
const machinesWith = (...orders) => Object.keys(data.runs).filter((machine) => isOnMachine(machine) && orders.every((order) => order in data.runs[machine]));
const allOrders = Object.keys(data.commits).map(Number).sort((a, b) => b - a); // the newest first
const previousOf = (head, orders = allOrders) => orders.find((order) => order < head && machinesWith(order, head).length);

function orderOf(name) {
  const exact = allOrders.find((order) => labelOf(order) === name);
  return exact ?? allOrders.find((order) => name.length >= 4 && data.commits[order][3].startsWith(name));
}

const isChange = (row) => row.verdict === "slower" || row.verdict === "faster";
const wordOf = (row) => (row.unit !== "seconds" && isChange(row) ? TONES[row.verdict] : row.verdict);
const sizeOf = (row) => (!isChange(row) ? 0 : row.ratio ? Math.max(row.ratio.estimate, 1 / row.ratio.estimate) : Number.MAX_VALUE);
const valueCell = (side, unit) => ({ text: formatValue(side?.value, unit), aside: side?.spread == null ? "" : `±${fixed(100 * side.spread, 0).replaceAll(",", "")}%` });

function changeCell(row) {
  const tone = isChange(row) ? TONES[row.verdict] : "";
  if (row.base && row.head && (row.exact || !row.ratio)) {
    const difference = row.head.value - row.base.value;
    return { text: difference ? (difference > 0 ? "+" : "") + formatValue(difference, row.unit) : "0", aside: row.exact ? "exact" : "", tone };
  }
  if (!row.ratio) return { text: "" };
  const { estimate, low, high } = row.ratio;
  const widest = row.verdict === "inconclusive" ? 3 : 100;
  const bounds = low && (high > widest * low ? "rough" : `[${[low, high].map((end) => formatChange(end).slice(0, -1)).join(", ")}]`);
  return { text: formatChange(estimate), aside: bounds, tone };
}

function layOut({ rows, notes }, base, head) {
  rows.sort((a, b) => VERDICTS.indexOf(a.verdict) - VERDICTS.indexOf(b.verdict) || sizeOf(b) - sizeOf(a));
  const counts = new Map();
  for (const row of rows) counts.set(wordOf(row), (counts.get(wordOf(row)) ?? 0) + 1);
  const tally = (words) => words.filter((word) => counts.has(word)).map((word) => `${counts.get(word)} ${word}`).join(", ");
  const footnotes = [...new Set(rows.map((row) => row.note).filter(Boolean))];
  const cellsOf = (row) => [
    { text: row.name, history: row.history },
    valueCell(row.base, row.unit),
    valueCell(row.head, row.unit),
    changeCell(row),
    { text: wordOf(row), aside: row.note && `[${footnotes.indexOf(row.note) + 1}]`, tone: TONES[row.verdict] },
  ];
  const short = (label) => (label.length <= 14 ? label : `${label.slice(0, 6)}…${label.slice(-7)}`);
  const described = ([label, , , hash]) => (hash && !hash.startsWith(label) ? `${label} (${hash.slice(0, 8)})` : label);
  return {
    summary: tally([...counts.keys()]) || "no cases",
    heading: [base, head].map((order) => described(data.commits[order])).join(" → "),
    headers: ["case", short(labelOf(base)), short(labelOf(head)), "change", "verdict"],
    tables: [false, true]
      .map((isRoutine) => ({ folded: isRoutine && tally(ROUTINE), rows: rows.filter((row) => ROUTINE.includes(row.verdict) === isRoutine).map(cellsOf) }))
      .filter((table) => table.rows.length),
    footnotes: footnotes.map((note, i) => `[${i + 1}] ${note}`),
    notes: [...(rows.some((row) => row.ratio && !row.exact) ? [data.rules.method] : []), data.rules.separateRuns, ...notes],
  };
}

function toMarkdown({ summary, heading, headers, tables, footnotes, notes }) {
  const cell = ({ text, aside, tone }) => `${tone ? `**${escapeMarkdown(text)}**` : escapeMarkdown(text)} ${aside || ""}`.trim();
  const grid = (rows) => [headers.map(escapeMarkdown), [":--", "--:", "--:", "--:", ":--"], ...rows.map((row) => row.map(cell))].map((line) => `| ${line.join(" | ")} |`).join("\n");
  const table = ({ folded, rows }) => {
    const rest = rows.length > MOST_FOLDED_ROWS ? `\n\nand ${rows.length - MOST_FOLDED_ROWS} more` : "";
    return folded ? `<details>\n<summary>${folded}</summary>\n\n${grid(rows.slice(0, MOST_FOLDED_ROWS))}${rest}\n\n</details>` : grid(rows);
  };
  const small = notes.map((note) => `<sub>${escapeMarkdown(note)}</sub>`);
  return `${[`**${summary}**`, escapeMarkdown(heading), ...tables.map(table), ...footnotes.map(escapeMarkdown), ...small].join("\n\n")}\n`;
}

function tableElement({ folded, rows }, headers) {
  const cell = ({ text, aside, tone, history }) => {
    const shown = history ? element("a", { className: "linked", href: linkTo(history) }, ...breakable(text)) : element(tone ? "b" : "span", { className: tone ?? "" }, text);
    return element("td", {}, shown, aside ? element("span", { className: "faint" }, ` ${aside}`) : "");
  };
  const lines = (some) => some.map((row) => element("tr", {}, ...row.map(cell)));
  const body = element("tbody", {}, ...lines(rows.slice(0, ROWS_AT_FIRST)));
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...headers.map((header) => element("th", {}, header)))), body);
  const more = element("button", { className: "action", hidden: rows.length <= ROWS_AT_FIRST }, `Show all ${fixed(rows.length, 0)}`);
  more.onclick = () => {
    lines(rows.slice(ROWS_AT_FIRST)).forEach((line) => body.append(line));
    more.remove();
  };
  return element(folded ? "details" : "div", {}, folded ? element("summary", {}, folded) : "", table, more);
}

function fillPicker(id, orders, picked) {
  const listed = allOrders.filter((order) => order === picked || orders.has(order));
  const option = (order) => new Option(data.commits[order].slice(0, 3).filter(Boolean).join(" · ").slice(0, 90), labelOf(order), false, order === picked);
  byId(id).replaceChildren(...listed.map(option));
}

// Until the reader picks, the newest commit that can be compared, and the one before it.
function showComparison(has) {
  const [from, to] = [chosen("from"), chosen("to")];
  const orders = allOrders.filter((order) => isInRange(data.commits[order][1], from, to) && machinesWith(order).length);
  const head = orderOf(chosen("head")) ?? orders.find((order) => previousOf(order, orders) !== undefined);
  const base = orderOf(chosen("base")) ?? previousOf(head, orders) ?? orders.find((order) => order !== head);
  for (const [id, picked] of Object.entries({ base, head })) fillPicker(id, new Set(orders), picked);
  const gone = ["base", "head"].map(chosen).find((name) => name && orderOf(name) === undefined);
  const machines = machinesWith(base, head);
  const trouble =
    (gone && `These results have no commit ${gone}. Pick another.`) ||
    ([base, head].includes(undefined) && "No machine has results for two commits here.") ||
    (base === head && "These are the same commit. Pick two.") ||
    (!machines.length && `No machine${chosen("on") && " in the filter"} has results for both ${labelOf(base)} and ${labelOf(head)}.`);
  byId("sharing").hidden = Boolean(trouble);
  if (trouble) return byId("table").replaceChildren(element("p", {}, trouble));

  const { rows, notes } = compareCommits(machines, base, head);
  const found = rows.filter((row) => has(row.history.text));
  const isNarrowed = found.length && found.length < rows.length;
  if (isNarrowed) notes.push(`Only the ${found.length} of ${rows.length} cases that match the search are shown.`);
  const layout = layOut({ rows: isNarrowed ? found : rows, notes }, base, head);
  byId("table").replaceChildren(
    element("h3", {}, layout.summary),
    ...layout.tables.map((table) => tableElement(table, layout.headers)),
    ...layout.footnotes.map((note) => element("p", {}, ...prose(note))),
    ...layout.notes.map((note) => element("small", {}, ...prose(note))),
  );
  byId("markdown").value = toMarkdown(layout);
  byId("copy").textContent = "Copy as Markdown";
  const hashes = [base, head].map((order) => data.commits[order][3].slice(0, 10));
  byId("paired").hidden = hashes[0] === hashes[1] || !hashes.every((hash) => /^[0-9a-f]{7,}$/.test(hash));
  byId("paired").lastElementChild.textContent = `fused compare ${hashes.join(" ")}`;
}

// The clipboard's own interface is missing from a page that is served over plain HTTP.
byId("copy").addEventListener("click", () => {
  byId("markdown").hidden = false;
  byId("markdown").select();
  byId("markdown").hidden = document.execCommand("copy");
  byId("copy").textContent = byId("markdown").hidden ? "Copied" : "Copy it from the box";
});
