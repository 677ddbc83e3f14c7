// The address holds every choice, so that a link shows what its sender saw.
// q: the search. on: the machine filter. from, to: dates. base, head: commits. benchmark, machine: the open chart.

const chosen = (key) => new URLSearchParams(location.hash.slice(1)).get(key) ?? "";

// Only opening a chart is a new entry, so Back closes a chart and never reopens one.
function choose(choices, isNewEntry = false) {
  const query = new URLSearchParams(location.hash.slice(1));
  for (const [key, value] of Object.entries(choices)) query.set(key, value);
  const kept = new URLSearchParams([...query].filter(([, value]) => value));
  window.history[isNewEntry ? "pushState" : "replaceState"](null, "", `#${String(kept) || "/"}`);
}

// A commit without a date is in every range.
const isInRange = (date, from = chosen("from"), to = chosen("to")) => !date || (date >= from && (!to || date <= to));
const isOnMachine = (machine) => ["", machine].includes(chosen("on"));
