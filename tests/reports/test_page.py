"""`report.html`, in Chromium."""

import random
import time

import pytest
import torch
from support import HOSTILE, ROOT, result

import harness
from harness.reports import files, page
from harness.reports.scan import write_scan
from harness.results.opening import opening
from harness.results.records import HEAT_LEVELS, Failure
from harness.results.run import Run, read_results

OPEN = "document.querySelector('dialog[open] h2')?.textContent"
# Each text that shows with less than WCAG's 4.5 to 1.
FAINT = """() => {
  const light = colour => {
    const parts = colour.match(/[\\d.]+/g).map(part => part / 255);
    const [r, g, b] = parts.map(part => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = node => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  const hasText = node => [...node.childNodes].some(child => child.nodeType === 3 && child.data.trim());
  const shown = [...document.body.querySelectorAll("*")].filter(node => hasText(node) && node.checkVisibility());
  return shown.filter(node => {
    const style = getComputedStyle(node);
    const ratio = light(node.ownerSVGElement ? style.fill : style.color) / light(behind(node));
    return Math.max(ratio, 1 / ratio) < 4.5 || style.opacity < 1;
  }).map(node => node.outerHTML);
}"""


def rows(tab):
    return tab.locator(".grid tbody tr:visible th").all_text_contents()


def wait_until(tab, expression, wanted):
    """`wait_for_function` polls through `eval`, which the page forbids."""
    deadline = time.monotonic() + 30
    while (found := tab.evaluate(expression)) != wanted:
        assert time.monotonic() < deadline, found
        tab.wait_for_timeout(20)


def open_check(tab, name):
    tab.evaluate("name => location.hash = encodeURIComponent(name)", name)
    wait_until(tab, OPEN, name)
    return tab.locator("dialog")


def kinds_of_plots(tab):
    return tab.locator("figure").evaluate_all("all => all.map(figure => figure.dataset.plot)")


def test_it_opens_with_its_date_and_what_failed_and_what_was_not_checked(folder, opened):
    tab = opened(folder / "report.html")
    assert "2026-03-04 05:06 UTC" in tab.inner_text("body > header")
    assert tab.locator("main h2").all_text_contents() == ["What failed", "What was not checked", "Checks"]
    assert "raises[bf16-cpu] the subject raised AssertionError" in tab.inner_text("#what-failed")
    unjudged = tab.inner_text("#not-checked")
    assert all(why in unjudged for why in ("requires no_such_module", "inconclusive: ", "device ipu is not"))
    texts = tab.locator(".grid td a").all_text_contents()
    assert "".join(text[0] for text in texts[:8]) == "✓✓✗✗\N{EN DASH}\N{EN DASH}✓✓"
    assert [text for text in texts if "fp32" in text or "low" in text] == []
    assert (texts[0].endswith(" no reference"), texts[6].endswith("%")) == (True, True)
    look = "link => [getComputedStyle(link).backgroundColor, getComputedStyle(link).outlineStyle]"
    weak, strong = (tab.locator(".grid td a").nth(at).evaluate(look) for at in (0, 6))
    assert weak[0] != strong[0] and weak[1] != strong[1]


def test_search_and_filters(folder, opened):
    tab = opened(folder / "report.html")
    found = {}
    for words in ("SG bf16", "LayerNorm", "sgd bfloat16", "sgd float16", "torch.nn.functional.linear", "F.layer_norm"):
        tab.fill("#search", words)
        found[words] = rows(tab), tab.inner_text("#shown")
    assert list(found.values()) == [
        *[(["sgd"], "1 check"), (["layer_norm"], "1 check"), (["sgd"], "1 check")],
        *[([], "0 checks"), (["linear"], "2 checks"), (["layer_norm"], "1 check")],
    ]
    tab.fill("#search", "")
    tab.select_option("#status", "skipped")
    assert rows(tab) == ["absent", "moved", "moved"]
    assert f"{tab.inner_text('#shown').split()[0]} skipped" in tab.inner_text(".counts")
    tab.select_option("#status", "weak")
    assert rows(tab) == ["linear", "layer_norm", "lenient"]
    tab.select_option("#status", "passed")
    tab.select_option("#dtype", "fp32")
    assert (rows(tab), tab.locator(".grid td:visible").count()) == (["linear", "sgd"], 2)


def test_the_order_holds_under_a_filter_and_both_are_in_the_address(folder, opened):
    tab = opened(folder / "report.html", after="?signature=kept")
    tab.select_option("#device", "cpu")
    tab.select_option("#order", "name")
    assert rows(tab) == sorted(rows(tab))
    tab.click("th[data-dtype=bf16] button")
    assert rows(tab)[-1] == "absent"
    tab.select_option("#dtype", "fp32")
    assert rows(tab)[::3] == ["wrong", "absent"]
    assert tab.url.endswith("?signature=kept&device=cpu&order=worst&by=bf16&dtype=fp32")
    before = rows(tab)
    tab.reload()
    assert (rows(tab), tab.input_value("#dtype")) == (before, "fp32")


