// For a page of cards: draws the chart that each `.chart` names, once it is near the screen.

const charts = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      charts.unobserve(target);
      const history = data.histories[target.dataset.history];
      drawChart(target, history, { isNet: Boolean(history.net), marked: target.dataset.commit });
    }
  },
  { rootMargin: "400px" },
);
// Until then, only a part of plotly's script has been read.
addEventListener("DOMContentLoaded", () => all(".chart").forEach((chart) => charts.observe(chart)));
