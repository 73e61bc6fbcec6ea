"use strict";
// Small SVG plots. All text goes in as text nodes, never as markup.

const WIDTH = 300, HEIGHT = 170, LEFT = 40, RIGHT = 286, TOP = 12, BOTTOM = 148;

const byId = id => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter(child => child || child === 0));
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Strict JSON holds numbers that are not finite as text.
const real = value => (value === "inf" ? Infinity : Number(value));

function figure(value) {
  if (typeof value !== "number") return value ?? "";
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e5) ? value.toExponential(1) : String(value);
}

const label = (x, y, text, anchor = "middle") => svg("text", {x, y, "text-anchor": anchor}, text);

function frame(kind, title, note, ...parts) {
  const picture = svg("svg", {viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title}, parts);
  return html("figure", {"data-plot": kind}, html("figcaption", {}, title, html("small", {}, note)), picture);
}

// Whole decades around the values. Zero sits at the lower end, and infinity at the upper one.
function logScale(values, from, to) {
  const powers = values.map(real).filter(value => value > 0 && value < Infinity).map(Math.log10);
  const high = powers.length ? Math.ceil(Math.max(...powers)) : 0;
  const low = Math.max(Math.min(Math.floor(Math.min(...powers)), high - 1), high - 16);
  const at = value => from + (to - from) * Math.min(1, Math.max(0, (Math.log10(real(value)) - low) / (high - low) || 0));
  const step = Math.ceil((high - low) / 5), ticks = [];
  for (let power = high; power >= low; power -= step) ticks.push({text: `1e${power}`, at: at(10 ** power)});
  return {at, ticks};
}

const rules = scale => scale.ticks.map(({text, at}) =>
  [svg("line", {class: "rule", x1: LEFT, x2: RIGHT, y1: at, y2: at}), label(LEFT - 4, at + 3, text, "end")]);

const offScale = (error, x, y) => real(error) === Infinity && label(x, y, "∞");

// An error over its bound differs in shape, as well as in colour.
function dot(x, y, isOver, tip) {
  const title = svg("title", {}, tip);
  return isOver
    ? svg("path", {class: "over", d: `M${x} ${y - 5}l5 9h-10z`}, title)
    : svg("circle", {class: "mark", cx: x, cy: y, r: 3}, title);
}

function histogram(counts, edges) {
  const total = counts.reduce((sum, count) => sum + count), step = (WIDTH - 8) / counts.length;
  const names = [...edges.map(edge => (edge < 1 ? "½" : edge > 999 ? "1k" : edge)), "more"];
  const bars = counts.map((count, at) => {
    const height = count && 3 + (BOTTOM - TOP - 12) * Math.log10(count) / Math.log10(Math.max(total, 10));
    const x = 4 + step * at, share = 100 * count / total;
    const text = share < 0.1 ? "<0.1" : share > 99.9 && count < total ? ">99.9" : +share.toFixed(1);
    return [
      svg("rect", {class: "mark", x: x + 2, y: BOTTOM - height, width: step - 4, height}, svg("title", {}, `${count} elements`)),
      count > 0 && label(x + step / 2, BOTTOM - height - 3, String(text)),
      label(x + step / 2, BOTTOM + 13, String(names[at])),
    ];
  });
  const note = `% of ${total.toLocaleString("en")} elements, up to each size; log heights. Values that cancel make the tail.`;
  return frame("ulps", "Error in ulps", note, svg("line", {class: "rule", x1: 4, x2: WIDTH - 4, y1: BOTTOM, y2: BOTTOM}), bars);
}

// Points are [x, error] or [x, error, allowed].
function curve(kind, title, note, points) {
  const y = logScale(points.flatMap(point => point.slice(1)), BOTTOM, TOP);
  const [first, last] = [points[0][0], points.at(-1)[0]].map(value => Math.log(Math.max(value, 0.5)));
  const x = value => LEFT + 8 + (RIGHT - LEFT - 16) * (last > first ? (Math.log(Math.max(value, 0.5)) - first) / (last - first) : 0.5);
  const line = (name, column) => svg("polyline", {class: name, points: points.map(p => `${x(p[0])},${y.at(p[column])}`).join(" ")});
  let labelled = -Infinity;
  const marks = points.map(([at, error, allowed]) => {
    const hasRoom = x(at) - labelled > 17;
    if (hasRoom) labelled = x(at);
    const tip = `${at}: ${figure(error)}` + (allowed === undefined ? "" : `, allowed ${figure(allowed)}`);
    return [dot(x(at), y.at(error), real(error) > real(allowed), tip), offScale(error, x(at), TOP + 14), hasRoom && label(x(at), BOTTOM + 14, String(at))];
  });
  return frame(kind, title, note, rules(y), points[0].length > 2 && line("bound", 2), line("trace", 1), marks);
}

// Rows are [name, error] or [name, error, allowed].
function rowPlot(kind, title, note, rows, margin) {
  const x = logScale(rows.flatMap(row => row.slice(1)), margin, RIGHT), step = (BOTTOM - TOP + 6) / rows.length;
  const axis = x.ticks.map(({text, at}) =>
    [svg("line", {class: "rule", x1: at, x2: at, y1: TOP - 6, y2: BOTTOM}), label(at, BOTTOM + 14, text)]);
  const marks = rows.map(([name, error, allowed], position) => {
    const y = TOP - 6 + step * (position + 0.5), hasBound = allowed !== undefined;
    const tip = `${name}: ${figure(error)}` + (hasBound ? `, allowed ${figure(allowed)}` : "");
    return [
      label(margin - 7, y + 3, name, "end"),
      svg("line", {class: "trace", x1: margin, x2: x.at(error), y1: y, y2: y}),
      dot(x.at(error), y, real(error) > real(allowed), tip),
      hasBound && offScale(error, RIGHT - 12, y - 2),
      hasBound ? svg("line", {class: "bound", x1: x.at(allowed), x2: x.at(allowed), y1: y - 6, y2: y + 6}) : label(margin + 4, y - 7, figure(error), "start"),
    ];
  });
  return frame(kind, title, note, axis, marks);
}
