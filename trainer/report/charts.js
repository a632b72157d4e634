// Draws the charts: as they come into view, again when their width or the view changes, and for print.
"use strict";

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
// Lengths of dashes and gaps, in pixels.
const DASHES = [[], [3, 3], [9, 9], [9, 3, 3, 3], [15, 6]];
const BUDGET_DASHES = [[5, 4], [2, 3], [10, 4]];
const MARKS = JSON.parse(document.getElementById("marks").textContent);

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

const colourOf = (curve) => css(curve.members ? "--crowd" : curve.colour === undefined ? "--ink" : `--c${curve.colour % 12}`);

function dashesOf(curve) {
  const patterns = curve.budget ? BUDGET_DASHES : DASHES;
  return patterns[(curve.dash ?? 0) % patterns.length];
}

// Plotly never wraps a label, so a long name would run off the chart.
const wrapped = (name) => (name.match(/.{1,28}/gsu) ?? []).map(asText).join("<br>");

const hover = (value, name = "%{meta}") => `${name}<br>${value}<extra></extra>`;

function traces(curve, index) {
  const colour = colourOf(curve);
  const shared = { name: asText(curve.name), legendgroup: String(index) };
  const line = {
    ...shared,
    x: curve.x,
    y: curve.y,
    mode: curve.x.length > 40 ? "lines" : "lines+markers",
    line: { color: colour, width: curve.budget ? 1.5 : 2, dash: dashesOf(curve).map((n) => `${n}px`).join() || "solid" },
    marker: { size: 5 },
    meta: wrapped(curve.name),
    hovertemplate: hover("%{y:.5~g} at step %{x:,}"),
  };
  if (curve.members) {
    const hovertemplate = hover("%{y:.5~g} at step %{x:,}", "%{text}");
    const thin = { line: { color: colour, width: 1 }, marker: { size: 3 }, zorder: -1 };
    return [{ ...line, ...thin, text: curve.members.map(wrapped), hovertemplate }];
  }
  if (curve.stairs) {
    // A value with no neighbour has no line, so it needs a marker.
    const alone = (i) => (curve.y[i - 1] ?? null) === null && (curve.y[i + 1] ?? null) === null;
    line.mode = curve.y.some((y, i) => y !== null && alone(i)) ? "lines+markers" : "lines";
    line.line.shape = "hv";
    line.cliponaxis = false;
    if (!curve.budget) line.hovertemplate = hover("%{y:.1%} after step %{x:,}");
  }
  const lines = curve.skipped?.length ? [line, { ...shared, ...crosses(curve, colour) }] : [line];
  if (!curve.low) return lines;
  const band = { mode: "none", fill: "toself", fillcolor: `${colour}20`, hoverinfo: "skip" };
  return [{ ...shared, ...outline(curve), ...band }, ...lines];
}

