// Draws a list of plotly figures, and tells the kernel of each click on a point.

// Plotly is 5 MB, so the kernel sends it only to a page that lacks it.
function loadPlotly(model) {
  if (window.Plotly) return Promise.resolve();
  return new Promise((resolve) => {
    model.on("msg:custom", ({ script }) => {
      if (!window.Plotly) new Function("define", script)();
      resolve();
    });
    model.send({ wants: "plotly" });
  });
}

async function render({ model, el }) {
  await loadPlotly(model);
  const drawn = [];
  const draw = () => {
    const figures = model.get("figures");
    while (el.children.length > figures.length) {
      window.Plotly.purge(el.lastChild);
      el.lastChild.remove();
      drawn.pop();
    }
    figures.forEach(async (text, figure) => {
      if (drawn[figure] === text) return;
      drawn[figure] = text;
      const holder = el.children[figure] ?? el.appendChild(document.createElement("div"));
      const { data, layout } = JSON.parse(text);
      holder.style.height = `${layout.height}px`;
      await window.Plotly.react(holder, data, layout, { displaylogo: false });
      holder.removeAllListeners("plotly_click");
      holder.on("plotly_click", ({ points: [{ x, y }], event }) => model.send({ figure, x, y, shift: event.shiftKey }));
    });
  };
  const resizing = new ResizeObserver(() => [...el.children].forEach((holder) => holder.offsetWidth && holder.layout && window.Plotly.Plots.resize(holder)));
  resizing.observe(el);
  model.on("change:figures", draw);
  draw();
  return () => resizing.disconnect();
}

export default { render };
