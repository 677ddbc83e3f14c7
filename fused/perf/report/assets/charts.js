"use strict";
// Draws histories: small on a canvas, and large with plotly. The numbers and words come from page.py.

const data = JSON.parse(document.getElementById("data").textContent);

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const colourOf = (change) => colour(change.kind === "elsewhere" ? "muted" : change.kind);
const commitsOf = (history) => data.axes[history.axis].map((order) => data.commits[order]);

function valuesOf(history, isNet = false) {
  const bytes = Uint8Array.from(atob((isNet && history.net) || history.values), (char) => char.charCodeAt(0));
  return Array.from(new Float32Array(bytes.buffer));
}

function drawSpark(holder, history) {
  const [width, height, scale] = [holder.clientWidth, holder.clientHeight, devicePixelRatio * 2];
  const canvas = Object.assign(document.createElement("canvas"), { width: width * scale, height: height * scale });
  holder.replaceChildren(canvas);
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);

  // The frame fits the levels and the bulk of the points, so that an outlier cannot flatten a step.
  const values = valuesOf(history, true);
  const sorted = values.filter(Number.isFinite).sort((a, b) => a - b);
  const trim = Math.floor(sorted.length / 12);
  const kept = [sorted[trim], sorted.at(-1 - trim), sorted.length && values.findLast(Number.isFinite), ...history.line.map(([, level]) => level)];
  const [low, high] = [Math.min(...kept), Math.max(...kept)];
  const span = Math.max(high - low, Math.abs(high) * 0.05) || 1;
  const x = (i) => 4 + ((i + 0.5) / values.length) * (width - 8);
  const y = (value) => height / 2 - ((value - (low + high) / 2) / span) * (height - 10);
  const dot = (i, value, radius) => {
    pen.beginPath();
    pen.arc(x(i), y(value), radius, 0, 2 * Math.PI);
    pen.fill();
  };

  pen.fillStyle = colour("dot");
  pen.globalAlpha = 0.7;
  values.forEach((value, i) => dot(i, value, values.length > 120 ? 0.8 : 1.4));
  pen.globalAlpha = 1;
  pen.strokeStyle = colour("ink");
  pen.beginPath();
  for (const [place, level] of values.length > 1 ? history.line : []) pen.lineTo(x(place), y(level));
  pen.stroke();
  for (const change of history.changes) {
    pen.fillStyle = colourOf(change);
    dot(change.at - 0.5, change.after, 3);
  }
}

// Plotly reads some HTML and templates in its labels.
const asLabel = (text) => text.replace(/[&<>%$]/g, (char) => `&#${char.charCodeAt(0)};`);
const hover = (first, ...rest) => [`<b>${asLabel(first)}</b>`, ...rest.filter(Boolean).map((line) => asLabel(line.slice(0, 110)))].join("<br>");
const aboutCommit = ([label, date, subject]) => [date ? `${label} · ${date}` : label, subject];

function pointsTrace(name, values, commits, symbol, tone) {
  return {
    name,
    y: values,
    mode: "markers",
    marker: { color: colour(tone), size: values.length > 80 ? 5 : 7, opacity: 0.8 },
    hovertext: values.map((value, i) => hover(`${Number(value.toPrecision(4))} ${symbol}`, ...aboutCommit(commits[i]))),
    hoverinfo: "text",
  };
}

function controlValues(history, control) {
  const values = valuesOf(control);
  const byOrder = new Map(data.axes[control.axis].map((order, i) => [order, values[i]]));
  return data.axes[history.axis].map((order) => (byOrder.get(order) * control.divisor) / history.divisor);
}

function drawChart(holder, history, control, isNet) {
  if (!window.Plotly) {
    const code = document.getElementById("plotly").textContent;
    document.head.append(Object.assign(document.createElement("script"), { textContent: code }));
  }
  const [values, commits] = [valuesOf(history, isNet), commitsOf(history)];
  const finite = values.filter(Number.isFinite).sort((a, b) => a - b);
  const { changes, line, failed, symbol } = history;
  const traces = [
    control && !isNet && pointsTrace("control", controlValues(history, control), commits, symbol, "control"),
    pointsTrace(isNet ? `net of ${history.netOf}` : "measured", values, commits, symbol, "dot"),
    {
      name: history.net && !isNet ? `level, net of ${history.netOf}` : "level",
      x: line.map(([place]) => place),
      y: line.map(([, level]) => level),
      mode: "lines",
      line: { color: colour("ink"), width: 1.5 },
      hoverinfo: "skip",
    },
    failed.length && {
      name: "failed",
      x: failed,
      y: failed.map(() => finite[0] ?? 0),
      mode: "markers",
      marker: { symbol: "x-thin", line: { color: colour("worse"), width: 1.5 } },
      hovertext: failed.map((i) => hover("failed", ...aboutCommit(commits[i]))),
      hoverinfo: "text",
    },
    changes.length && {
      x: changes.map((change) => change.at - 0.5),
      y: changes.map((change) => change.after),
      mode: "markers+text",
      marker: {
        color: changes.map(colourOf),
        symbol: changes.map((change) => ({ worse: "diamond", better: "circle", elsewhere: "square" })[change.kind]),
        size: 12,
        opacity: 1,
        line: { color: colour("card"), width: 1.5 },
      },
      text: changes.map((change) => asLabel(change.confirmed ? `${change.size} confirmed` : change.size)),
      textposition: changes.map((change) => (change.size.startsWith("-") ? "bottom left" : "top left")),
      textfont: { color: changes.map(colourOf), weight: 700, size: 13, shadow: `0 0 3px ${colour("card")}, 0 0 3px ${colour("card")}` },
      hovertext: changes.map((change) => hover(...change.lines, ...aboutCommit(commits[change.at]))),
      hoverinfo: "text",
      cliponaxis: false,
      showlegend: false,
    },
  ];
  const count = Math.max(2, Math.floor(holder.clientWidth / 150));
  const stride = Math.ceil(commits.length / count);
  const ticks = commits.map((_, i) => i).filter((i) => (commits.length - 1 - i) % stride === 0);
  const isWide = finite[0] > 0 && finite.at(-1) > 20 * finite[0];
  const layout = {
    template: data.template,
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    font: { color: colour("ink") },
    modebar: { bgcolor: colour("card"), color: colour("dot"), activecolor: colour("ink") },
    margin: { t: 36, b: 44 },
    legend: { x: 0, xanchor: "left" },
    xaxis: {
      tickvals: ticks,
      ticktext: ticks.map((i) => `${asLabel(commits[i][0].slice(0, 18))}<br>${commits[i][1]}`),
      showgrid: false,
      showline: true,
      ticks: "outside",
    },
    yaxis: { ticksuffix: asLabel(` ${symbol}`), gridcolor: colour("line"), exponentformat: "none", ...(isWide && { type: "log", dtick: "D2", minorloglabels: "complete" }) },
  };
  const modeBarButtons = [["toImage", "zoom2d", "pan2d", "resetScale2d"]];
  return Plotly.newPlot(holder, traces.filter(Boolean), layout, { responsive: true, displaylogo: false, modeBarButtons });
}
