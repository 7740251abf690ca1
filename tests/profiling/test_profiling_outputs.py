"""The command's comparisons, and what it writes: text and a trace."""

import itertools
import json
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


@pytest.mark.parametrize("tries", [True, False])
def test_advice_that_is_a_setting_is_tried_unless_that_is_turned_off(profile, tries):
    options = "--seconds", 0.3, "--json", *["--no-trials"] * (not tries)
    advice = profile("slow_storage", *options)["advice"]
    (more,) = (piece for piece in advice if "workers" in piece["setting"])
    assert more["measured"] == tries and f"={more['setting']['workers']}" in more["change"]
    assert not any(piece["measured"] for piece in advice if "storage" in piece["change"])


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
        ["--trial-seconds", 1, "--no-trials"],
        ["--html", "no/page.html"],
    ],
)
def test_an_option_that_cannot_apply_is_refused(profile, options):
    assert options[0] in profile("slow_storage", *options, status=2)


def test_names_stay_text_in_the_terminal_and_the_trace_is_well_formed(profile, tmp_path):
    text = profile("with_markup", "--epochs", 1, "--no-trials", "--trace", tmp_path / "trace.json")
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