def test_by_keyboard_and_back_leaves_no_empty_steps(folder, opened):
    tab = opened(folder / "report.html", after="?search=wrong&dtype=fp32")
    listed, focused = tab.url, "document.activeElement.textContent"
    tab.focus("#order")
    for key in ("Tab", "Tab", "Enter"):
        tab.keyboard.press(key)
    wait_until(tab, OPEN, "wrong[fp32-cpu]")
    assert tab.evaluate(focused) == "Close"
    while tab.evaluate(focused) != "✗ grad.x":
        tab.keyboard.press("Tab")
    tab.keyboard.press("Space")
    assert "Heat map of grad.x" in tab.inner_text("dialog")
    for close in (lambda: tab.keyboard.press("Escape"), tab.go_back, lambda: tab.click("#close")):
        wait_until(tab, OPEN, "wrong[fp32-cpu]")
        close()
        wait_until(tab, f"[location.href, {OPEN} ?? null]", [listed, None])
        assert tab.evaluate("document.activeElement.hash") == "#wrong%5Bfp32-cpu%5D"
        tab.keyboard.press("Enter")
    tab.go_back()
    tab.go_back()
    assert tab.url == "about:blank"


def test_a_link_to_a_check_that_is_not_there_says_so(folder, opened):
    tab = opened(folder / "report.html", after="#sgd[fp16-cuda]")
    wait_until(tab, OPEN, "No such check")
    assert "no check called sgd[fp16-cuda]" in tab.inner_text("dialog")
    tab.click("dialog a")
    wait_until(tab, OPEN, "sgd[bf16-cpu]")
    tab.keyboard.press("Escape")
    wait_until(tab, "location.href", (folder / "report.html").as_uri())


def test_a_check_opens_to_the_terminals_sentences_and_its_plots(folder, opened):
    tab = opened(folder / "report.html")
    results = {one.id: one for one in read_results(folder).results}
    for name in ("raises[bf16-cpu]", "vague[bf16-cpu]", "moved[fp32-lazy-vs-cpu]", "linear[bf16-cpu]"):
        assert open_check(tab, name).locator("#opening").inner_text() == " ".join(opening(results[name]))
    assert kinds_of_plots(tab) == ["heat", "length", "length", "values", "three-way", "ulps"]
    assert (
        tab.locator("figure > svg").evaluate_all("all => all.map(one => one.querySelectorAll('.axis').length)")
        == [2] * 5
    )
    assert "too loose" in tab.locator("dialog dt").all_text_contents()
    assert open_check(tab, "wrong[fp32-cpu]").locator("[data-plot=length] .over").count() == 2
    assert open_check(tab, "sgd[bf16-cpu]").locator("[data-plot=drift] circle").count() == 4
    assert open_check(tab, "biased[bf16-cpu]").locator("[data-plot=limit] .over").count() == 1
    assert open_check(tab, "infinite[bf16-cpu]").locator("[data-plot=values] text.over").count() == 2
    assert "lie within out[:, 2, :, :]" in open_check(tab, "head[bf16-cpu]").locator(".where").inner_text()
    tab.locator(".panels rect.over").first.hover()
    assert tab.inner_text(".readout").startswith("out[0, 2, 0, 0]: over ")


def test_the_three_distances_make_a_triangle(folder, opened):
    everything = "async () => (await unpacked).results.flatMap(one => one.outputs ?? []).map(one => one.map?.distances)"
    triples = [sorted(map(float, one)) for one in opened(folder / "report.html").evaluate(everything) if one]
    assert len(triples) > 10
    assert [sides for sides in triples if sides[2] > 1.01 * (sides[0] + sides[1])] == []


def test_the_copy_buttons(folder, opened):
    tab = opened(folder / "report.html")

    def copied(button):
        button.click()
        tab.keyboard.press("Escape")
        wait_until(tab, "location.hash", "")
        tab.fill("#search", "")
        tab.keyboard.press("ControlOrMeta+V")
        return tab.input_value("#search")

    assert copied(open_check(tab, "wrong[fp32-cpu]").locator(".command button")) == "harness run -k 'wrong[fp32-cpu]'"
    pair = copied(open_check(tab, "linear[fp32-cpu]").locator("td button").first)
    assert eval(f"dict({pair})").keys() == {"rtol", "atol"}


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
def test_it_fits_the_screen_and_all_text_has_contrast(folder, opened, width, scheme):
    tab = opened(folder / "report.html", width)
    tab.emulate_media(color_scheme=scheme)
    tab.locator("details").evaluate_all("all => all.forEach(one => { one.open = true; })")
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert tab.evaluate(FAINT) == []
    tab.set_viewport_size({"width": width, "height": 300})
    tab.locator(".grid tbody tr:visible", has_text="strict").evaluate("row => row.scrollIntoView({block: 'center'})")
    assert 0 <= tab.locator(".grid thead th").first.bounding_box()["y"] < 150
    for name in (
        "linear[bf16-cpu]",
        "accepted[bf16-cpu]",
        "infinite[bf16-cpu]",
        "raises[bf16-cpu]",
        "moved[fp32-lazy]",
    ):
        assert open_check(tab, name).evaluate("dialog => dialog.scrollWidth <= dialog.clientWidth")
        assert tab.evaluate(FAINT) == []


