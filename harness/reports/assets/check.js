
// What a check opens to.

function button(text, action, attributes = {}) {
  const node = html("button", {type: "button", ...attributes}, text);
  node.addEventListener("click", action);
  return node;
}

// Through the copy event, since navigator.clipboard is missing from a page that is served without TLS.
function copyButton(title, text) {
  return button(title, ({target}) => {
    document.addEventListener("copy", event => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    }, {once: true});
    target.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    setTimeout(() => { target.textContent = title; }, 1500);
  }, {class: "copy", "aria-live": "polite"});
}

const command = (text, attributes = {}) => html("div", {class: "command"}, html("pre", attributes, text), copyButton("Copy", text));

function table(title, columns, rows) {
  const head = html("tr", {}, columns.map(name => html("th", {scope: "col"}, name)));
  const body = rows.map(row => html("tr", {}, row.map(value => html("td", {}, value))));
  return html("div", {class: "scroll", tabindex: 0, role: "group", "aria-label": title}, html("table", {class: "figures"}, head, body));
}

const heading = (title, ...buttons) =>
  html("header", {}, html("h2", {id: "check-title"}, title), buttons, button("Close", () => byId("check").close(), {id: "close"}));

function missingView(id, results) {
  const stem = text => text.split("[")[0];
  const alike = results.filter(result => stem(result.id) === stem(id)).slice(0, 12);
  return [
    heading("No such check"),
    html("p", {}, `This report has no check called ${id}. The link may be to another run, or the check may have been left out of this one.`),
    alike.length > 0 && html("p", {}, "It has these of the same case: ", alike.map(({id}) => [html("a", {href: `#${encodeURIComponent(id)}`}, id), " "])),
  ];
}

const detailsView = lines =>
  lines && html("dl", {class: "details"}, lines.map(([name, text]) => [html("dt", {}, name), html("dd", {}, text)]));

function checkView(result, data) {
  const status = html("span", {class: result.weak ? "weak" : result.status}, `${data.signs[result.status]} ${result.status}${result.weak ? " weakly" : ""}`);
  return [
    heading(result.id, copyButton("Copy link", location.href)),
    html("p", {class: "counts verdict"}, status, " ", result.summary),
    result.opening && html("p", {id: "opening"}, result.opening.join(" ")),
    detailsView(result.details),
    result.further && html("details", {}, html("summary", {}, "Its other failures"), detailsView(result.further)),
    outputsView(result, data),
    tolerancesView(result),
    result.replay && [html("h3", {}, "Run it again"), command(result.replay, {id: "replay"})],
    result.saved && [html("p", {class: "quiet"}, "Or only the failing inputs, from this report's folder:"), command(result.saved)],
    html("details", {}, [...byId("words").children].map(node => node.cloneNode(true))),
  ];
}

function outputsView(result, data) {
  const outputs = result.outputs ?? [], area = html("div");
  if (!outputs.length) return [];
  const choose = at => {
    tabs.forEach((tab, other) => tab.setAttribute("aria-pressed", other === at));
    area.replaceChildren(html("div", {class: "plots", "data-status": outputs[at].status}, plots(result, outputs[at], data)));
  };
  const tabs = outputs.map(({name, status}, at) => button(`${data.signs[status]} ${name}`, () => choose(at)));
  choose(result.worst);
  const rows = outputs.map(({row: [name, status, ...rest]}) => [name, html("span", {class: `chip ${status}`}, status), ...rest]);
  return [
    html("h3", {}, "Where the errors lie"),
    html("div", {class: "tabs", role: "group", "aria-label": "Output"}, tabs),
    area,
    html("h3", {}, "Each output, over all samples"),
    table("Outputs", data.columns, rows),
  ];
}

function plots(result, output, data) {
  // Results of earlier releases may hold a point above its line in an output that passed.
  const isOver = (error, allowed) => Boolean(output.failures) && real(error) > real(allowed);
  const lengths = Object.entries(output.by_length ?? {}).filter(([, points]) => points.length);
  const suites = Object.entries(output.by_values ?? {}).map(([name, point]) => [name, ...point]);
  const note = "A mark is the worst element, and the dashed line is its tolerance. A correctly rounded value may touch it.";
  const isShown = suites.some(([, error, allowed]) => isOver(error, allowed)) || /[A-Z!]/.test(output.map?.cells ?? "");
  // Such as a statistic over its limit, a wrong dtype, or a fault between calls.
  const unseen = (!isShown && output.failures) || [];
  return [
    unseen.length > 0 && html("p", {class: "over-note"}, `The plots of single elements do not show this: ${unseen.map(({text}) => text).join("; ")}.`),
    heatMap(output, data.levels),
    limitPlot(unseen),
    lengths.map(([name, points]) => {
      const about = {kind: "length", title: `Error by ${name}, on normal and positive values`, note};
      return curve({...about, x: `size ${name}`, y: "relative error"}, points, isOver);
    }),
    suites.length > 0 && rowPlot({kind: "values", title: "Error by kind of values", note, x: "relative error", y: "input values"}, suites, isOver),
    threeWay(result, output),
    output.ulps?.some(Boolean) && histogram(output.ulps, data.edges),
    driftPlot(result.drift),
  ];
}

function limitPlot(failures) {
  const rows = failures.filter(failure => failure.times).map(({name, times}) => [name, times, 1]);
  const about = {kind: "limit", title: "What failed", note: "The dashed line is its limit.", x: "times the limit", y: "test"};
  return rows.length > 0 && rowPlot(about, rows, () => true);
}

function threeWay({comparison, dtype, device}, {name, map, failures}) {
  if (!map?.distances?.some(Boolean)) return null;
  const [own, other] = comparison === "device" ? [device, "cpu"] : [dtype, "fp32"];
  const rows = [`${own} to fp64`, `${other} to fp64`, `${own} to ${other}`].map((pair, at) => [pair, map.distances[at]]);
  const note = `${name}[${(map.index ?? []).join(", ")}] from two runs of the same code (${own} and ${other}), and from the reference (fp64).`;
  const isOver = distance => Boolean(failures) && real(distance) === Infinity;
  return rowPlot({kind: "three-way", title: "Three results for the worst element", note, x: "absolute distance", y: "results"}, rows, isOver);
}

function driftPlot(drift) {
  if (!drift?.curve) return null;
  const note = `Against a run in float64. Rounding swallowed ${(100 * drift.lost_updates).toFixed(1)}% of the updates. This decides nothing.`;
  return curve({kind: "drift", title: "Drift", note, x: "step", y: "error of the total update"}, drift.curve, () => false);
}

function tolerancesView({tolerances, typical}) {
  if (!tolerances) return [];
  const rows = tolerances.map(([name, rtol, atol, ...rest]) => {
    const pair = `rtol=${rtol}, atol=${atol}`;
    return [name, rtol ? [html("code", {}, pair), " ", copyButton("Copy", pair)] : "none", ...rest];
  });
  return [
    html("h3", {}, "Tolerances for your own tests"),
    html("p", {class: "quiet"}, `For torch.testing.assert_close against float64${typical ? `, on ${typical}` : ""}. Each pair is rtol, atol.`),
    table("Tolerances", ["output", "use", "this run needed", "torch's default", "remark"], rows),
  ];
}
