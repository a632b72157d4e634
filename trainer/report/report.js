"use strict";

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const DASHES = ["solid", "dot", "dash", "dashdot", "longdash"];
const showChange = document.getElementById("show-change");
const showAll = document.getElementById("show-all");
const filter = document.getElementById("filter");
const MARKS = JSON.parse(document.getElementById("marks").textContent);
const BUDGET_DASHES = ["5px,4px", "2px,3px", "10px,4px"];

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
  const colour = css(curve.colour === undefined ? "--ink" : `--c${curve.colour % 12}`);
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
  if (curve.stairs) {
    // A value with no neighbour has no line, so it needs a marker.
    const alone = (i) => (curve.y[i - 1] ?? null) === null && (curve.y[i + 1] ?? null) === null;
    line.mode = curve.y.some((y, i) => y !== null && alone(i)) ? "lines+markers" : "lines";
    line.line.shape = "hv";
    line.cliponaxis = false;
    if (!curve.budget) line.hovertemplate = "%{y:.1%} after step %{x:,}";
  }
  if (curve.budget) Object.assign(line.line, { width: 1.5, dash: BUDGET_DASHES[curve.dash % BUDGET_DASHES.length] });
  const lines = curve.skipped?.length ? [line, { ...shared, ...crosses(curve.skipped, colour) }] : [line];
  if (!curve.low) return lines;
  const band = { mode: "none", fill: "toself", fillcolor: `${colour}20`, hoverinfo: "skip", showlegend: false };
  return [{ ...shared, ...outline(curve), ...band }, ...lines];
}

// Skipped updates go along the top on an axis of their own, since their values may be NaN.
function crosses(skipped, colour) {
  return {
    x: skipped.map(([step]) => step),
    y: skipped.map(() => 0.96),
    customdata: skipped.map(([, count]) => count),
    yaxis: "y2",
    mode: "markers",
    marker: { symbol: "x-thin", size: 7, line: { color: colour, width: 2 } },
    showlegend: false,
    hovertemplate: "%{customdata:,} skipped by step %{x:,}",
  };
}

// Labels run along their lines, so that marks that are close together stay readable.
function markLabel({ step, labels }, room) {
  const short = (label) => ([...label].length > room ? `${[...label].slice(0, room - 1).join("")}…` : label);
  return {
    x: step,
    yref: "paper",
    y: 1,
    xanchor: "left",
    yanchor: "top",
    textangle: -90,
    align: "right",
    showarrow: false,
    font: { size: 10.5 },
    text: MARKS.length > 12 ? "◂" : labels.map((label) => asText(short(label))).join("<br>"),
    hovertext: [`After step ${step.toLocaleString("en")}`, ...labels.map(asText)].join("<br>"),
  };
}

function layout(curves, height) {
  const axis = { gridcolor: css("--rule"), zerolinecolor: "#9aa4b3", automargin: true };
  const broken = [...new Set(curves.flatMap((curve) => curve.nonFinite))].sort((a, b) => a - b);
  const warning = { yref: "paper", y: 1, showarrow: false, font: { color: css("--worse") }, xanchor: "right" };
  const mark = { type: "line", yref: "paper", y0: 0, y1: 1, line: { color: css("--worse"), width: 1, dash: "dot" } };
  const began = { ...mark, layer: "below", line: { color: "#9aa4b3", width: 1 } };
  const steps = [...curves.flatMap((curve) => curve.x), ...MARKS.map(({ step }) => step)];
  const wholeSteps = steps.every((step) => Math.abs(step - steps[0]) < 8) ? { dtick: 1 } : {};
  return {
    margin: { l: 10, r: 10, t: 10, b: 10 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: css("--soft") },
    xaxis: { ...axis, ...wholeSteps, showgrid: false, zeroline: false, title: { text: "step", standoff: 4, font: { size: 12 } } },
    yaxis: { ...axis, exponentformat: "e", minexponent: 6, ticklabelstandoff: 6 },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    showlegend: curves.length > 1 || curves.some((curve) => curve.stairs),
    legend: { tracegroupgap: 0 },
    hovermode: "closest",
    shapes: [
      ...broken.slice(0, 50).map((x) => ({ ...mark, x0: x, x1: x })),
      ...MARKS.map(({ step }) => ({ ...began, x0: step, x1: step })),
    ],
    annotations: [
      ...broken.slice(0, 1).map((x) => ({ ...warning, x, text: "non-finite" })),
      ...MARKS.map((mark) => markLabel(mark, height > 250 ? 36 : 24)),
    ],
  };
}

const chartData = new Map();

function draw(chart) {
  const data = chartData.get(chart);
  const curves = showChange?.checked && data.change ? data.change : data.curves;
  const shape = layout(curves, chart.clientHeight);
  const above = { orientation: "h", x: 0, y: 1, yanchor: "bottom" };
  if (!chart.classList.contains("overlay")) Object.assign(shape.legend, above);
  if (chart.classList.contains("from-zero")) shape.yaxis.rangemode = "tozero";
  if (chart.closest("#budgets")) {
    // These charts are read against each other, so they share one range of steps.
    const all = [...document.querySelectorAll("#budgets .chart")].flatMap((other) => chartData.get(other).curves);
    const last = all.reduce((most, curve) => Math.max(most, curve.x.at(-1)), 1);
    shape.xaxis.range = [-0.02 * last, 1.03 * last];
  }
  if (chart.classList.contains("shares")) {
    // The room below zero keeps a resting source's line from being cut in half.
    const top = curves.reduce((most, curve) => curve.y.reduce((a, b) => Math.max(a, b), most), 0.01);
    Object.assign(shape.yaxis, { tickformat: ".1~%", range: [-0.04 * top, 1.08 * top] });
  }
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
