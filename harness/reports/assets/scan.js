
// A model's scan. The plots are drawn from the table, which holds every figure.

const body = byId("layers").tBodies[0], layers = [...body.rows];
const heads = [...byId("layers").tHead.rows[0].cells];
const valueAt = (row, column) => real(row.cells[column].textContent.replace("%", ""));

const NOTES = {
  "own error": "Against float64 on the layer's own inputs, as a share of its bound.",
  "inherited error": "The relative distance of its output from the float64 run.",
  "impact": "How far the model's output moves when only this layer runs low.",
};
for (const [title, note] of Object.entries(NOTES)) {
  const column = heads.findIndex(head => head.textContent === title), values = layers.map(row => valueAt(row, column));
  const y = logScale(values, BOTTOM, TOP), x = at => LEFT + 4 + (RIGHT - LEFT - 8) * at / Math.max(values.length - 1, 1);
  const name = at => layers[at].cells[0].textContent, worst = values.indexOf(values.reduce((a, b) => Math.max(a, b), 0));
  const marks = values.map((value, at) => value > 0 && dot(x(at), y.at(value), value, title === "own error" && value > 1, `${name(at)}: ${figure(value)}`));
  const ends = [label(LEFT, BOTTOM + 14, "first layer", "start"), label(RIGHT, BOTTOM + 14, "last", "end")];
  const leader = values[worst] > 0 && label(x(worst), y.at(values[worst]) - 5, name(worst), worst > values.length / 2 ? "end" : "start");
  const about = {kind: "depth", title: title[0].toUpperCase() + title.slice(1), note, x: "layers, in the order in which they run", y: title};
  byId("depth").append(frame(about, rules(y), marks, ends, leader));
}

heads.forEach((head, column) => head.addEventListener("click", () => {
  const name = head.textContent, way = name.endsWith("headroom") ? 1 : -1;
  const text = row => row.cells[column].textContent;
  const compare = name === "layer" ? () => 0
    : ["op", "grade"].includes(name) ? (a, b) => text(a).localeCompare(text(b))
    : (a, b) => way * (valueAt(a, column) - valueAt(b, column)) || 0;
  body.append(...[...layers].sort(compare));
}));
byId("controls").addEventListener("submit", event => event.preventDefault());
byId("search").addEventListener("input", ({target}) => {
  for (const row of layers) row.hidden = !row.textContent.toLowerCase().includes(target.value.trim().toLowerCase());
});
