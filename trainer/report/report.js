"use strict";

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const DASHES = ["solid", "dot", "dash", "dashdot", "longdash"];
const showChange = document.getElementById("show-change");
const showAll = document.getElementById("show-all");
const filter = document.getElementById("filter");

// Plotly reads labels as a subset of HTML.
const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// One closed outline for each unbroken stretch, so that a gap in the band stays a gap.
function outline({ x, low, high }) {
  const stretches = [[]];
  x.forEach((_, i) => (low[i] === null || high[i] === null ? stretches.push([]) : stretches.at(-1).push(i)));
  const around = (top, bottom) =>
    stretches.flatMap((s) => [...s.map((i) => top[i]), ...s.map((i) => bottom[i]).reverse(), null]);
  return { x: around(x, x), y: around(high, low) };
}

function traces(curve, index) {
  const colour = css(`--c${curve.colour % 12}`);
  const shared = { name: asText(curve.name), legendgroup: String(index) };
  const line = {
    ...shared,
    x: curve.x,
    y: curve.y,
    mode: curve.x.length > 40 ? "lines" : "lines+markers",
    line: { color: colour, width: 2, dash: DASHES[(curve.dash ?? 0) % DASHES.length] },
    marker: { size: 5 },
    hoverlabel: { namelength: -1 },
    hovertemplate: "%{y:.5~g} at step %{x:,}",
  };
  if (!curve.low) return [line];
  const band = { mode: "none", fill: "toself", fillcolor: `${colour}20`, hoverinfo: "skip", showlegend: false };
  return [{ ...shared, ...outline(curve), ...band }, line];
}

function layout(curves) {
  const axis = { gridcolor: css("--rule"), zerolinecolor: "#9aa4b3", automargin: true };
  const broken = [...new Set(curves.flatMap((curve) => curve.nonFinite))].sort((a, b) => a - b);
  const warning = { yref: "paper", y: 1, showarrow: false, font: { color: css("--worse") }, xanchor: "right" };
  const mark = { type: "line", yref: "paper", y0: 0, y1: 1, line: { color: css("--worse"), width: 1, dash: "dot" } };
  const steps = curves.flatMap((curve) => curve.x);
  const wholeSteps = steps.every((step) => Math.abs(step - steps[0]) < 8) ? { dtick: 1 } : {};
  return {
    margin: { l: 10, r: 10, t: 10, b: 10 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: css("--soft") },
    xaxis: { ...axis, ...wholeSteps, showgrid: false, zeroline: false, title: { text: "step", standoff: 4, font: { size: 12 } } },
    yaxis: { ...axis, exponentformat: "e", minexponent: 6, ticklabelstandoff: 6 },
    showlegend: curves.length > 1,
    legend: { tracegroupgap: 0 },
    hovermode: "closest",
    shapes: broken.slice(0, 50).map((x) => ({ ...mark, x0: x, x1: x })),
    annotations: broken.slice(0, 1).map((x) => ({ ...warning, x, text: "non-finite" })),
  };
}

const chartData = new Map();

function draw(chart) {
  const data = chartData.get(chart);
  const curves = showChange?.checked && data.change ? data.change : data.curves;
  const shape = layout(curves);
  const above = { orientation: "h", x: 0, y: 1, yanchor: "bottom" };
  if (!chart.classList.contains("overlay")) Object.assign(shape.legend, above);
  if (chart.classList.contains("from-zero")) shape.yaxis.rangemode = "tozero";
  Plotly.react(chart, curves.flatMap(traces), shape, { displayModeBar: false, responsive: true });
}

// Charts are drawn as they come into view: there can be hundreds.
const undrawn = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      undrawn.unobserve(target);
      draw(target);
    }
  },
  { rootMargin: "1500px" },
);

for (const chart of document.querySelectorAll(".chart")) {
  chartData.set(chart, JSON.parse(chart.textContent));
  undrawn.observe(chart);
}

showChange?.addEventListener("change", () => {
  document.querySelectorAll("#sets .chart").forEach((chart) => undrawn.observe(chart));
});

function applyFilter() {
  const wanted = filter.value.toLowerCase();
  document.body.classList.toggle("show-all", showAll.checked || wanted !== "");
  for (const element of document.querySelectorAll("[data-set]")) {
    element.hidden = !element.dataset.set.toLowerCase().includes(wanted);
  }
}

filter?.addEventListener("input", applyFilter);
showAll?.addEventListener("change", applyFilter);
