// A chart. A series has a name, a colour, x and y, and is a line; or `marked`, with intervals from `low` to `high`;
// or `dots`. A line is drawn faintly behind its moving average, if that has a `window` of more than one step.
// If it has a `run`, upright lines mark the steps at which that run's settings changed.

import { byTouch, colourOf, figure, fill, h, hideTip, isNumber, showTip, swatch } from "./dom.js";

const MARGIN = { left: 50, right: 12, top: 14, bottom: 22 };
const LETTER_WIDTH = 6.5; // of a label, about
const painters = new WeakMap();
const resizing = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    if (target.isConnected) painters.get(target)(contentRect.width);
    else resizing.unobserve(target);
  }
});

/** `linkOf(series, x)` gives the address that a point leads to, if there is one. */
export function chart(given, { height = 150, format = figure, axis = "Step", linkOf, reaches = [] } = {}) {
  const series = given.map(finitePoints).filter((each) => each.x.length);
  const box = h("div.chart", { style: { height: `${height}px` } });
  if (!series.length) return fill(box, h("p.empty", "Nothing yet"));
  painters.set(box, (width) => width > 80 && fill(box, plot(series, width, height, { format, axis, linkOf, reaches })));
  resizing.observe(box);
  return box;
}

function finitePoints(series) {
  const kept = [...series.y.keys()].filter((index) => isNumber(series.y[index]));
  const [x, y, low, high] = ["x", "y", "low", "high"].map((name) => series[name] && kept.map((at) => series[name][at]));
  // Where some steps have no value, a bare line would pass for values at those steps.
  const sparse = kept.at(-1) - kept[0] >= kept.length;
  return { ...series, x, y, low, high, sparse, smooth: series.window > 1 ? averaged(y, series.window) : null };
}

/** The window is centred, so the curve does not lag. */
function averaged(values, window) {
  const totals = [0];
  for (const value of values) totals.push(totals.at(-1) + value);
  return values.map((_, index) => {
    const [from, to] = [Math.max(index - (window >> 1), 0), Math.min(index + (window >> 1) + 1, values.length)];
    return (totals[to] - totals[from]) / (to - from);
  });
}

function extent(lists) {
  let [least, most] = [Infinity, -Infinity];
  for (const list of lists)
    for (const value of list ?? [])
      if (isNumber(value)) [least, most] = [Math.min(least, value), Math.max(most, value)];
  return [least, most];
}

function roundStep(span, count) {
  const power = 10 ** Math.floor(Math.log10(span / count));
  return power * [1, 2, 5, 10].find((factor) => span / (power * factor) <= count * 1.001);
}

function ticksOf(least, most, step) {
  const first = Math.ceil(least / step - 1e-6);
  return Array.from({ length: Math.floor(most / step + 1e-6) - first + 1 }, (_, n) => (first + n) * step);
}

/** A range that ends on ticks, and is wide enough for the labels' three digits to differ. */
function verticalTicks([least, most], count) {
  const narrowest = Math.max(Math.abs(least), Math.abs(most)) * 0.01 * count;
  if (!narrowest) return [0, 0.5, 1];
  const lack = Math.max(narrowest - (most - least), 0) / 2;
  const step = roundStep(most - least + 2 * lack, count);
  return ticksOf(Math.floor((least - lack) / step + 1e-6) * step, Math.ceil((most + lack) / step - 1e-6) * step, step);
}

