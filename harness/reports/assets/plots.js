"use strict";
// Small SVG plots. All text goes in as text nodes, never as markup.

const WIDTH = 300, HEIGHT = 184, LEFT = 48, RIGHT = 286, TOP = 12, BOTTOM = 150;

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

const axisTitle = (x, y, text, angle = 0) =>
  svg("text", {class: "axis", "text-anchor": "middle", transform: `translate(${x} ${y}) rotate(${angle})`}, text);

// `x` and `y` are the titles of the axes.
function frame({kind, title, note, x, y}, ...parts) {
  const axes = [axisTitle((LEFT + RIGHT) / 2, HEIGHT - 4, x), axisTitle(9, (TOP + BOTTOM) / 2, y, -90)];
  const picture = svg("svg", {viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title}, parts, axes);
  return html("figure", {"data-plot": kind}, html("figcaption", {}, title, html("small", {}, note)), picture);
}

// Whole decades around the values. Zero and infinity each get a place of their own, beyond the ends.
function logScale(given, from, to) {
  const values = given.map(real), gap = Math.sign(to - from) * 24;
  const powers = values.filter(value => value > 0 && value < Infinity).map(Math.log10);
  const high = powers.length ? Math.ceil(Math.max(...powers)) : 0;
  const low = Math.max(Math.min(Math.floor(Math.min(...powers)), high - 1), high - 16);
  const [hasZero, hasInfinity] = [0, Infinity].map(value => values.includes(value));
  const [start, end] = [from + gap * hasZero, to - gap * hasInfinity];
  const within = value => start + (end - start) * Math.max(0, (Math.log10(value) - low) / (high - low) || 0);
  const at = value => (real(value) === 0 ? from : real(value) === Infinity ? to : within(real(value)));
  const ticks = [hasZero && {text: "0", at: from}, hasInfinity && {text: "∞", at: to}].filter(Boolean);
  const step = Math.ceil((high - low) / (4 - ticks.length / 2));
  for (let power = high; power >= low && powers.length; power -= step) {
    ticks.push({text: Math.abs(power) < 3 ? String(+(10 ** power).toFixed(2)) : `1e${power}`, at: at(10 ** power)});
  }
  return {at, ticks};
}

const rules = scale => scale.ticks.map(({text, at}) =>
  [svg("line", {class: "rule", x1: LEFT, x2: RIGHT, y1: at, y2: at}), label(LEFT - 4, at + 3, text, "end")]);

// An error over its tolerance differs in shape, as well as in colour. An infinite one is no point on the scale.
function dot(x, y, error, isOver, tip) {
  const title = svg("title", {}, tip), kind = isOver ? "over" : "mark";
  if (real(error) === Infinity) return svg("text", {class: `${kind} infinite`, x, y: y + 6, "text-anchor": "middle"}, "∞", title);
  return isOver ? svg("path", {class: kind, d: `M${x} ${y - 5}l5 9h-10z`}, title) : svg("circle", {class: kind, cx: x, cy: y, r: 3}, title);
}

const tipOf = (name, error, allowed) => `${name}: ${figure(error)}` + (allowed === undefined ? "" : `, allowed ${figure(allowed)}`);

function histogram(counts, edges) {
  const total = counts.reduce((sum, count) => sum + count), left = 18, step = (WIDTH - left - 4) / counts.length;
  const names = [...edges.map(edge => (edge < 1 ? "½" : edge > 999 ? "1k" : edge)), "more"];
  const bars = counts.map((count, at) => {
    const height = count && 3 + (BOTTOM - TOP - 12) * Math.log10(count) / Math.log10(Math.max(total, 10));
    const x = left + step * at, share = 100 * count / total;
    const text = share < 0.1 ? "<0.1" : share > 99.9 && count < total ? ">99.9" : +share.toFixed(1);
    return [
      svg("rect", {class: "mark", x: x + 2, y: BOTTOM - height, width: step - 4, height}, svg("title", {}, `${count} elements`)),
      count > 0 && label(x + step / 2, BOTTOM - height - 3, String(text)),
      label(x + step / 2, BOTTOM + 13, String(names[at])),
    ];
  });
  const note = `All ${total.toLocaleString("en")} elements. A value that cancels is many ulps off even in a correct kernel.`;
  const about = {kind: "ulps", title: "Error in ulps", note, x: "error, up to so many ulps", y: "% of elements (log heights)"};
  return frame(about, svg("line", {class: "rule", x1: left, x2: WIDTH - 4, y1: BOTTOM, y2: BOTTOM}), bars);
}

// Points are [x, error] or [x, error, allowed].
function curve(about, points, isOver) {
  const y = logScale(points.flatMap(point => point.slice(1)), BOTTOM, TOP);
  const [first, last] = [points[0][0], points.at(-1)[0]].map(value => Math.log(Math.max(value, 0.5)));
  const x = value => LEFT + 8 + (RIGHT - LEFT - 16) * (last > first ? (Math.log(Math.max(value, 0.5)) - first) / (last - first) : 0.5);
  // A lone point's tolerance is a short line too.
  const corners = column => points.flatMap(point => (points.length > 1 ? [0] : [-8, 8]).map(shift => `${x(point[0]) + shift},${y.at(point[column])}`));
  const line = (name, column) => svg("polyline", {class: name, points: corners(column).join(" ")});
  let labelled = -Infinity;
  const marks = points.map(([at, error, allowed]) => {
    const hasRoom = x(at) - labelled > 20;
    if (hasRoom) labelled = x(at);
    return [dot(x(at), y.at(error), error, isOver(error, allowed), tipOf(at, error, allowed)), hasRoom && label(x(at), BOTTOM + 14, String(at))];
  });
  return frame(about, rules(y), points[0].length > 2 && line("bound", 2), points.length > 1 && line("trace", 1), marks);
}

// Rows are [name, error] or [name, error, allowed].
function rowPlot(about, rows, isOver) {
  const margin = Math.min(110, 24 + 5.6 * Math.max(...rows.map(([name]) => name.length)));
  // With room to the left of the smallest, so that every row has a line.
  const x = logScale(rows.flatMap(row => row.slice(1)).flatMap(value => [value, real(value) / 1.5]), margin, RIGHT);
  const step = (BOTTOM - TOP + 6) / rows.length;
  const axis = x.ticks.map(({text, at}) =>
    [svg("line", {class: "rule", x1: at, x2: at, y1: TOP - 6, y2: BOTTOM}), label(at, BOTTOM + 14, text)]);
  const marks = rows.map(([name, error, allowed], position) => {
    const y = TOP - 6 + step * (position + 0.5), reach = Math.min(step / 2 - 1, 12);
    return [
      label(margin - 7, y + 3, name, "end"),
      svg("line", {class: "trace", x1: margin, x2: x.at(error) - 7 * (real(error) === Infinity), y1: y, y2: y}),
      dot(x.at(error), y, error, isOver(error, allowed), tipOf(name, error, allowed)),
      allowed === undefined
        ? label(margin + 4, y - 7, figure(error), "start")
        : svg("line", {class: "bound", x1: x.at(allowed), x2: x.at(allowed), y1: y - reach, y2: y + reach}),
    ];
  });
  return frame(about, axis, marks);
}
