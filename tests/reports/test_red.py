"""In `report.html`, something is red if and only if it failed.

`make test` runs this once more on the report of the whole registry, whose folder it gives in `HARNESS_REPORT`.
"""

import os
import re
from pathlib import Path

import pytest

from harness.reports.tables import failures_of
from harness.results.run import read_results

# For each check: whether its cell is red, whether anything else of it is, and whether each output's plots are.
REDS = """async () => {
  const isRed = colour => {
    const [red, green, blue] = colour.match(/[\\d.]+/g) ?? [];
    return red > 2 * green && red > 2 * blue;
  };
  const hasRed = nodes => {
    const kinds = new Map([...nodes].map(node => [`${node.tagName} ${node.getAttribute("class")}`, node]));
    return [...kinds.values()].map(node => getComputedStyle(node)).some(style =>
      [style.color, style.backgroundColor, style.fill, style.stroke, style.borderLeftColor].some(isRed));
  };
  const found = {}, dialog = document.querySelector("dialog"), data = await unpacked;
  for (const link of document.querySelectorAll(".grid td a")) {
    found[decodeURIComponent(link.hash.slice(1))] = [hasRed([link])];
  }
  dialog.showModal();
  for (const result of data.results) {
    dialog.replaceChildren();
    fill(dialog, {}, checkView(result, data));
    found[result.id].push(hasRed(dialog.querySelectorAll("*")));
    for (const tab of dialog.querySelectorAll(".tabs button")) {
      tab.click();
      found[result.id].push(hasRed(dialog.querySelectorAll(".plots *")));
      if (dialog.querySelector(".plots").innerHTML.match(/NaN|undefined/)) found[result.id].push("garbled");
    }
  }
  return found;
}"""


@pytest.fixture(scope="module")
def report(request):
    named = os.environ.get("HARNESS_REPORT")
    return Path(named).resolve() if named else request.getfixturevalue("folder")


def test_only_what_failed_is_red(report, opened):
    wanted = {}
    for result in read_results(report).results:
        outputs = [any(not failure.known for failure in failures_of(result, one)) for one in result.outputs]
        wanted[result.id] = [*[result.status in ("failed", "error")] * 2, *outputs]
    assert wanted
    assert opened(report / "report.html").evaluate(REDS) == wanted


def test_an_element_is_drawn_outside_its_tolerance_only_if_one_failed(report):
    for result in read_results(report).results:
        for output in result.outputs:
            failures, name = failures_of(result, output), (result.id, output.name)
            by_length = [point[1:] for points in output.by_length.values() for point in points]
            is_in_plots = any(error > allowed for error, allowed in [*by_length, *output.by_values.values()])
            is_in_map = output.error_map is not None and bool(re.search("[A-Z!]", output.error_map.cells))
            assert failures or not (is_in_plots or is_in_map), name
            # A probe's failure has a detail. A mixed group's other parameter stays out of the figures.
            plain = [one for one in failures if one.index is not None and not one.detail and "dtype" not in one.sample]
            if plain and output.error_map is not None:
                assert is_in_map, name
            if any("values" in failure.sample for failure in plain) and output.ulps:
                assert is_in_plots, name