def test_a_partial_report_says_so(folder, opened, tmp_path):
    passed = [one for one in read_results(folder).results if one.case == "sgd"]
    files.write_reports(Run(results=passed, complete=False), tmp_path)
    tab = opened(tmp_path / "report.html")
    assert "partial" in tab.inner_text("header .warning")
    assert tab.inner_text("#not-checked p") == "Checks that did not run are not listed."
    assert tab.locator(".failed").count() == 0


def test_users_text_stays_text(folder, opened, tmp_path):
    text = f"</script></pre><img src=x onerror=alert(1)>\"'{{{{7*7}}}}%zz {HOSTILE.splitlines()[0]}"
    real = read_results(folder).results[0]
    heat = real.outputs[0].error_map.model_copy(update={"sample": {"values": text}})
    named = real.outputs[0].model_copy(update={"name": text, "by_values": {text: (1, 2)}, "error_map": heat})
    failure = Failure(output=text, kind=text, detail=text, known=text, link="javascript:alert(1)")
    keys = {"case": text, "dtype": text, "device": text, "reason": text, "replay": text, "outputs": [named]}
    keys |= {"subject": text, "reference": text}
    results = [
        result(id=f"{text}{status}", status=status, variant=status, failures=[failure], notes=[text], **keys)
        for status in ("failed", "known", "skipped")
    ]
    files.write_reports(Run(started=text, results=results, deferred={text: text}), tmp_path)
    tab = opened(tmp_path / "report.html")
    assert rows(tab)[0] == f"{text} (failed)"
    assert open_check(tab, f"{text}known").locator("#replay").text_content() == text
    assert (tab.locator("script").count(), tab.locator("img, a:not([href^='#'])").count()) == (1, 0)


def test_results_of_format_1_open_without_plots(opened, tmp_path):
    run = read_results(ROOT / "tests/stored/results_1.json")
    files.write_reports(run, tmp_path)
    tab = opened(tmp_path / "report.html")
    for stored in run.results:
        dialog = open_check(tab, stored.id)
        assert dialog.locator("[aria-label=Outputs] td:first-child").count() == len(stored.outputs)
        assert set(kinds_of_plots(tab)) <= {"limit"}


def test_5000_checks_make_under_10_mb(folder):
    """Each has figures of its own, since copies would compress to nothing."""
    chance, letters = random.Random(0), (HEAT_LEVELS * 5).encode()[:256]

    def shaken(value):
        if isinstance(value, dict):
            return {key: shaken(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [shaken(item) for item in value]
        if value == "cells":
            return chance.randbytes(520).translate(letters).decode()
        return chance.random() * 10 ** chance.randint(-9, 0) if isinstance(value, float) else value

    model = read_results(folder).results[0].model_dump()
    for summary in model["outputs"]:
        summary["by_length"] = {name: [(2**power, 1.0, 1.0) for power in range(7)] for name in "BK"}
        summary["by_values"] = dict.fromkeys("abcdefgh", (1.0, 1.0))
        summary["error_map"]["cells"] = "cells"
    results = [{**shaken(model), "id": f"case_{n}[bf16-cpu]", "case": f"case_{n}"} for n in range(5000)]
    assert len(page.render(Run.model_validate({"results": results})).encode()) < 10**7


def test_a_scans_page(opened, tmp_path):
    name = "<img src=x onerror=alert(1)>"
    model = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.GELU())
    model.add_module(name, torch.nn.Softmax(-1))
    scan = harness.scan(model, torch.linspace(-1, 1, 90).view(10, 9), dtype="fp32")
    write_scan(scan, tmp_path)
    tab = opened(tmp_path / "scan.html", 360)
    assert tab.locator("[data-plot=depth]").last.locator("circle").count() == 3
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    tab.click("#layers button:text-is('impact')")
    ranked = [layer.name for layer in sorted(scan.layers, key=lambda layer: -layer.impact)]
    assert tab.locator("#layers td:first-child").all_text_contents() == ranked
    tab.fill("#search", "softmax")
    assert tab.locator("#layers td:first-child:visible").all_text_contents() == [name]
