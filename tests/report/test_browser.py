"""The HTML report in headless Chromium."""

import json
import shutil
from pathlib import Path

import pytest

from regression.cli import main
from regression.report import store, sweep
from regression.report.history import History
from tests.support.entries import comparison, failing, nights, passing, write_report

pytestmark = pytest.mark.needs("chromium")

SWEEP = Path(__file__).parents[1] / "released/written_by_a5a3be4/sweep.json"
CONTRAST = """(element) => {
  const luminance = (colour) => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map((each) => ((each / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const ratio = luminance(getComputedStyle(element).color) /
    luminance(getComputedStyle(document.body).backgroundColor);
  return ratio;
}"""


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of some entries. Afterwards, it must have loaded nothing else and logged no error."""
    problems, pages = [], []

    def open_report(entries, fragment="", templates=None, **options):
        """With no entries, the report is already there."""
        if entries:
            write_report(tmp_path, entries, templates=templates)
        url = (tmp_path / "index.html").as_uri()
        pages.append(page := browser.new_page(offline=True, **options))
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
        page.goto(url + fragment)
        return page

    yield open_report
    for page in pages:
        page.close()
    assert problems == []


def names(page):
    return page.locator(".case:not([hidden]) .name").all_text_contents()


def test_the_overview_comes_first_with_each_reason_on_its_row(show):
    excused = [passing("b", outcome="xfailed", reason="erratum 12", failures=["csim differs"])]
    excused.append(passing("a", outcome="skipped", reason="no board", stages={}))
    page = show([failing(), passing(warnings=["'scores' is all 0"]), *excused])
    assert page.locator(".case[open]").count() == 0
    rows = page.locator(".case > summary").all_inner_texts()
    for row, reason in zip(
        rows, ["ties rounded", "erratum 12", "'scores' is all 0", "no board"], strict=True
    ):
        assert reason in row


def test_an_opened_failure_has_its_cause_and_plots(show):
    page = show([passing("a"), failing("z", {"reproducer": "failures/z #1"}, cpu_nodes=["erf"])])
    assert names(page) == ["z-int8", "a-int8"]
    page.click(".name")
    page.wait_for_selector(".plot")
    text = page.locator(".case[open]").inner_text()
    for expected in ("First bad layer in hardware: conv2", "ties rounded to even", "pytest cases/z"):
        assert expected in text
    for expected in ("12,000", "1.4 KiB", "erf", "0.27.0", "unicorn (emulated)"):
        assert expected in text
    assert page.locator(".heat-map rect").count() == 2
    assert page.locator(".plot text.marked").text_content() == "conv2"
    heights = [dot.bounding_box()["y"] for dot in page.locator(".plot .series-0 circle").all()]
    assert len(set(heights)) == 4
    assert heights == sorted(heights), "a falling SNR must go down the page"
    assert page.locator(".divergence a").get_attribute("href") == "./failures/z%20%231/README.md"


def test_each_cause_is_shown_once_and_its_repeats_are_folded(show):
    entry = failing()
    (first,) = entry["divergences"]
    entry["divergences"] += [first | {"node": "conv3"}, first | {"node": "pool", "cause": "unknown"}]
    page = show([entry])
    assert page.locator(".cause:visible").all_text_contents() == [
        f"Cause: {first['cause']}",
        "Cause: unknown",
    ]
    page.click(".alike summary")
    assert "Also wrong in isolation in hardware: conv3" in page.locator(".alike").inner_text()


def test_a_link_opens_a_streaming_case_with_its_drift(show):
    drift = comparison("float", "fixed", 20.0, snr_db_by_step=[None, 40.0, 30.0, None, 20.0])
    page = show([passing("a"), passing("zoo/dtln é", comparisons=[drift], layers=0)], "#zoo/dtln é-int8")
    assert "Drift over time" in page.locator(".case[open]").inner_text()
    assert page.locator(".plot circle").count() == 3


def test_names_stay_text(show):
    name = """</script><img src=x onerror="console.log(1)">'{{ 7 * 7 }}<!--&amp;"""
    keys = ("node", "tensor", "cause", "pattern", "platform_toml", "reproducer")
    entry = failing(name, dict.fromkeys(keys, name), cpu_nodes=[name], failures=[name], command=name)
    entry |= {"tags": [name], "versions": {name: name}, "device": name}
    entry["layers"][0] |= {"node": name, "op": name}
    page = show([entry | {"warnings": [name]}, passing(name, platform="z")])
    page.click(".link")
    assert names(page) == [f"{name}-int8", f"{name}-z"]
    assert page.locator(".cause").text_content() == f"Cause: {name}"
    assert page.locator("img").count() == 0


