"""`report.html`, in Chromium."""

import random
import shutil
import time

import pytest
import torch
from support import HOSTILE, ROOT, made_once, result

import harness
from harness.reports import files, page
from harness.reports.scan import write_scan
from harness.results.records import Failure
from harness.results.run import Run, read_results

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    cases = [
        harness.Case(name="linear", op=torch.nn.functional.linear, inputs={"x": ["B", "K"], "w": [3, "K"], "b": [3]}),
        harness.Case(name="wrong", op=lambda x: x.tanh() * 1.05, reference=torch.tanh, inputs={"x": ["N"]}),
        harness.Case(name="absent", op=torch.abs, inputs={"x": [3]}, requires="no_such_module"),
        harness.Case(name="sgd", optimizer=torch.optim.SGD, reference="sgd", intermediates="low", steps=4),
    ]

    def make(out):
        results = [
            result
            for case in cases
            for result in harness.run(case, dtype="bf16,fp32", device="cpu", depth="quick", isolate=False)
        ]
        files.write_reports(Run(results=results), out)

    return made_once(tmp_path_factory, "page", make)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if CHROMIUM is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def opened(browser):
    """Opens a file. The page must raise no error, and ask for nothing else."""
    trouble, context = [], browser.new_context(offline=True)

    def open_file(path, width=1280):
        tab = context.new_page()
        tab.set_viewport_size({"width": width, "height": 800})
        for event in ("pageerror", "console", "dialog"):
            tab.on(event, lambda message: trouble.append(message))
        tab.on("request", lambda request: request.url.startswith((path.as_uri(), "blob:")) or trouble.append(request))
        tab.goto(path.as_uri())
        return tab

    yield open_file
    context.close()
    assert trouble == []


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
    wait_until(tab, "document.querySelector('dialog[open] h2')?.textContent", name)
    return tab.locator("dialog")


def test_it_opens_with_what_failed_and_what_was_not_checked(folder, opened):
    tab = opened(folder / "report.html")
    assert tab.locator("main h2").all_text_contents() == ["What failed", "What was not checked", "Checks"]
    assert "FAILED wrong[bf16-cpu]" in tab.inner_text("#what-failed")
    assert "requires no_such_module" in tab.inner_text("#not-checked")
    signs = [text[0] for text in tab.locator(".grid td a").all_text_contents()]
    assert "".join(signs) == "✓✓✗✗\N{EN DASH}\N{EN DASH}✓✓"


def test_search_filters_and_order(folder, opened):
    tab = opened(folder / "report.html")
    tab.fill("#search", "SG bf16")
    assert (rows(tab), tab.inner_text("#shown")) == (["sgd"], "1 check")
    tab.fill("#search", "")
    tab.select_option("#status", "passed")
    tab.select_option("#dtype", "fp32")
    assert (rows(tab), tab.locator(".grid td:visible").count()) == (["linear", "sgd"], 2)
    tab.select_option("#status", "")
    tab.select_option("#order", "name")
    assert rows(tab) == ["absent", "linear", "sgd", "wrong"]
    tab.click("th[data-dtype=fp32] button")
    assert rows(tab)[::3] == ["wrong", "absent"]


@pytest.mark.parametrize("width", [1280, 360])
def test_a_check_opens_to_its_plots(folder, opened, width):
    tab = opened(folder / "report.html", width)
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    for _ in range(2):
        tab.click(".grid td a")
        tab.wait_for_selector("dialog[open]")
        kinds = tab.locator("figure").evaluate_all("all => all.map(figure => figure.dataset.plot)")
        assert kinds == ["ulps", "length", "length", "values", "three-way"]
        assert tab.locator("[data-plot=length] .bound").count() == 2
        assert "rtol allowed" in tab.inner_text("dialog")
        assert tab.evaluate("document.querySelector('dialog').scrollWidth") <= width
        tab.keyboard.press("Escape")
        wait_until(tab, "location.hash", "#_")
    assert open_check(tab, "wrong[fp32-cpu]").locator("[data-plot=length] .over").count() == 2
    assert open_check(tab, "sgd[bf16-cpu]").locator("[data-plot=drift] circle").count() == 4
    assert "NaN" not in tab.inner_html("dialog")


def test_users_text_stays_text(folder, opened, tmp_path):
    text = f"</script></pre><img src=x onerror=alert(1)>\"'{{{{7*7}}}}%zz {HOSTILE.splitlines()[0]}"
    real = read_results(folder).results[0]
    named = real.outputs[0].model_copy(update={"name": text, "by_values": {text: (1, 2)}})
    failure = Failure(kind="accuracy", detail=text, known=text, link="javascript:alert(1)")
    keys = {"case": text, "dtype": text, "device": text, "reason": text, "replay": text, "outputs": [named]}
    results = [
        result(id=f"{text}{status}", status=status, variant=status, failures=[failure], notes=[text], **keys)
        for status in ("failed", "known", "skipped")
    ]
    files.write_reports(Run(results=results, deferred={text: text}), tmp_path)
    tab = opened(tmp_path / "report.html")
    assert rows(tab)[0] == f"{text} (failed)"
    assert open_check(tab, f"{text}known").locator("#replay").text_content() == text
    assert (tab.locator("script").count(), tab.locator("img, a:not([href^='#'])").count()) == (1, 0)


def test_results_of_format_1_have_fewer_plots(opened, tmp_path):
    run = read_results(ROOT / "tests/stored/results_1.json")
    files.write_reports(run, tmp_path)
    tab = opened(tmp_path / "report.html")
    for stored in run.results:
        assert open_check(tab, stored.id).locator("figure").count() == bool(stored.outputs)


def test_5000_checks_make_under_10_mb(folder):
    """Each has figures of its own, since copies would compress to nothing."""
    chance = random.Random(0)

    def shaken(value):
        if isinstance(value, dict):
            return {key: shaken(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [shaken(item) for item in value]
        return chance.random() * 10 ** chance.randint(-9, 0) if isinstance(value, float) else value

    model = read_results(folder).results[0].model_dump()
    for summary in model["outputs"]:
        summary["by_length"] = {name: [(2**power, 1.0, 1.0) for power in range(7)] for name in "BK"}
        summary["by_values"] = dict.fromkeys("abcdefgh", (1.0, 1.0))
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
