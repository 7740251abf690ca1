"""The command's comparisons, and what it writes: text, a trace, and a page in a real browser."""

import itertools
import json
import shutil
import sys

import pytest
from click.testing import CliRunner

from mploader.cli import main
from mploader.profiling import sweep

cases = pytest.importorskip("profiling_cases")


@pytest.fixture
def profile(monkeypatch):
    monkeypatch.setattr(sweep, "_MOST_WORKERS", 4)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(case, *options, status=0):
        arguments = ["profile", f"profiling_cases:{case}", *map(str, options)]
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in options else result.output

    return run


def test_a_bare_dataset_gives_torchs_batches(profile):
    options = "--batch-size", 6, "--workers", 1, "--seconds", 0.1, "--against", "torch", "--json"
    found = profile("bare_dataset", *options)["against"]
    assert (found["same_batches"], found["batches_compared"], found["rounds"]) == (True, 8, 3)
    assert 0 < found["ratio_min"] <= found["ratio"] <= found["ratio_max"]


def test_batches_that_differ_are_said_to(profile):
    text = profile("unseeded", "--seconds", 0.05, "--against", "torch")
    assert "DIFFER, first at number 0: two runs of torch's differ too" in text


def test_a_sweep_measures_its_advice(profile):
    figures = profile("slow_storage", "--seconds", 0.2, "--sweep", "--json")
    assert figures["sweep"]["best"]["workers"] > 1
    assert figures["advice"][0]["measured"]
    assert figures["sweep"]["arguments"] in figures["advice"][0]["change"]


def test_ranks_share_the_samples_and_the_slow_one_is_shown(profile):
    figures = profile("uneven_ranks", "--ranks", 2, "--epochs", 1, "--json")
    assert [rank["samples"] for rank in figures["ranks"]] == [24, 24]
    assert figures["rank"] == 1 and figures["balance"] < 1


@pytest.mark.parametrize(
    "options",
    [
        ["--executor", "threads"],
        ["--batch-size", 3],
        ["--raw"],
        ["--ranks", 2, "--sweep"],
        ["--html", "no/page.html"],
    ],
)
def test_an_option_that_cannot_apply_is_refused(profile, options):
    assert options[0] in profile("slow_storage", *options, status=2)


def test_names_stay_text_in_the_terminal_and_the_trace_is_well_formed(profile, tmp_path):
    text = profile("with_markup", "--epochs", 1, "--trace", tmp_path / "trace.json")
    shown = cases.MARKUP.replace("\x1b", r"\x1b")
    assert f"Bottleneck: step{shown}" in text and f"file{shown}" in text and "\x1b" not in text

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    threads = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    assert {"consumer's wait", "worker 0", "worker 1"} <= set(threads)
    spans = [event for event in events if event["ph"] == "X"]
    assert sum(e["dur"] for e in spans if e["name"] == "step" + cases.MARKUP) >= 24 * 20_000
    for thread in threads.values():
        ordered = sorted((e["ts"], e["ts"] + e["dur"]) for e in spans if e["tid"] == thread)
        assert all(a[1] <= b[0] + 1 for a, b in itertools.pairwise(ordered))


@pytest.fixture
def browser(tmp_path):
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (
        "headless=new",
        "no-sandbox",  # it does not start as root otherwise
        "disable-dev-shm-usage",
        "disable-background-networking",
        "disable-component-update",
        "no-proxy-server",
        "host-resolver-rules=MAP * ~NOTFOUND",
        "window-size=1100,1100",
        f"user-data-dir={tmp_path / 'browser'}",
    ):
        options.add_argument(f"--{flag}")

    def open_page(path):
        started.append(webdriver.Chrome(options, webdriver.ChromeService(driver)))
        started[0].set_network_conditions(offline=True, latency=0, throughput=0)
        started[0].get(path.as_uri())
        return started[0]

    started = []
    yield open_page
    for each in started:
        each.quit()


def test_the_page_works_offline_and_names_stay_text(profile, browser, tmp_path):
    from selenium.webdriver import ActionChains

    path = tmp_path / "page.html"
    figures = profile("with_markup", "--seconds", 0.2, "--sweep", "--html", path, "--json")
    page = browser(path)

    def text(selector):
        return page.find_element("css selector", selector).get_property("textContent")

    assert page.get_log("browser") == []
    assert page.execute_script("return performance.getEntriesByType('resource')") == []
    assert page.title == "mploader profile" and not page.find_elements("tag name", "img")
    assert text("#stages td") == "step" + cases.MARKUP
    assert text("#samples td").startswith("file" + cases.MARKUP)
    assert text("#arguments") == figures["sweep"]["arguments"]
    assert len(page.find_elements("css selector", "#sweep circle")) == len(
        figures["sweep"]["trials"]
    )

    canvas = page.find_element("id", "timeline")
    painted = """const c = arguments[0];
        const pixels = c.getContext("2d").getImageData(0, 0, c.width, c.height).data;
        return new Uint32Array(pixels.buffer).includes(0xff0a71e8)"""
    assert page.execute_script(painted, canvas)  # in the first stage's colour
    ActionChains(page).drag_and_drop_by_offset(canvas, 100, 0).perform()
    assert float(canvas.get_attribute("data-from")) > 0
    ActionChains(page).double_click(canvas).perform()
    assert float(canvas.get_attribute("data-from")) == 0
