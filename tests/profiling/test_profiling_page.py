"""The report's page, in a real browser."""

import shutil

import pytest

from mploader.cli import report as terminal
from mploader.profiling import report
from mploader.profiling.measure import Loop, profile
from mploader.profiling.page_export import write_page

cases = pytest.importorskip("profiling_cases")
webdriver = pytest.importorskip("selenium.webdriver")

FLAGS = (
    "headless=new",
    "no-sandbox",  # it does not start as root otherwise
    "disable-dev-shm-usage",
    "disable-background-networking",
    "disable-component-update",
    "no-proxy-server",
    "host-resolver-rules=MAP * ~NOTFOUND",
)
PIXELS = """const canvas = document.querySelector("canvas");
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    return [...new Set(new Uint32Array(pixels.buffer))]"""


@pytest.fixture(scope="module")
def result():
    """A real run, with the figures of every option added."""
    result = profile(cases.with_markup(), Loop(epochs=1))
    trials = [
        {"workers": n, "prefetch": 2, "executor": "persistent", "samples_per_s": rate, "runs": 3}
        for n, rate in [(0, 720_000), (1, 900_000), (2, 980_000), (4, 950_000), (64, 400_000)]
    ]
    rank = {"batches": 6, "wait_share": 1.0, "bottleneck": "reading (Files)"}
    result.figures |= {
        "target": "train.py:" + cases.MARKUP,
        "pipeline": "DataLoader of Files\n$report",
        "ranks": [rank | {"rank": n, "samples_per_s": rate} for n, rate in enumerate([40, 10])],
        "rank": 1,
        "balance": 0.25,
        "total_samples_per_s": 50,
        "bad_samples": {"total": 62, "samples": [{"text": f"skipped {n}.jpg"} for n in range(31)]},
        "sweep": {
            "trials": trials,
            "best": trials[2],
            "present_samples_per_s": 1e6,
            "speedup": 0.98,
            "arguments": "num_workers=2",
        },
        "against": {
            "same_batches": False,
            "first_difference": 0,
            "note": "fuse=True draws its own random numbers",
            "samples_per_s": {"mploader": 1234, "torch": 617},
            "ratio": 2,
            "ratio_min": 1.9,
            "ratio_max": 2.1,
            "rounds": 3,
        },
    }
    return result


@pytest.fixture
def page(result, tmp_path):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*FLAGS, f"user-data-dir={tmp_path / 'browser'}"):
        options.add_argument(f"--{flag}")
    write_page(result, path := tmp_path / "page.html")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.set_network_conditions(offline=True, latency=0, throughput=0)
        show(browser, 1280, "light")
        browser.get(path.as_uri())
        yield browser


def show(page, width, theme):
    size = {"width": width, "height": 1600, "deviceScaleFactor": 1, "mobile": False}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    scheme = {"name": "prefers-color-scheme", "value": theme}
    page.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})
    page.execute_async_script(  # a change is noticed in one frame, and drawn in the next
        "const next = requestAnimationFrame; next(() => next(() => next(arguments[0])))"
    )


def text(page, selector):
    return page.find_element("css selector", selector).get_property("textContent")


def test_the_terminal_labels_ranks_cut_lists_and_a_sweep_that_gained_nothing(result):
    said = "\n".join(terminal.lines_of(report.of_profile(result.figures, 10)))
    for words in (
        "50 samples/s in all ranks",
        "25% of the fastest",
        "Stages of rank 1",
        "Bad samples: 31",
        "These are the first 10.",
        "0.98x",
        "Keep the present setting",
        "fuse=True draws its own",
        "1,234  mploader",
        "617  torch",
    ):
        assert words in said


def test_the_page(page, result):
    """One test, since a browser is slow to start."""
    says_all_that_the_terminal_says(page, result)
    has_a_timeline_that_zooms_and_names_its_spans(page)
    follows_the_theme(page)
    fits_a_phone(page)
    assert [line for line in page.get_log("browser") if "getImageData" not in line["message"]] == []
    assert page.execute_script("return performance.getEntriesByType('resource')") == []


def says_all_that_the_terminal_says(page, result):
    for section in report.of_profile(result.figures, 100):
        shown = text(page, f"#{section.key}")
        parts = [section.title, section.code, *section.notes, *section.items]
        parts += ["".join(row) for row in (*section.facts.items(), section.header, *section.rows)]
        assert [part for part in parts if part not in shown] == []
    assert len(page.find_elements("css selector", "#bad li")) == 31
    assert len(page.find_elements("css selector", "#sweep circle")) == 5
    assert page.title == "mploader profile" and not page.find_elements("tag name", "img")
    assert text(page, "#stages td:last-child") == "step" + cases.MARKUP


def has_a_timeline_that_zooms_and_names_its_spans(page):
    canvas = page.find_element("tag name", "canvas")
    width, height = canvas.size["width"], canvas.size["height"]

    def at(x, y):
        actions = webdriver.ActionChains(page, duration=0)
        return actions.move_to_element_with_offset(canvas, x - width // 2, y - height // 2)

    def span():
        return [float(canvas.get_attribute(f"data-{end}")) for end in ("from", "to")]

    whole, colours = span(), set(page.execute_script(PIXELS))
    assert 0xFF0A71E8 in colours  # the first stage's
    at(150, 8).perform()
    assert "Epoch 1 starts" in text(page, "#pointed")
    at(width // 2, height - 30).perform()
    assert "slowest sample is file" + cases.MARKUP in text(page, "#pointed")

    at(width // 2, 8).click_and_hold().move_by_offset(100, height + 40).perform()
    assert set(page.execute_script(PIXELS)) - colours and span() == whole  # the range is drawn
    webdriver.ActionChains(page).release().perform()
    for _ in range(2):
        before = span()
        assert whole[0] < before[0] < before[1] < whole[1]
        at(width // 2, 8).click_and_hold().move_by_offset(20, 0).release().perform()
        assert before[0] < span()[0] < span()[1] < before[1]
        labels = canvas.get_attribute("data-labels").split("|")
        assert len(set(labels)) == len(labels) > 2
    at(width // 2, 8).double_click().perform()
    assert span() == whole


def follows_the_theme(page):
    light_lane, dark_lane = 0xFFE8E1DD, 0xFF483B34
    assert light_lane in page.execute_script(PIXELS)
    show(page, 1280, "dark")
    assert {light_lane, dark_lane} & set(page.execute_script(PIXELS)) == {dark_lane}


def fits_a_phone(page):
    show(page, 390, "light")
    assert page.execute_script("return document.documentElement.scrollWidth") <= 390
    assert page.find_element("css selector", "#stages td:last-child").size["width"] > 150
    overlapping = """const boxes = [...document.querySelectorAll("svg text")]
            .map(label => label.getBoundingClientRect());
        return boxes.some((a, n) => boxes.slice(0, n).some(
            b => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom))"""
    assert not page.execute_script(overlapping)
