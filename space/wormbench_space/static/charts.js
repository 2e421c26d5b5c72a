// Render each `Chart` with Plotly, which is large and so loads when the first chart is in view.

import { createElement } from "./requests.js";

const COLORS = ["#2b7bd6", "#d9690a", "#2ca05a", "#9467bd"];
const GREY = "#8a929c";
const MAX_LABELED_POINTS = 20;
const LABEL_GAP = 7; // pixels between a point's center and its label

// The visible x range of the chart that has a range slider. It is kept when that chart is replaced.
let sliderRange;
let plotlyPromise;

function loadPlotly() {
  const src = new URL("plotly.js", import.meta.url);
  plotlyPromise ??= new Promise((onload, onerror) => {
    document.head.append(createElement("script", { src, onload, onerror }));
  });
  return plotlyPromise;
}

// Plotly interprets some HTML tags in text.
const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const isCategorical = (series) => typeof series.y[0] === "string";

function buildTrace(series, index) {
  const color = series.muted ? GREY : COLORS[index % COLORS.length];
  const trace = { name: escapeHtml(series.name), x: series.x, y: series.y };
  if (isCategorical(series)) {
    const stripPlot = { type: "box", orientation: "h", boxpoints: "all", pointpos: 0, jitter: 0.9 };
    const hiddenBox = { fillcolor: "#0000", line: { width: 0 }, hoveron: "points", showlegend: false };
    return { ...trace, ...stripPlot, ...hiddenBox, y: series.y.map(escapeHtml), marker: { color, size: 4 } };
  }
  if (series.line) return { ...trace, mode: "lines", line: { color, width: 1.5 } };
  const hasLabels = series.labels.length > 0;
  return {
    ...trace,
    mode: hasLabels && series.labels.length <= MAX_LABELED_POINTS ? "markers+text" : "markers",
    marker: { color, size: hasLabels ? 9 : 5 },
    hovertext: series.labels.map(escapeHtml),
    text: series.labels.map((label) => escapeHtml(label.split(" (")[0])),
    textposition: "middle center",
    cliponaxis: false,
  };
}

function buildLayout(chart) {
  const buildAxis = (title) => ({ title: { text: escapeHtml(title) }, automargin: true, gridcolor: "#8883", zeroline: false });
  return {
    font: { family: "system-ui, sans-serif", size: 13 },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    margin: { l: 10, r: 30, t: 30, b: 10 },
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    showlegend: true,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a touch scrolls the page
    xaxis: {
      ...buildAxis(chart.x),
      ...(chart.log_x && { type: "log", dtick: 1 }),
      ...(chart.x_range && { range: sliderRange ?? chart.x_range, rangeslider: { visible: true } }),
    },
    yaxis: { ...buildAxis(chart.y), ...(isCategorical(chart.series[0]) && { autorange: "reversed" }) },
    shapes: Object.values(chart.marks).map((x) => (
      { type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", line: { color: GREY, width: 2 } })),
    annotations: Object.entries(chart.marks).map(([name, x]) => (
      { text: escapeHtml(name), x, y: 1, yref: "paper", yanchor: "bottom", showarrow: false })),
  };
}

const getBounds = (element) => element.getBoundingClientRect();
const intersects = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;

// Move each point's label to the first free side of the point, or hide it if there is none.
function positionLabels(element) {
  const chartBounds = getBounds(element);
  const obstacles = [...element.querySelectorAll(".cartesianlayer :is(.point, .xtick, .ytick), .infolayer text")].map(getBounds);
  for (const label of element.querySelectorAll(".textpoint text")) {
    const { width, height } = getBounds(label);
    const dx = width / 2 + LABEL_GAP;
    const dy = height / 2 + LABEL_GAP;
    const offsets = [[0, -dy], [dx, 0], [0, dy], [-dx, 0], [dx, -dy], [-dx, -dy], [dx, dy], [-dx, dy]];
    const isPlaced = offsets.some(([x, y]) => {
      label.style.translate = `${x}px ${y}px`;
      const bounds = getBounds(label);
      const isInside = bounds.left >= chartBounds.left && bounds.right <= chartBounds.right;
      return isInside && !obstacles.some((obstacle) => intersects(bounds, obstacle));
    });
    label.style.visibility = isPlaced ? "visible" : "hidden";
    if (isPlaced) obstacles.push(getBounds(label));
  }
}

async function renderChart(element) {
  try {
    await loadPlotly();
  } catch {
    plotlyPromise = undefined;
    element.textContent = "The chart could not be loaded. Check your connection, and reload the page.";
    return;
  }
  const chart = JSON.parse(element.dataset.chart);
  await Plotly.newPlot(element, chart.series.map(buildTrace), buildLayout(chart), { responsive: true, displayModeBar: false });
  positionLabels(element);
  element.on("plotly_afterplot", () => positionLabels(element));
  if (chart.x_range) element.on("plotly_relayout", () => (sliderRange = [...element.layout.xaxis.range]));
}

const observer = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    observer.unobserve(target);
    renderChart(target);
  }
}, { rootMargin: "200px" });

export function observeCharts(root) {
  for (const element of root.querySelectorAll(".chart")) observer.observe(element);
}
