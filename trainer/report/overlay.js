// Chooses the lines of the chart that overlays several sets, from the sets' own charts.
"use strict";

const PALETTE = [...Array(12).keys()];

const isGroup = (set) => set.kind.endsWith("group");

// A set that has a colour of its own keeps it, and the others take those that are left.
function overlayColours(sets) {
  const free = PALETTE.filter((colour) => !sets.some((set) => set.colour === colour));
  return new Map(sets.map((set) => [set.key, set.colour ?? free.shift()]));
}

// `sets` is in the order of the ranking. Of many, the two ends get colours and the rest are grey.
function overlay(sets, { wanted, everySet }, field, severalRuns) {
  const shown = sets.filter((set) =>
    wanted ? set.name.toLowerCase().includes(wanted) : !isGroup(set) && (everySet || set.colour !== null),
  );
  const half = PALETTE.length / 2;
  const named = shown.filter((set, i) => (wanted ? i < half || i >= shown.length - half : set.colour !== null));
  const colours = overlayColours(named);

  const label = (set, detail) => [set.name + (isGroup(set) ? " (group)" : ""), detail].filter(Boolean).join(" · ");
  const scores = (set) =>
    set[field].filter((curve) => !curve.budget).map((curve) => ({ ...curve, name: label(set, severalRuns && curve.name) }));
  const budgeted = named.filter((set) => set[field].some((curve) => curve.budget));
  const curves = [
    ...named.flatMap((set) => scores(set).map((curve) => ({ ...curve, colour: colours.get(set.key) }))),
    // A budget takes its set's colour only if it must: dashes of that colour also stand for runs.
    ...budgeted.flatMap((set) =>
      set[field]
        .filter((curve) => curve.budget)
        .map((line) => ({ ...line, name: label(set, line.name), colour: budgeted.length > 1 ? colours.get(set.key) : undefined })),
    ),
  ];
  const others = shown.filter((set) => !colours.has(set.key));
  if (others.length) curves.push(crowd(others.flatMap(scores), others.length));
  return { curves, colours };
}

// Plotly is slow with hundreds of traces, so these lines are one trace with gaps between them.
function crowd(curves, count) {
  return {
    name: `${count.toLocaleString("en")} other set${count === 1 ? "" : "s"}`,
    x: curves.flatMap((curve) => [...curve.x, curve.x.at(-1)]),
    y: curves.flatMap((curve) => [...curve.y, null]),
    members: curves.flatMap((curve) => Array(curve.x.length + 1).fill(curve.name)),
    nonFinite: curves.flatMap((curve) => curve.nonFinite),
  };
}