// Skipped updates go along the top on an axis of their own, since their values may be NaN.
function crosses({ name, skipped }, colour) {
  return {
    x: skipped.map(([step]) => step),
    y: skipped.map(() => 0.96),
    customdata: skipped.map(([, count]) => count),
    yaxis: "y2",
    mode: "markers",
    marker: { symbol: "x-thin", size: 7, line: { color: colour, width: 2 } },
    meta: wrapped(name),
    hovertemplate: hover("%{customdata:,} skipped by step %{x:,}"),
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

function layout(curves, width, height) {
  const axis = { gridcolor: css("--rule"), zerolinecolor: "#9aa4b3", automargin: true };
  const broken = [...new Set(curves.flatMap((curve) => curve.nonFinite))].sort((a, b) => a - b);
  const warning = { yref: "paper", y: 1, showarrow: false, font: { color: css("--worse") }, xanchor: "right" };
  const mark = { type: "line", yref: "paper", y0: 0, y1: 1, line: { color: css("--worse"), width: 1, dash: "dot" } };
  const began = { ...mark, layer: "below", line: { color: "#9aa4b3", width: 1 } };
  const steps = [...curves.flatMap((curve) => curve.x), ...MARKS.map(({ step }) => step)];
  const wholeSteps = steps.every((step) => Math.abs(step - steps[0]) < 8) ? { dtick: 1 } : {};
  return {
    width,
    height,
    margin: { l: 10, r: 10, t: 10, b: 10 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: css("--soft") },
    xaxis: { ...axis, ...wholeSteps, showgrid: false, zeroline: false, title: { text: "step", standoff: 4, font: { size: 12 } } },
    yaxis: { ...axis, exponentformat: "e", minexponent: 6, ticklabelstandoff: 6 },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    showlegend: false,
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

// The legend is HTML, because Plotly's own cuts off long names and scrolls when there are many.
function legend(chart, curves) {
  const box = document.createElement("div");
  box.className = "legend";
  curves.forEach((curve, index) => {
    const entry = box.appendChild(document.createElement("button"));
    entry.innerHTML = `<svg><path d="M0 9h27" stroke="${colourOf(curve)}" stroke-dasharray="${dashesOf(curve)}"/></svg>`;
    Object.assign(entry.appendChild(document.createElement("bdi")), { className: "legendtext", textContent: curve.name });
    entry.addEventListener("click", () => {
      const own = chart.data.flatMap((trace, i) => (trace.legendgroup === String(index) ? [i] : []));
      Plotly.restyle(chart, { visible: !entry.classList.toggle("off") }, own);
    });
  });
  return box;
}

const charts = new Map(); // each chart's element, its data, and the curves and width that it shows

function setCurves(chart, curves, named = curves.length > 1 || curves.some((curve) => curve.stairs)) {
  const state = charts.get(chart);
  if (state.shown === curves) return;
  Object.assign(state, { shown: curves, width: null });
  // The legend is made at once, so that the page does not move when the chart is drawn.
  chart.querySelector(".legend")?.remove();
  if (named) chart.append(legend(chart, curves));
  redrawWhenNear(chart);
}

function draw(chart) {
  const state = charts.get(chart);
  const [curves, width] = [state.shown, chart.clientWidth];
  if (width === 0 || width === state.width) return;
  if (state.width) {
    state.width = width;
    Plotly.relayout(chart, { width }); // keeps the reader's zoom and hidden lines
    return;
  }
  state.width = width;
  const shape = layout(curves, width, parseFloat(getComputedStyle(chart).getPropertyValue("--height")));
  if (chart.classList.contains("from-zero")) shape.yaxis.rangemode = "tozero";
  if (chart.closest("#budgets")) {
    // These charts are read against each other, so they share one range of steps.
    const all = [...document.querySelectorAll("#budgets .chart")].flatMap((other) => charts.get(other).curves);
    const last = all.reduce((most, curve) => Math.max(most, curve.x.at(-1)), 1);
    shape.xaxis.range = [-0.02 * last, 1.03 * last];
  }
  if (chart.classList.contains("shares")) {
    // The room below zero keeps a resting source's line from being cut in half.
    const top = curves.reduce((most, curve) => curve.y.reduce((a, b) => Math.max(a, b), most), 0.01);
    Object.assign(shape.yaxis, { tickformat: ".1~%", range: [-0.04 * top, 1.08 * top] });
  }
  Plotly.react(chart, curves.flatMap(traces), shape, { displayModeBar: false });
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

function redrawWhenNear(chart) {
  undrawn.unobserve(chart);
  undrawn.observe(chart);
}

const resized = new ResizeObserver((entries) => entries.forEach(({ target }) => redrawWhenNear(target)));

for (const chart of document.querySelectorAll(".chart")) {
  const data = JSON.parse(chart.textContent);
  charts.set(chart, data);
  resized.observe(chart);
  if (data.curves) setCurves(chart, data.curves);
}

const setCharts = [...document.querySelectorAll("#sets .chart")];

function showOverlay(chart, view) {
  const state = charts.get(chart);
  const sets = setCharts
    .map((own) => charts.get(own))
    .filter(({ set }) => set.plot === state.plot) // other units have charts of their own
    .map(({ set, curves, change }) => ({ ...set, score: curves, delta: change }));
  const { curves, colours } = overlay(sets, view, state.field, state.severalRuns);
  chart.parentElement.hidden = curves.length === 0;
  setCurves(chart, curves, true);
  for (const dot of chart.parentElement.previousElementSibling.querySelectorAll(".dot")) {
    const colour = colours.get(dot.dataset.key);
    dot.style.background = colour === undefined ? "" : `var(--c${colour % 12})`;
  }
}

document.addEventListener("viewchange", ({ detail: view }) => {
  for (const chart of setCharts) setCurves(chart, charts.get(chart)[view.change ? "change" : "curves"]);
  for (const chart of document.querySelectorAll(".overlay")) showOverlay(chart, view);
});

let opened = []; // the collapsed tables that were opened for printing

function setPrinting(printing) {
  if (printing === document.body.classList.contains("printing")) return;
  document.body.classList.toggle("printing", printing);
  // The folded questions would fill hundreds of pages.
  if (printing) opened = [...document.querySelectorAll("details:not([open], #questions *)")];
  for (const details of opened) details.open = printing;
  for (const chart of charts.keys()) (printing ? draw : redrawWhenNear)(chart);
}

window.addEventListener("beforeprint", () => setPrinting(true));
window.addEventListener("afterprint", () => setPrinting(false));
// Some tools that save a PDF switch the media without sending those events.
matchMedia("print").addEventListener("change", ({ matches }) => setPrinting(matches));