def test_a_thousand_cases_are_drawn_only_when_opened_and_can_be_filtered(show):
    page = show(
        [failing("bad"), *(passing(f"case{index}", tags=[f"t{index % 10}x"]) for index in range(999))]
    )
    assert page.locator(".plot").count() == 0
    page.fill("#filter", "T3X case99")
    assert names(page) == ["case993-int8"]
    page.click(".case:not([hidden]) .name")
    page.wait_for_selector(".case:not([hidden]) .plot")
    page.fill("#filter", "")
    page.click("button[value=failed]")
    assert names(page) == ["bad-int8"]
    assert page.locator("output").text_content() == "1 of 1000 shown"


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_contrast_in_both_themes(show, scheme):
    page = show([failing(), passing(outcome="skipped")], color_scheme=scheme)
    for selector in ("body", ".muted", ".cell.passed", ".cell.failed", ".badge.skipped"):
        ratio = page.locator(selector).first.evaluate(CONTRAST)
        assert (ratio if scheme == "dark" else 1 / ratio) > 4.5


def test_the_verdict_shows_with_scripts_off(show):
    text = show([failing()], java_script_enabled=False).locator("body").inner_text()
    for expected in ("1 of 1 case failed", "FAIL 41.2 dB emulated", "cause: ties rounded to even", "3 of 20"):
        assert expected in text


def test_the_filter_finds_drift_and_ordinary_nodes_and_drift_is_on_its_row(show, tmp_path):
    nights(
        tmp_path, [passing("a"), passing("b", layers=9)], [passing("a", snr_db=20.0), passing("b", layers=9)]
    )
    page = show(None)
    assert "31.5 dB → 20.0 dB" in page.locator("#a-int8 > summary").inner_text()
    for words, found in (("drift", "a-int8"), ("conv8", "b-int8")):
        page.fill("#filter", words)
        assert names(page) == [found]


def test_links_reach_a_filtered_out_case_and_back_restores_the_filter(show):
    page = show([failing("a"), passing("b"), passing("c")])
    page.click("button[value=passed]")
    page.fill("#filter", "b-int8")
    page.evaluate("location.hash = 'a-int8'")
    page.wait_for_selector("#a-int8 .cause")
    page.go_back()
    page.wait_for_selector("#a-int8", state="hidden")
    assert (page.input_value("#filter"), names(page)) == ("b-int8", ["b-int8"])
    page.click("#b-int8 .link")
    assert page.url.endswith("#b-int8?q=b-int8&only=passed")
    page.reload()
    assert names(page) == page.locator(".case[open] .name").all_text_contents() == ["b-int8"]


def test_the_history_is_drawn_and_says_when_a_change_began(show, tmp_path):
    slow = passing(instructions=193_200_000, versions={"tvm": "0.28.0"})
    nights(tmp_path, [passing()], [passing()], [slow], [slow])
    page = show(None)
    assert page.locator(".trend b").all_text_contents() == [
        "SNR",
        "Accuracy",
        "Instructions",
        "Working memory in bytes",
        "Stored memory in bytes",
    ]
    heights = [dot.bounding_box()["y"] for dot in page.locator(".trend").nth(2).locator("circle").all()]
    assert heights[0] == heights[1] > heights[2] == heights[3]
    for expected in ("run 3,", "commit 33333333", "(21 times)", "tvm 0.27.0 → 0.28.0"):
        assert expected in page.locator(".events").inner_text()


def test_layers_say_their_samples_and_show_cycles_beside_instructions(show):
    entry = passing(layer_samples=2)
    entry["layers"][1]["cycles"] = 4321.0
    page = show([entry])
    assert "measured on 2 samples. Comparisons use up to 16" in page.locator(".body").inner_text()
    table = page.locator(".panel", has_text="Layers (4)")
    assert {"cycles", "instructions"} <= set(table.locator("th").all_text_contents())
    assert "4,321" in table.inner_text()


