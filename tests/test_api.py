"""halotune.api runs inside someone else's program, so it must leave the process as it found it."""

import gc
import signal
import sys

import pytest

from halotune import api
from halotune.core.errors import HalotuneError
from halotune.runs.validation import defaults
from halotune.runtime.signals import STOP_SIGNALS
from tests.support import tiny
from tests.support.runs import Run


@pytest.fixture
def config(tmp_path, llama):
    config = defaults() | {
        "loss": {"_target_": "halotune.trainers.losses.imitation.SFT"},
        "datasets": [str(tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.sample_pairs(8)))],
        "test_fraction": 0.25,
        "report_replies": 0,
        "precision": "fp32",
        "lr": 0.01,
        "cache_dir": str(tmp_path),
        "exp_name": "run",
    }
    config["model"] |= {"name_or_path": str(llama), "batch_size": 4}
    return config


@pytest.fixture
def host_program(monkeypatch):
    """Arguments and signal handlers of its own, which a reset to Python's defaults would lose."""
    monkeypatch.setattr(sys, "argv", ["notebook.py", "--port=1", "lr=oops"])
    handlers = {number: signal.signal(number, lambda *_: None) for number in STOP_SIGNALS}
    was_enabled = gc.isenabled()
    yield
    (gc.enable if was_enabled else gc.disable)()
    for number, handler in handlers.items():
        signal.signal(number, handler)


def process_state():
    return {
        "argv": list(sys.argv),
        "gc": (gc.isenabled(), gc.get_threshold()),
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
    }


@pytest.mark.parametrize("set_gc", [gc.enable, gc.disable], ids=["gc on", "gc off"])
def test_a_run_leaves_the_process_as_it_was(config, host_program, set_gc, tmp_path, monkeypatch):
    set_gc()
    before = process_state()
    with monkeypatch.context() as patch:
        # The count of frozen objects cannot be compared, since it falls whenever one of them is freed.
        for name in ("freeze", "unfreeze"):
            patch.setattr(gc, name, lambda name=name: pytest.fail(f"gc.{name} was called"))
        metric = api.run(config)
    assert process_state() == before
    run = Run(tmp_path / "run")
    assert metric == run.summary["eval_after"]["eval/loss"]
    assert run.json("run.json")["arguments"] == []


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"shedule": "linear"}, "Did you mean schedule"),
        ({"lr": -1}, "lr=-1 is not valid"),
        ({"datasets": ["missing.jsonl"]}, "missing.jsonl"),
    ],
    ids=["unknown setting", "bad value", "missing file"],
)
def test_a_mistake_raises_instead_of_exiting(config, host_program, mistake, message):
    before = process_state()
    with pytest.raises(HalotuneError, match=message) as raised:
        api.run(config | mistake)
    assert raised.value.status == 2
    assert process_state() == before


def test_a_failure_in_training_raises_and_restores_the_signal_handlers(config, host_program):
    before = process_state()
    with pytest.raises(HalotuneError) as raised:
        api.run(config | {"lr": 1e30, "n_epochs": 4})
    assert raised.value.status == 1
    assert process_state() == before
