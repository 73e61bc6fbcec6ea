
// The heat map of an output's errors, over its own axes. The two longest make a picture, and the others one picture each.

const INSIDE_SHADES = [0.62, 0.46, 0.32, 0.2, 0.1], OVER_SHADES = [0.86, 0.7, 0.54];

// Each cell's position, its elements along each dimension, and the doublings of its worst error over the tolerance.
function heatCells({shape, steps, cells}, levels) {
  const counts = shape.map((length, dim) => Math.ceil(length / steps[dim]));
  return [...cells].map((letter, position) => {
    const at = counts.map((count, dim) => Math.floor(position / counts.slice(dim + 1).reduce((a, b) => a * b, 1)) % count);
    const spans = at.map((index, dim) => [index * steps[dim], Math.min((index + 1) * steps[dim], shape[dim])]);
    const power = {"-": NaN, ".": -Infinity, "!": Infinity}[letter] ?? levels.indexOf(letter) - levels.indexOf("z");
    return {at, spans, power};
  });
}

// As Python would index them.
const sliced = (name, spans, shape) =>
  `${name}[${spans.map(([from, to], dim) => (to - from === 1 ? from : to - from === shape[dim] ? ":" : `${from}:${to}`)).join(", ")}]`;

// The shades run down from the largest error on each side of the tolerance, so that a map of small errors has contrast too.
function heatBands(cells) {
  const powers = cells.map(cell => cell.power).filter(Number.isFinite);
  const [inside, over] = [powers.filter(power => power <= 0), powers.filter(power => power > 0)].map(some => Math.max(...some));
  const share = power => `${figure(+(100 * 2 ** power).toPrecision(2))}%`;
  const width = Math.ceil(over / OVER_SHADES.length);
  const bands = [
    {text: "infinitely far", kind: "over", opacity: 1, holds: power => power === Infinity},
    ...OVER_SHADES.map((opacity, rank) => {
      const least = Math.max(0, over - (rank + 1) * width);
      return {text: `over ${figure(2 ** least)}×`, kind: "over", opacity, holds: power => power > least};
    }),
    ...INSIDE_SHADES.map((opacity, rank) => {
      const least = rank + 1 < INSIDE_SHADES.length ? inside - rank - 1 : -Infinity;
      return {text: `up to ${share(inside - rank)}`, kind: "mark", opacity, holds: power => power > least};
    }),
    {text: "only the last rounding", kind: "blank", opacity: 1, holds: power => power === -Infinity},
    {text: "not judged here", kind: "unjudged", opacity: 1, holds: Number.isNaN},
  ];
  for (const cell of cells) cell.band = bands.find(band => band.holds(cell.power));
  return bands.filter(band => cells.some(cell => cell.band === band));
}

function heatPanel(cells, {name, shape, steps}, [down, across], size, readout) {
  const count = dim => (dim === undefined ? 1 : Math.ceil(shape[dim] / steps[dim]));
  const [left, top] = [down === undefined ? 8 : 46, size.titled ? 22 : 8];
  const [width, height] = [size.width / count(across), (down === undefined ? 36 : size.height) / count(down)];
  const bottom = top + height * count(down), right = left + size.width;
  const marks = cells.map(({at, spans, band}) => {
    const place = {x: left + width * at[across], y: top + height * (at[down] ?? 0), width, height};
    const cell = svg("rect", {class: band.kind, "fill-opacity": band.opacity, ...place});
    cell.addEventListener("pointerenter", () => { readout.textContent = `${sliced(name, spans, shape)}: ${band.text}`; });
    return cell;
  });
  // Every so many cells, by a power of two, so that the ticks fall on the edges of tiles.
  const ticks = (dim, side, room) => {
    const every = 2 ** Math.max(0, Math.ceil(Math.log2(room / side)));
    return Array.from({length: Math.ceil(count(dim) / every)}, (_, at) => [side * (at * every + (steps[dim] === 1 ? 0.5 : 0)), String(at * every * steps[dim])]);
  };
  const axis = dim => `dim ${dim} (${shape[dim]})`;
  const whole = cells[0].spans.map((span, dim) => (dim === down || dim === across ? [0, shape[dim]] : span));
  const box = {viewBox: `0 0 ${right + 12} ${bottom + 28}`, width: right + 12, role: "img", "aria-label": `Errors of ${sliced(name, whole, shape)}`};
  return svg("svg", box,
    size.titled && svg("text", {class: "title", x: left, y: 16}, sliced(name, whole, shape)),
    svg("g", {"shape-rendering": "crispEdges"}, marks),
    svg("rect", {class: "rule", fill: "none", x: left, y: top, width: size.width, height: bottom - top}),
    ticks(across, width, 34).map(([x, text]) => label(left + x, bottom + 11, text)),
    axisTitle((left + right) / 2, bottom + 24, axis(across)),
    down !== undefined && [ticks(down, height, 18).map(([y, text]) => label(left - 3, top + y + 3, text, "end")), axisTitle(9, (top + bottom) / 2, axis(down), -90)],
  );
}

function heatMap({name, map}, levels) {
  if (!map?.shape || map.cells?.length === 1) return null;
  const caption = note => html("figcaption", {}, `Heat map of ${name}`, html("small", {}, note));
  if (!map.cells) return html("figure", {class: "wide"}, caption("It is left out, to keep this page small. For a page that has it, run harness report -k NAME --out one.html."));
  const {shape, steps} = map, cells = heatCells(map, levels), bands = heatBands(cells);
  const longest = shape.map((_, dim) => dim).filter(dim => shape[dim] > 1).sort((a, b) => shape[b] - shape[a] || b - a).slice(0, 2).sort((a, b) => a - b);
  const axes = longest.length > 1 ? longest : [undefined, longest[0]];
  const panels = [...Map.groupBy(cells, ({at}) => at.filter((_, dim) => !axes.includes(dim)).join()).values()];
  const room = Math.min(innerWidth - 110, 440);
  const size = panels.length > 1 ? {width: 96, height: 96, titled: true} : {width: room, height: Math.min(room, 220)};
  const readout = html("p", {class: "readout"}, "Point at a cell to read it.");

  const failing = cells.filter(cell => cell.power > 0);
  const around = shape.map((_, dim) => [0, 1].map(end => Math[end ? "max" : "min"](...failing.map(cell => cell.spans[dim][end]))));
  const where = !failing.length ? "No element was found outside its tolerance in this sample."
    : around.reduce((share, [from, to], dim) => share * (to - from) / shape[dim], 1) > 0.5 ? `Elements fail in ${failing.length} of the ${cells.length} cells.`
    : `All failures found in this sample lie within ${sliced(name, around, shape)}.`;
  const block = steps.some(step => step > 1) ? `the worst of ${steps.join(" × ")} elements` : "one element";
  const swatch = ({kind, opacity}) => svg("svg", {viewBox: "0 0 1 1"}, svg("rect", {class: kind, "fill-opacity": opacity, width: 1, height: 1}));
  return html("figure", {class: "wide", "data-plot": "heat"},
    caption(`One sample${map.sample ? ` (${map.sample})` : ""}, of shape [${shape.join(", ")}]. A cell is ${block}.`),
    html("div", {class: "heat"},
      html("div", {class: "panels"}, panels.map(own => heatPanel(own, {name, shape, steps}, axes, size, readout))),
      html("div", {class: "key"},
        html("p", {class: "where"}, where),
        html("ul", {"aria-label": "error / tolerance"}, html("li", {class: "quiet"}, "error / tolerance"), bands.map(band => html("li", {}, swatch(band), band.text))),
        readout)));
}
