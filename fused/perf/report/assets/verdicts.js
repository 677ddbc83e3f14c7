// Compares two commits as fused/perf/unpaired does, from what picker_data.py prepared.

const median = (values) => {
  const sorted = Float64Array.from(values).sort();
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
};
const boundedExp = (logarithm) => Math.exp(Math.max(-700, Math.min(logarithm, 700)));
const direction = (rose, higherIsBetter) => (rose === higherIsBetter ? "faster" : "slower");

// One number, without decoding the rest.
function numberAt(packed, Type, index) {
  const [start, size] = [index * Type.BYTES_PER_ELEMENT, Type.BYTES_PER_ELEMENT];
  const bytes = atob(packed.slice(4 * Math.floor(start / 3), 4 * Math.ceil((start + size) / 3)));
  return new Type(Uint8Array.from({ length: size }, (_, i) => bytes.charCodeAt((start % 3) + i)).buffer)[0];
}

// Each case that a machine ran at a commit, by name.
function casesAt(machine, order) {
  const places = data.axes.map((axis) => axis.indexOf(order));
  const histories = data.histories.filter((history) => history.machine === machine && places[history.axis] >= 0);
  return new Map(
    histories.sort((a, b) => a.position - b.position).map((history) => {
      const at = places[history.axis];
      const [value, spread] = [numberAt(history.values, Float64Array, at), numberAt(history.spreads, Float32Array, at)];
      const [runs, last] = history.reruns[at] ?? [1, value];
      const measured = Number.isNaN(value) ? null : { value, spread: Number.isNaN(spread) ? null : spread };
      return [nameOf(history), { history, at, measured, runs, last, failed: history.failed.includes(at), version: history.versions?.[at] ?? -1 }];
    }),
  );
}

function exactRow(row, base, head) {
  const verdict = base === head ? "unchanged" : direction(head > base, row.higherIsBetter);
  const ratio = base > 0 && head > 0 ? { estimate: head / base } : null;
  return { ...row, verdict, base: { value: base, spread: null }, head: { value: head, spread: null }, ratio, exact: true };
}

// The finished row, unless the case has like values on both sides.
function unmatched(row, before, after) {
  if (after?.failed) return { ...row, verdict: "failed", note: "stored as failed" };
  if (!before || !after) return { ...row, verdict: before ? "removed" : "added" };
  if (before.failed) return { ...row, verdict: "skipped", note: "the base is stored as failed" };
  if (!row.base || !row.head) return { ...row, verdict: "skipped" };
  if (before.history.unit !== row.unit) return { ...row, base: null, note: `the base is in ${before.history.unit}, a different unit` };
  if (before.version >= 0 && after.version >= 0 && before.version !== after.version) {
    return { ...row, note: "the benchmark's own code changed, so the values are unlike" };
  }
  return null;
}

function verdictOf({ estimate, low, high }, higherIsBetter) {
  const { minEffect } = data.rules;
  if (low > 1 && estimate >= 1 + minEffect) return direction(true, higherIsBetter);
  if (high < 1 && estimate <= 1 - minEffect) return direction(false, higherIsBetter);
  return 1 - minEffect < low && high < 1 + minEffect ? "unchanged" : "inconclusive";
}

function judge({ row, before, after, controlShift }, z, shared, scatter) {
  const [{ rules }, { base, head }, { history }] = [data, row, after];
  if (history.isExact || [before, after].every(({ at }) => history.repeated.includes(at))) return exactRow(row, base.value, head.value);
  const shift = base.value > 0 && head.value > 0 ? Math.log(head.value) - Math.log(base.value) : null;
  if (base.spread === null || head.spread === null) {
    return { ...row, ratio: shift === null ? null : { estimate: boundedExp(shift) }, note: rules.oneSample };
  }
  if (shift === null) {
    const noise = Math.hypot(...[base, head].map((side) => Math.abs(side.value) * (side.spread + rules.assumedSpread)));
    const isClear = Math.abs(head.value - base.value) > z * noise;
    return isClear ? { ...row, verdict: direction(head.value > base.value, row.higherIsBetter) } : { ...row, note: rules.tooClose };
  }
  const between = history.between ?? rules.assumedSpread / Math.sqrt(Math.min(before.runs, after.runs));
  const half = z * Math.hypot(Math.max(between, scatter), Math.hypot(base.spread, head.spread) / 0.67 / 2);
  const machine = row.unit === "seconds" ? (controlShift ?? Math.max(-rules.mostShared, Math.min(shared, rules.mostShared))) : 0;
  const [estimate, low, high] = [shift, shift - half - Math.max(machine, 0), shift + half - Math.min(machine, 0)].map(boundedExp);
  const verdict = verdictOf({ estimate, low, high }, row.higherIsBetter);
  const why = controlShift && Math.abs(shift) > half ? `its control moved ${formatChange(boundedExp(controlShift))}` : rules.tooClose;
  return { ...row, verdict, ratio: { estimate, low, high }, note: verdict === "inconclusive" ? why : "" };
}

function memoryRows(row, before, after) {
  return after.history.memory.flatMap(([what, unit, packed]) => {
    const [base, head] = [before, after].map(({ at }) => numberAt(packed, Float64Array, at));
    return Math.abs(head - base) > 0 ? [exactRow({ ...row, name: `${row.name} ${what}`, unit, higherIsBetter: false }, base, head)] : [];
  });
}

// The rows that need no verdict, and then those that got one.
function compareOn(machine, baseOrder, headOrder, suffix) {
  const [old, current] = [casesAt(machine, baseOrder), casesAt(machine, headOrder)];
  const [settled, pairs, shifts] = [[], [], []];
  for (const [name, { history }] of new Map([...old, ...current])) {
    const [before, after] = [old.get(name), current.get(name)];
    if (history.unit === "seconds" && before?.last > 0 && after?.last > 0) shifts.push(Math.log(after.last) - Math.log(before.last));
    if (!history.isMeasured) continue;
    const { unit, higherIsBetter } = history;
    const row = { history, name: name + suffix, verdict: "inconclusive", base: before?.measured, head: after?.measured, unit, higherIsBetter };
    const finished = unmatched(row, before, after);
    settled.push(...(finished ? [finished] : memoryRows(row, before, after)));
    const [first, second] = [old, current].map((side) => side.get(history.control)?.measured?.value);
    if (!finished) pairs.push({ row, before, after, controlShift: first > 0 && second > 0 ? Math.log(second) - Math.log(first) : null });
  }
  const isEnough = shifts.length >= data.rules.enoughCases;
  const shared = isEnough ? median(shifts) : 0;
  const scatter = isEnough ? Math.min(1.48 * median(shifts.map((shift) => Math.abs(shift - shared))), data.rules.mostScatter) : 0;
  return [settled, pairs.map((pair) => judge(pair, data.rules.z[pairs.length], shared, scatter))];
}

function compareCommits(machines, base, head) {
  const parts = machines.map((machine) => compareOn(machine, base, head, machines.length > 1 ? ` on ${machine}` : ""));
  const differences = machines.toSorted().flatMap((machine) => {
    const [old, current] = [base, head].map((order) => new Map(data.circumstances[data.runs[machine][order]]));
    return [...old].filter(([key, value]) => current.has(key) && current.get(key) !== value).map(([key, value]) => `${key} ${value} → ${current.get(key)}`);
  });
  const notes = differences.length ? [`The sides also differ in ${[...new Set(differences)].join("; ")}.`] : [];
  return { rows: [0, 1].flatMap((i) => parts.flatMap((part) => part[i])), notes: [...notes, ...data.rules.loading] };
}
