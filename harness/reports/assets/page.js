
// The grids: search, filters and order. They are kept in the address, so that a link can be passed on.

// Without case and punctuation, so that LayerNorm finds layer_norm.
const squashed = text => text.toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");

const fields = [...byId("controls").querySelectorAll("[name]")];
const grids = [...document.querySelectorAll(".grid")].map(node => {
  const heads = [...node.querySelectorAll("th[data-dtype]")];
  const rows = [...node.querySelectorAll("tbody tr")].map((row, position) => {
    const {textContent: name, title: code} = row.cells[0];
    const cells = heads.map((head, at) => {
      const link = row.cells[at + 1].firstChild;
      const text = link && [name, code, decodeURIComponent(link.hash)].map(squashed).join(" ");
      return {dtype: head.dataset.dtype, long: head.dataset.long, node: row.cells[at + 1], link, text};
    });
    return {row, position, cells, name};
  });
  return {node, heads, rows};
});

// Of a dotted name such as F.gelu or torch.bfloat16, the last part is enough.
function isFound(cell, word) {
  const last = squashed(word.split(".").findLast(Boolean) ?? "");
  return cell.text.includes(squashed(word)) || cell.text.includes(last) || squashed(cell.long).startsWith(last);
}

function arrange() {
  const {search, status, dtype, device, order, by} = Object.fromEntries(fields.map(field => [field.name, field.value]));
  const words = search.split(/\s+/).filter(Boolean);
  const matches = cell => Boolean(cell.link) && (!dtype || cell.dtype === dtype)
    && ["", cell.link.dataset.status, cell.link.className].includes(status) && words.every(word => isFound(cell, word));
  const worst = cells => Math.max(0, ...cells.map(cell => +cell.link.dataset.rank));
  const orders = {worst: (a, b) => b.rankBy - a.rankBy || b.rank - a.rank, name: (a, b) => a.name.localeCompare(b.name)};
  let shown = 0;
  for (const {node, heads, rows} of grids) {
    // A device that was not there has only skipped checks, and shows when they are asked for.
    const isChosen = device ? node.dataset.device === device : status === "skipped" || !("absent" in node.dataset);
    const used = new Set();
    for (const entry of rows) {
      const matching = entry.cells.filter(matches);
      for (const cell of entry.cells) cell.link?.toggleAttribute("hidden", !matching.includes(cell));
      for (const cell of matching) used.add(cell.dtype);
      entry.row.hidden = !matching.length;
      [entry.rank, entry.rankBy] = [worst(matching), worst(matching.filter(cell => cell.dtype === by))];
      shown += isChosen ? matching.length : 0;
    }
    for (const head of heads) {
      head.hidden = !used.has(head.dataset.dtype);
      head.ariaSort = order === "worst" && head.dataset.dtype === by ? "descending" : null;
    }
    for (const cell of rows.flatMap(entry => entry.cells)) cell.node.hidden = !used.has(cell.dtype);
    const sorted = [...rows].sort((a, b) => orders[order]?.(a, b) || a.position - b.position).map(entry => entry.row);
    const body = node.querySelector("tbody");
    if (sorted.some((row, at) => row !== body.rows[at])) body.append(...sorted);
    node.hidden = !isChosen || !used.size;
  }
  byId("shown").textContent = `${shown} ${shown === 1 ? "check" : "checks"}`;
}

function keepFilters() {
  const address = new URL(location);
  for (const {name, value} of fields) {
    if (value) address.searchParams.set(name, value);
    else address.searchParams.delete(name);
  }
  history.replaceState(history.state, "", address);
  arrange();
}

function followAddress() {
  const query = new URLSearchParams(location.search);
  for (const field of fields) {
    field.value = query.get(field.name) ?? "";
    if (field.selectedIndex < 0) field.value = "";
  }
  arrange();
  return openNamed();
}

byId("controls").addEventListener("submit", event => event.preventDefault());
byId("controls").addEventListener("input", event => {
  if (event.target.id === "order") byId("by").value = "";
  keepFilters();
});
for (const head of grids.flatMap(grid => grid.heads)) {
  head.addEventListener("click", () => {
    [byId("by").value, byId("order").value] = [head.dataset.dtype, "worst"];
    keepFilters();
  });
}
// The grids' headers stick below the controls, however many lines those take.
new ResizeObserver(() => document.documentElement.style.setProperty("--controls", `${byId("controls").offsetHeight}px`))
  .observe(byId("controls"));

// One check. The address names it, and to close it is to go back, so the history gains no empty steps.

const unpacked = new Response(
  new Blob([Uint8Array.from(atob(byId("data").textContent), character => character.charCodeAt(0))])
    .stream().pipeThrough(new DecompressionStream("gzip")),
).json();

async function openNamed() {
  const dialog = byId("check"), data = await unpacked;
  const id = new URLSearchParams(`id=${location.hash.slice(1).replaceAll("+", "%2B").replaceAll("&", "%26")}`).get("id");
  if (!id) return dialog.close();
  const result = data.results.find(candidate => candidate.id === id);
  dialog.replaceChildren();
  fill(dialog, {}, result ? checkView(result, data) : missingView(id, data.results));
  if (!dialog.open) dialog.showModal();
  byId("close").focus();
  dialog.scrollTop = 0;
}

document.addEventListener("click", event => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (byId("check").open) history.replaceState(history.state, "", link.hash);
  else history.pushState({fromList: true}, "", link.hash);
  openNamed();
});
byId("check").addEventListener("close", ({target}) => {
  if (target.open || !location.hash) return;
  if (history.state?.fromList) history.back();
  else history.replaceState(null, "", location.href.split("#")[0]);
});
byId("check").addEventListener("click", ({target, clientX, clientY}) => {
  const {left, right, top, bottom} = byId("check").getBoundingClientRect();
  if (target === byId("check") && (clientX < left || clientX > right || clientY < top || clientY > bottom)) target.close();
});
for (const message of document.querySelectorAll("#what-failed pre")) {
  message.after(copyButton("Copy the message", message.textContent));
}
addEventListener("popstate", followAddress);
followAddress();