def test_a_models_platforms_stand_side_by_side(show):
    page = show([passing(), passing(platform="npu", snr_db=12.0), passing("alone")])
    snr = page.locator("#side-by-side tr", has_text="SNR").locator("td")
    assert snr.all_text_contents() == ["31.5 dB", "12.0 dB"]
    page.click("#side-by-side a:text('npu')")
    assert "31.5 dB" in page.locator("#kws-npu .chips").inner_text()


@pytest.mark.parametrize("width", [390, 1024])
def test_hundreds_of_long_names_fit_the_screen_and_no_message_is_clipped(show, tmp_path, width):
    long = "model/" + "functional_1/depthwise_conv2d;" * 8
    bad = failing(long, {"node": long, "tensor": long}, failures=[long, "a line\n" * 60], command=long)
    bad |= {"cpu_nodes": [long] * 30, "warnings": [long], "device": long}
    bad["layers"][0]["node"] = long
    entries = [bad, passing(long, platform=long), *(passing(f"{long}{index}") for index in range(300))]
    nights(tmp_path, entries[:2], entries)
    page = show(None, viewport={"width": width, "height": 800})
    page.click(".link")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    clipped = "a => a.filter(e => e.scrollHeight + e.scrollWidth > e.clientHeight + e.clientWidth + 1)"
    assert page.locator(".case[open] :is(pre, .why, .remark, td)").evaluate_all(clipped) == []


def test_a_cell_breaks_no_word_on_a_small_laptop(show):
    entry = passing()
    entry["stages"]["csim"]["status"] = "deselected"
    entry["comparisons"] = entry["comparisons"][:2]
    page = show([entry], viewport={"width": 1024, "height": 800})
    lines = "e => { const r = new Range(); r.selectNode(e.firstChild); return r.getClientRects().length }"
    assert page.locator("summary").get_by_text("deselected").evaluate(lines) == 1


def test_the_top_of_the_page_says_what_is_new_after_a_week_of_trouble(show, tmp_path):
    def night(flaky, slowed, broken="passed"):
        return [passing("flaky", outcome=flaky), slowed, passing("broken", outcome=broken)]

    unbuilt = passing("slowed", outcome="error", stages={}, comparisons=[], memory={})
    slow = passing("slowed", instructions=46_000_000)
    runs = [night("failed", passing("slowed")), night("passed", unbuilt), night("failed", unbuilt)]
    nights(tmp_path, *runs, night("passed", slow, "failed"))
    page = show(None, "#slowed-int8")
    assert page.inner_text("#news") == "New: 1 case with a new failure, 2 cases fixed, 1 case got worse."
    assert "by turns" in page.inner_text("#flaky-int8 > summary")
    assert "in commits 11111111..44444444" in page.inner_text("#slowed-int8 > summary")
    banded = page.locator(".trend:has(rect.marked) b")
    assert banded.all_text_contents() == ["Instructions"]
    nights(tmp_path, night("passed", slow, "failed"), first=5)
    assert show(None).inner_text("#news") == "Nothing is new."


def test_runs_of_one_day_are_told_apart_and_a_compiled_file_is_stored_memory(show, tmp_path):
    entry = passing(memory={"compiled_bytes": 4096})
    earlier = store.assemble([entry])
    earlier["created"] = f"{earlier['created'][:10]}T00:00:00+00:00"
    History(tmp_path / "history").add([earlier])
    store.save_json(tmp_path / "night/results.json", store.assemble([entry]))
    main(["report", "merge", str(tmp_path / "night"), f"--out={tmp_path}", f"--history={tmp_path}/history"])
    chart = show(None).locator(".trend", has_text="compiled")
    assert chart.locator("b").inner_text() == "Stored memory in bytes"
    first, second = chart.locator("text[transform]").all_text_contents()
    assert first != second
    assert "00:00" in first


def test_only_a_node_that_was_shown_wrong_is_red(show):
    page = show([failing("a", {"node": "conv1 to conv2", "suspects": ["conv1", "conv2"]})])
    layers = page.locator(".panel", has_text="Layers (4)")
    assert layers.locator("tr.failed").count() == page.locator(".plot rect.marked").count() == 0
    assert layers.locator("tr.suspected td:nth-child(2)").all_text_contents() == ["conv1", "conv2"]


