import os

import numpy as np
import pytest

import mploader as ml
from mploader import config
from mploader.workers import system


def processes(**options):
    rows = ml.NumpySlicesDataset({"n": range(40)}).map(lambda _: os.getpid(), **options)
    return {int(pid) for (pid,) in rows}


@pytest.mark.parametrize(
    ("name", "default", "value", "wrong"),
    [
        ("prefetch_size", 4, 7, 0),
        ("prefetch_epochs", False, True, 1),
        ("executor", "auto", "threads", "fibres"),
        ("multiprocessing_start_method", "fork", "spawn", "clone"),
        ("callback_timeout", 60, 5, 0),
        ("auto_num_workers", False, True, "yes"),
        ("debug_mode", False, True, None),
        ("error_samples_mode", config.ErrorSamplesMode.RETURN, config.ErrorSamplesMode.SKIP, 3),
    ],
)
def test_a_getter_gives_what_was_set_and_a_wrong_value_changes_nothing(name, default, value, wrong):
    get, change = getattr(config, f"get_{name}"), getattr(config, f"set_{name}")
    assert get() == default
    change(value)
    with pytest.raises((TypeError, ValueError)):
        change(wrong)
    assert get() == value


def test_each_limit_on_bad_samples_is_set_alone():
    config.set_error_samples_limit(0.5)
    config.set_error_samples_limit(in_a_row=7)
    with pytest.raises(ValueError, match="share must be from 0 to 1"):
        config.set_error_samples_limit(5)
    assert config.get_error_samples_limit() == (0.5, 7)


def test_debug_mode_runs_functions_here_with_a_seed():
    config.set_debug_mode(True)
    assert processes(num_parallel_workers=2) == {os.getpid()}
    assert config.get_seed() == 1
    config.set_debug_mode(False)
    assert os.getpid() not in processes(num_parallel_workers=2)


def test_automatic_workers_override_the_number_asked_for(monkeypatch):
    monkeypatch.setattr(system, "usable_cpus", lambda: 1)
    assert len(processes(num_parallel_workers=3)) > 1
    config.set_auto_num_workers(True)
    assert len(processes(num_parallel_workers=3)) == 1


@pytest.mark.parametrize(
    "name",
    ["enable_watchdog", "enable_autotune", "auto_offload"],
)
def test_a_setting_with_one_value_refuses_the_other(name):
    value, change = getattr(config, f"get_{name}")(), getattr(config, f"set_{name}")
    change(value)
    with pytest.raises(ValueError, match=f"set_{name}.*cannot apply"):
        change(not value)


def test_a_sampler_tells_its_child_and_the_tightest_num_samples():
    child, parent = ml.RandomSampler(num_samples=3), ml.SequentialSampler(0, 5)
    assert (parent.get_child(), parent.get_num_samples()) == (None, 5)
    assert ml.RandomSampler().get_num_samples() is None
    parent.add_child(child)
    assert (parent.get_child(), parent.get_num_samples()) == (child, 3)
    assert len(list(ml.NumpySlicesDataset({"n": np.arange(9)}, sampler=parent))) == 3
