// Search, the list of benchmarks, and each benchmark's own view. Users' text only ever becomes text nodes.

const PAGE_SIZE = 50;
const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const nameOf = (history) => history.name.join("");
const linkTo = (history) => `#${new URLSearchParams({ benchmark: nameOf(history), machine: history.machine })}`;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const byName = new Map();
for (const history of data.histories) {
  byName.set(nameOf(history), [...(byName.get(nameOf(history)) ?? []), history]);
  history.text = `${nameOf(history)} ${history.machine}`.toLowerCase();
}

function historyAt(hash) {
  const query = new URLSearchParams(hash.slice(1));
  const machines = byName.get(query.get("benchmark")) ?? [];
  return machines.find((history) => history.machine === query.get("machine")) ?? machines[0];
}

const sparks = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      sparks.unobserve(target);
      drawSpark(target, historyAt(target.hash));
    }
  },
  { rootMargin: "400px" },
);

// The list

let matches = [];

function listRow(history) {
  const [modules, rest] = history.name;
  const href = linkTo(history);
  const spark = element("a", { className: "spark", href, tabIndex: -1, ariaHidden: "true" });
  sparks.observe(spark);
  const where = [history.machine, modules.replace(/[.:]+$/, "")].filter(Boolean).join(" · ");
  const steps = history.changes.length;
  const note = history.regressed ? element("b", { className: "worse" }, "regressed") : steps ? `${steps} step${steps > 1 ? "s" : ""}` : "";
  return element(
    "div",
    { className: "row" },
    element("div", { className: "name" }, element("a", { className: "case", href, title: nameOf(history) }, rest), element("small", {}, where)),
    element("div", { className: "number" }, history.overall, element("small", {}, note)),
    element("div", { className: "number levels" }, history.latest),
    spark,
  );
}

function showMore() {
  const shown = all(".row", byId("list")).length;
  byId("list").append(...matches.slice(shown, 2 * shown + PAGE_SIZE).map(listRow));
  byId("more").hidden = 2 * shown + PAGE_SIZE >= matches.length;
}

// Search: every word must be in the row, or in its card's commit.

const startedOpen = new Set(all("main details[open]"));

function filterFindings(has, isSearching) {
  for (const card of all("article.card")) {
    const rows = all(".row", card);
    for (const row of rows) row.hidden = !has(`${card.dataset.search} ${row.dataset.search}`.toLowerCase());
    card.hidden = rows.every((row) => row.hidden);
  }
  for (const fold of all("main details")) {
    fold.hidden = isSearching && !fold.querySelector(".row:not([hidden])");
    fold.open = isSearching || startedOpen.has(fold);
  }
}

function refreshList() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const has = (text) => words.every((word) => text.includes(word));
  const sign = { name: 0, worse: -1, better: 1 }[byId("sort").value];
  const names = new Intl.Collator("en", { numeric: true });
  matches = data.histories.filter((history) => has(history.text));
  matches.sort((a, b) => sign * (a.badness - b.badness) || names.compare(a.text, b.text));
  const total = data.histories.length.toLocaleString("en");
  byId("matches").textContent = words.length ? `${matches.length.toLocaleString("en")} of ${total}` : total;
  byId("list").replaceChildren(matches.length ? "" : element("p", { className: "note" }, "No benchmark's name or machine matches."));
  showMore();
  return [has, words.length > 0];
}

// One benchmark

function stepRow(change, commits) {
  const [where, subject] = aboutCommit(commits[change.at]);
  const [interval, levels, detail] = change.lines;
  return element(
    "div",
    { className: "row" },
    element("b", { className: change.kind }, change.size),
    element("div", {}, element("span", { className: "hash" }, where), element("small", {}, [subject, change.range].filter(Boolean).join(" · "))),
    element("div", {}, levels, element("small", {}, [interval, detail, change.status].filter(Boolean).join(" · "))),
  );
}

function showDetail(history) {
  byId("detail-modules").textContent = history.name[0].replace(/[.:]+$/, "");
  byId("detail-name").textContent = history.name[1];
  const tab = (other) => element("a", { href: linkTo(other), ariaCurrent: other === history ? "true" : null }, other.machine);
  byId("machines").replaceChildren(...byName.get(nameOf(history)).map(tab));
  const commits = commitsOf(history);
  const steps = history.changes.map((change) => stepRow(change, commits));
  byId("steps").replaceChildren(...steps, element("small", {}, `${steps.length ? "" : "No step found. "}This history ${history.sensitivity}.`));
  if (!byId("detail").open) byId("detail").showModal();
  showView(history, Boolean(history.net));
}

function showView(history, isNet) {
  const button = (title, net) => element("button", { ariaPressed: String(net === isNet), onclick: () => showView(history, net) }, title);
  byId("views").replaceChildren(...(history.net ? [button(`Net of ${history.netOf}`, true), button("As measured", false)] : []));
  const control = byName.get(history.control)?.find((other) => other.machine === history.machine);
  // After a paint, so that the words show while plotly starts.
  requestAnimationFrame(() => setTimeout(drawChart, 0, byId("chart"), history, control, isNet));
}

function route() {
  const history = historyAt(location.hash);
  if (history) return showDetail(history);
  byId("detail").close();
  const missing = new URLSearchParams(location.hash.slice(1)).get("benchmark");
  if (missing) {
    byId("search").value = missing;
    filterFindings(...refreshList());
  }
  const section = byId(location.hash.slice(1));
  if (section?.matches("details")) section.open = true;
}

byId("search").addEventListener("input", () => {
  filterFindings(...refreshList());
  scrollTo(0, Math.min(scrollY, document.querySelector(".masthead").offsetHeight));
});
byId("sort").addEventListener("change", refreshList);
byId("more").addEventListener("click", showMore);
byId("close").addEventListener("click", () => byId("detail").close());
byId("detail").addEventListener("click", (event) => event.target === byId("detail") && byId("detail").close());
byId("detail").addEventListener("close", () => {
  // An empty fragment would scroll to the top.
  if (!byId("detail").open && historyAt(location.hash)) location.hash = "/";
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== byId("search") && !byId("detail").open) {
    event.preventDefault();
    byId("search").focus();
  }
});
addEventListener("hashchange", route);
addEventListener("DOMContentLoaded", route);

all(".spark").forEach((spark) => sparks.observe(spark));
refreshList();