def test_the_layers_that_a_failure_names_are_marked(project, show, tmp_path):
    project.case(stages=["fixed"], text="[tolerance.fixed]\nmin_snr_db = 99")
    project.run(f"--regression-report={tmp_path}").assert_outcomes(failed=1)
    page = show(None)
    marked = page.locator("tr.costly td:nth-child(2)").all_text_contents()
    assert marked
    assert all(repr(name) in page.inner_text(".failure") for name in marked)
    assert page.locator(".plot text.costly").all_text_contents() == marked


@pytest.mark.parametrize("width", [390, 1280])
def test_layers_sort_by_any_column_and_show_their_figures(show, width):
    entry = passing()
    entry["layers"][0]["node"] = "functional_1/depthwise_conv2d;" * 3
    del entry["layers"][1]["isolated_snr_db"]
    page = show([entry], viewport={"width": width, "height": 800})
    table = page.locator(".panel", has_text="Layers (4)")
    for order in (["3", "1", "4", "2"], ["1", "4", "3", "2"]):
        table.get_by_role("button", name="alone").click()
        assert table.locator("td:first-child").all_text_contents() == order
    box = table.get_by_text("45.0 dB").bounding_box()
    assert box["x"] + box["width"] <= width


def test_a_link_to_a_case_that_did_not_run_says_so(show):
    page = show([passing("a"), passing("b")], "#zoo/gone%-int8")
    assert 'no case named "zoo/gone%-int8"' in page.inner_text("#not-here")
    page.click("#a-int8 .link")
    assert page.locator("#not-here").is_hidden()


def test_platforms_side_by_side_keep_their_reference_and_sizes(show):
    entries = [passing(), passing(platform="npu")]
    for entry in entries:
        entry["stages"]["float"]["label"] = "quantised reference"
    entries[1]["stages"]["csim"]["counters"]["compiled_bytes"] = 2048
    text = show(entries).inner_text("#side-by-side")
    for expected in ("SNR against quantised reference", "48.8 KiB", "2.0 KiB"):
        assert expected in text


def test_each_metric_has_a_baseline_and_a_chart(show, tmp_path):
    def measured(**metrics):
        entry = passing(higher_is_better=["map"], lower_is_better=["errors"])
        entry["stages"]["fixed"]["metrics"] = metrics
        return [entry]

    results = nights(tmp_path, measured(map=0.21, errors=0.2, size=3), measured(map=0.2, errors=0.1, size=1))
    assert {change["text"]: change["worse"] for change in results["changes"]} == {
        "fixed map: 0.21 -> 0.2": True,
        "fixed errors: 0.2 -> 0.1": False,
        "fixed size: 3 -> 1": False,
    }
    page = show(None)
    assert {"map", "errors", "size"} <= set(page.locator(".trend b").all_text_contents())
    assert page.locator(".trend:has(rect.marked) b").all_text_contents() == ["map"]


def test_a_sweeps_page_opens_a_finding_and_fits_a_phone(show, tmp_path):
    summary = json.loads(SWEEP.read_bytes())
    summary["findings"].reverse()
    summary["findings"][1] |= {"failure": "3 of 4 <b>differ", "files": ["model.tflite"]}
    summary["missing"] = [{"op": "TILE", "count": 2, "tried": 2, "reasons": ["Didn't find op"]}]
    sweep.write(tmp_path, summary)
    page = show(None, viewport={"width": 390, "height": 800})
    assert page.locator("summary b").all_text_contents() == ["MAX_POOL_2D", "ABS"]
    assert "1 missing" in page.inner_text(".notice")
    page.click("summary")
    assert page.inner_text(".failure") == "3 of 4 <b>differ"
    assert (tmp_path / page.get_attribute(".finding a", "href")).name == "model.tflite"
    page.evaluate("navigator.clipboard.writeText = (text) => { window.copied = text }; 0")
    page.click(".command button")
    assert page.evaluate("copied") == f"regression check {tmp_path}/findings/max_pool_2d-larger"
    box = page.locator("#conformance .badge.failed").bounding_box()
    assert box["x"] + box["width"] <= page.evaluate("document.documentElement.scrollWidth") == 390