function plot(series, width, height, { format, axis, linkOf, reaches }) {
  const [first, last] = extent(series.map((each) => each.x));
  const [from, to] = first === last ? [first - 1, last + 1] : [first, last];
  const levels = verticalTicks(
    extent(series.flatMap(({ y, low, high }) => [y, low, high, reaches])),
    height > 200 ? 6 : 3,
  );
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const X = (x) => MARGIN.left + 6 + ((x - from) / (to - from)) * (right - MARGIN.left - 12);
  const Y = (y) => bottom - ((y - levels[0]) / (levels.at(-1) - levels[0])) * (bottom - MARGIN.top);
  const cursor = h("line.cursor", { y1: MARGIN.top, y2: bottom, visibility: "hidden" });
  const pointed = (event) => {
    const at = event.clientX - event.currentTarget.getBoundingClientRect().left;
    const each = series.filter(({ dots }) => !dots).map((own) => [own, nearest(own.x, (x) => X(x) - at)]);
    const gap = ([own, index]) => Math.abs(X(own.x[index]) - at) - (own.marked ? 5 : 0); // few, so easier to hit
    const [best, index] = each.reduce((a, b) => (gap(b) < gap(a) ? b : a));
    const x = best.x[index];
    return [best, x, each.map(([own]) => [own, own.x.indexOf(x)]).filter(([, place]) => place >= 0)];
  };
  const changes = [...new Set(series.map(({ run }) => run).filter(Boolean))]
    .flatMap((run) => run.changes.map((change) => ({ ...change, colour: colourOf(run.index) })))
    .filter(({ step }) => step >= from && step <= to);
  const show = (event, link) => {
    const [, x, found] = pointed(event);
    for (const [name, value] of Object.entries({ x1: X(x), x2: X(x), visibility: "visible" }))
      cursor.setAttribute(name, value);
    showTip(
      event,
      h("b", `${axis} ${x}`),
      found.map(([own, index]) => reading(own, index, format)),
      changes.filter(({ step }) => Math.abs(X(step) - X(x)) <= 4).map(({ text }) => h("div.muted", text)),
      link && h("a", { href: link }, "Open its episodes"),
    );
  };
  const events = {
    onpointermove: (event) => show(event),
    onpointerleave() {
      cursor.setAttribute("visibility", "hidden");
      if (!byTouch()) hideTip();
    },
    onclick(event) {
      const link = linkOf?.(...pointed(event));
      if (byTouch()) show(event, link);
      else if (link) location.hash = link;
    },
  };
  return h(
    linkOf ? "svg.picks" : "svg",
    { width, height, role: "img", "aria-label": `Chart of ${series.map((each) => each.name).join(", ")}`, ...events },
    levels.map((y) => [
      h("line.grid", { x1: MARGIN.left, x2: right, y1: Y(y), y2: Y(y) }),
      h("text", { x: MARGIN.left - 6, y: Y(y) + 4, "text-anchor": "end" }, format(y)),
    ]),
    ticksOf(from, to, Math.max(roundStep(to - from, Math.max(width / 70, 2)), 1)).map((x) =>
      h("text", { x: X(x), y: height - 5, "text-anchor": "middle" }, figure(x)),
    ),
    changeMarks(changes, X, bottom, height > 200 && width),
    cursor,
    series.map((each) => shapes(each, X, Y)),
  );
}

/** A line at each step at which settings changed. Given the `width`, those that have room are labelled. */
function changeMarks(changes, X, bottom, width) {
  const groups = [...Map.groupBy(changes, ({ step, colour }) => `${step} ${colour}`).values()];
  let taken = 0; // where the last label ends
  return groups
    .sort((a, b) => a[0].step - b[0].step)
    .map(([{ step, colour, setting }, ...others]) => {
      const label = others.length ? `${setting} and ${others.length} more` : String(setting);
      const [x, size] = [X(step), LETTER_WIDTH * label.length];
      const start = Math.max(Math.min(x - size / 2, width - size), 0);
      const fits = width && start >= taken;
      if (fits) taken = start + size + 6;
      return [
        h("line.change", { x1: x, x2: x, y1: MARGIN.top - 2, y2: bottom, style: { "--colour": colour } }),
        fits && h("text.change", { x: start + size / 2, y: MARGIN.top - 6, "text-anchor": "middle" }, label),
      ];
    });
}

function nearest(values, distance) {
  return values.reduce(
    (best, x, index) => (Math.abs(distance(x)) < Math.abs(distance(values[best])) ? index : best),
    0,
  );
}

function reading({ name, colour, y, low, high }, index, format) {
  const interval = low && h("span.muted", ` (${format(low[index])} to ${format(high[index])})`);
  return h("div", swatch(colour), name, " ", h("b", format(y[index])), interval);
}

function shapes({ x, y, low, high, smooth, colour, marked, dots, sparse }, X, Y) {
  const path = (kind, d) => h(`path.${kind}`, { d, style: { "--colour": colour } });
  const spotted = dots || marked || sparse || x.length === 1;
  const spots = spotted ? x.map((at, index) => `M${X(at)} ${Y(y[index])}h0`).join("") : "";
  if (dots) return path("dots", spots);
  if (!marked)
    return [
      smooth && !sparse && path("raw", traced(x, y, X, Y)),
      path(sparse ? "dashed" : "curve", traced(x, smooth ?? y, X, Y)),
      spots && path(sparse ? "spots" : "marks", spots),
    ];
  const bar = (at, index) =>
    isNumber(low?.[index]) && isNumber(high?.[index])
      ? `M${X(at) - 4} ${Y(low[index])}h8m-4 0V${Y(high[index])}m-4 0h8`
      : "";
  return [
    path("dashed", traced(x, y, X, Y)),
    low && path("interval", x.map(bar).join("")),
    path("marks", spots),
    path("holes", spots),
  ];
}

/** Where many points share a column of pixels, its extremes stand for them, so no spike is lost. */
function traced(x, y, X, Y) {
  const points = [];
  for (let start = 0, end = 1; start < x.length; start = end++) {
    while (end < x.length && X(x[end]) - X(x[start]) < 1) end++;
    for (const value of new Set(extent([y.slice(start, end)])))
      points.push(`${X(x[start]).toFixed(1)} ${Y(value).toFixed(1)}`);
  }
  return `M${points.join("L")}`;
}
