
// The grids: search, filters and order.

const grids = [...document.querySelectorAll(".grid")].map(node => {
  const heads = [...node.querySelectorAll("th[data-dtype]")];
  const rows = [...node.querySelectorAll("tbody tr")].map((row, position) => {
    const cells = heads.map((head, at) => ({dtype: head.dataset.dtype, node: row.cells[at + 1], link: row.cells[at + 1].firstChild}));
    return {row, position, cells, name: row.cells[0].textContent.toLowerCase()};
  });
  return {node, heads, rows};
});
let orderedBy = "";

function arrange() {
  const [status, dtype, device, order] = ["status", "dtype", "device", "order"].map(id => byId(id).value);
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  let shown = 0;
  for (const {node, heads, rows} of grids) {
    const isChosen = !device || node.dataset.device === device;
    const used = new Set();
    for (const entry of rows) {
      const matching = entry.cells.filter(cell => {
        if (!cell.link || (dtype && cell.dtype !== dtype)) return false;
        const text = `${entry.name} ${decodeURIComponent(cell.link.hash).toLowerCase()}`;
        const matches = (!status || cell.link.dataset.status === status) && words.every(word => text.includes(word));
        cell.link.classList.toggle("dim", !matches);
        if (matches) used.add(cell.dtype);
        return matches;
      });
      entry.row.hidden = !matching.length;
      entry.rank = Math.max(0, ...matching.filter(cell => !orderedBy || cell.dtype === orderedBy).map(cell => +cell.link.dataset.rank));
      shown += isChosen ? matching.length : 0;
    }
    for (const head of heads) head.hidden = !used.has(head.dataset.dtype);
    for (const cell of rows.flatMap(entry => entry.cells)) cell.node.hidden = !used.has(cell.dtype);
    const compare = {worst: (a, b) => b.rank - a.rank, name: (a, b) => a.name.localeCompare(b.name)}[order];
    const sorted = [...rows].sort((a, b) => compare?.(a, b) || a.position - b.position).map(entry => entry.row);
    const body = node.querySelector("tbody");
    if (sorted.some((row, at) => row !== body.rows[at])) body.append(...sorted);
    node.hidden = !isChosen || rows.every(entry => entry.row.hidden);
  }
  byId("shown").textContent = `${shown} ${shown === 1 ? "check" : "checks"}`;
}

byId("controls").addEventListener("submit", event => event.preventDefault());
for (const type of ["input", "change"]) {
  byId("controls").addEventListener(type, event => {
    if (event.target.id === "order") orderedBy = "";
    arrange();
  });
}
for (const head of grids.flatMap(grid => grid.heads)) {
  head.addEventListener("click", () => {
    [orderedBy, byId("order").value] = [head.dataset.dtype, "worst"];
    arrange();
  });
}
arrange();

// One check. The address names it, so that a link can be passed on.

const unpacked = new Response(
  new Blob([Uint8Array.from(atob(byId("data").textContent), character => character.charCodeAt(0))])
    .stream().pipeThrough(new DecompressionStream("gzip")),
).json();

function figures(columns, rows) {
  const head = html("tr", {}, columns.map(name => html("th", {}, name)));
  const body = rows.map(row => html("tr", {}, row.map(value => html("td", {}, String(figure(value))))));
  return html("div", {class: "scroll"}, html("table", {class: "figures"}, head, body));
}

function threeWay(result, output) {
  const {control, sides, max_abs: apart} = output, {dtype, device} = result;
  const rows = sides ? [[`${device} to fp64`, sides.device], ["cpu to fp64", sides.cpu], [`${device} to cpu`, apart]]
    : control ? [[`${dtype} to fp64`, apart], ["fp32 to fp64", control.max_abs], [`${dtype} to fp32`, control.distance]]
    : [[`${dtype} to fp64`, apart]];
  const note = "The largest absolute distances, over all samples." + (rows.length > 1 ? "" : " There is no fp32 control.");
  return rowPlot("three-way", "Three-way comparison", note, rows, 80);
}

function plots(result, output, edges) {
  const scaled = "Relative to the element or the rms, where it comes nearest the dashed bound.";
  const suites = Object.entries(output.by_values ?? {}).map(([name, point]) => [name, ...point]);
  return [
    output.ulps?.some(Boolean) && histogram(output.ulps, edges),
    Object.entries(output.by_length ?? {}).filter(([, points]) => points.length)
      .map(([name, points]) => curve("length", `Error against ${name}`, scaled, points)),
    suites.length > 0 && rowPlot("values", "Error by value suite", scaled, suites, 62),
    threeWay(result, output),
  ];
}

function outputsView(result, edges, columns) {
  const outputs = result.outputs ?? [], area = html("div", {class: "plots"});
  if (!outputs.length) return [];
  const tabs = outputs.map(output => html("button", {type: "button"}, output.name));
  const choose = at => {
    tabs.forEach((tab, other) => tab.setAttribute("aria-pressed", other === at));
    area.replaceChildren();
    fill(area, {}, [plots(result, outputs[at], edges), driftPlot(result.drift)]);
  };
  tabs.forEach((tab, at) => tab.addEventListener("click", () => choose(at)));
  const ratios = outputs.map(output => real(output.ratio) || 0);
  choose(ratios.indexOf(Math.max(...ratios)));
  return [figures(columns, result.figures), html("div", {class: "tabs"}, tabs), area];
}

function driftPlot(drift) {
  if (!drift?.curve) return null;
  const note = `Error of the total update against float64. Rounding swallowed ${(100 * drift.lost_updates).toFixed(1)}% of the updates.`;
  return curve("drift", "Drift over the steps", note, drift.curve);
}

function tolerancesView({tolerances, typical}) {
  const columns = ["output", "rtol needed", "atol needed", "rtol allowed", "atol allowed", "default rtol", "default atol",
    "rtol to use", "atol to use", ""];
  const note = `For assert_close against float64${typical ? `, on ${typical}` : ""}.`;
  return tolerances.length > 0 && [html("h3", {}, "Tolerances"), html("p", {class: "quiet"}, note), figures(columns, tolerances)];
}

async function openNamed() {
  const dialog = byId("check"), {results, edges, columns} = await unpacked;
  const id = new URLSearchParams(`id=${location.hash.slice(1).replaceAll("+", "%2B")}`).get("id");
  const result = results.find(candidate => candidate.id === id);
  if (!result) return dialog.close();
  const close = html("button", {type: "button"}, "Close");
  close.addEventListener("click", () => dialog.close());
  dialog.replaceChildren();
  fill(dialog, {}, [
    html("header", {}, html("h2", {id: "check-title"}, result.id), close),
    html("p", {class: "counts"}, html("span", {class: result.status}, result.status), ` ${result.samples} samples`),
    result.message && html("pre", {}, result.message),
    outputsView(result, edges, columns),
    tolerancesView(result),
    result.replay && [html("h3", {}, "Run it again"), html("pre", {id: "replay"}, result.replay)],
    result.saved && [html("p", {class: "quiet"}, "Or only the failing inputs, from this report's folder:"), html("pre", {}, result.saved)],
  ]);
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}

byId("check").addEventListener("close", ({target}) => target.open || history.replaceState(null, "", "#_"));
byId("check").addEventListener("click", ({target, clientX, clientY}) => {
  const {left, right, top, bottom} = byId("check").getBoundingClientRect();
  if (target === byId("check") && (clientX < left || clientX > right || clientY < top || clientY > bottom)) target.close();
});
addEventListener("hashchange", openNamed);
openNamed();
