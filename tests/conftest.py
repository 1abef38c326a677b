import atexit
import gc
import os
import sys
from collections import namedtuple
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

# The tests run in several processes at once, on models too small to gain from threads.
os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
# With several GPUs in sight, a run would start a process for each. TF32 is too coarse for the tests' tolerances.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
os.environ |= {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}

import numpy as np
import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from halotune.cli import main
from halotune.commands.job import plan_job
from tests.support import overhead, tiny
from tests.support.runs import Run, on_the_cpu, overrides

overhead.remove()
os.fsync = lambda _: None  # No test cuts the power.
atexit.register(gc.unfreeze)  # Or the frozen objects are never freed, which triton reports as a leak.

ReadRow = namedtuple("ReadRow", "prompt reply desirable tokens")

hypothesis_settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
hypothesis_settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: hides the GPU, which a test otherwise uses if the machine has one")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Each run collects garbage, and would otherwise walk through the million objects that imports have made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _gpu_hidden_if_marked(request):
    with on_the_cpu() if request.node.get_closest_marker("cpu") else nullcontext():
        yield


@pytest.fixture(scope="session", autouse=True)
def _caches_of_their_own(tmp_path_factory):
    """Also for the processes that tests start."""
    folder = tmp_path_factory.mktemp("caches")
    os.environ |= {"HALOTUNE_CACHE": str(folder / "tokens"), "HF_DATASETS_CACHE": str(folder / "datasets")}


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def arguments(tmp_path, llama):
    """The command line for a run on these rows: a list of dicts, a path, or a dataset's name."""
    numbers = count()

    def make(loss, rows, settings=None):
        number = next(numbers)
        data = tiny.write_jsonl(tmp_path / f"data{number}.jsonl", rows) if isinstance(rows, list) else rows
        usual = {"loss": loss, "model": "hf", "model.name_or_path": llama, "datasets": [data], "precision": "fp32"}
        settings = usual | {"cache_dir": tmp_path / "runs", "exp_name": f"run{number}"} | (settings or {})
        return overrides(settings), Run(tmp_path / "runs" / str(settings["exp_name"]))

    return make


@pytest.fixture
def train(arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["halotune"])

    def run(loss, rows, settings=None):
        command, result = arguments(loss, rows, settings)
        main(command)
        return result

    return run


def _message_of(command, status, capsys):
    with pytest.raises(SystemExit) as stop:
        command()
    message = capsys.readouterr().err
    assert stop.value.code == status, message
    return message


@pytest.fixture
def run_mode(tmp_path, monkeypatch, capsys):
    """Runs a mode with only the settings that are given. With a `status`, expects it and returns the message."""
    monkeypatch.setattr(sys, "argv", ["halotune"])
    numbers = count()

    def run(mode, rows, settings=None, status=0):
        name = f"{mode}{next(numbers)}"
        data = tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows) if isinstance(rows, list) else rows
        usual = {"mode": mode, "cache_dir": tmp_path / "runs", "exp_name": name, "precision": "fp32"}
        settings = usual | ({"datasets": [data]} if data else {}) | (settings or {})
        if not status:
            main(overrides(settings))
            return Run(tmp_path / "runs" / str(settings["exp_name"]))
        return _message_of(lambda: main(overrides(settings)), status, capsys)

    return run


@pytest.fixture
def fails(train, capsys):
    """Runs, expects this exit status, and returns the message."""

    def run(loss, rows, settings=None, status=2):
        return _message_of(lambda: train(loss, rows, settings), status, capsys)

    return run


@pytest.fixture
def refused(fails, monkeypatch):
    """As `fails`, and no weights may have been loaded."""

    def run(loss, rows, settings=None):
        with monkeypatch.context() as patch:
            patch.setattr("halotune.models.prepare.load_base", lambda *_, **__: pytest.fail("weights were loaded"))
            return fails(loss, rows, settings)

    return run


@pytest.fixture
def read(train, monkeypatch):
    """The training rows in file order, each as its unscored text, its scored text and its label; and the report."""

    def run(loss, rows, settings=None):
        jobs = []
        with monkeypatch.context() as patch:
            patch.setattr("halotune.api.check", lambda given, world: jobs.append(plan_job(given, world.device)))
            train(loss, rows, {"mode": "check", "test_fraction": 0, "shuffle": False} | (settings or {}))
        (job,), found = jobs, []
        corpus, decode = job.data.corpus, job.source.tokenizer.decode
        for index in job.data.sampler.examples.ravel():
            tokens = np.concatenate(corpus.row(index))
            texts = decode(~tokens[tokens < 0]), decode(tokens[tokens >= 0])
            found.append(ReadRow(*texts, bool(corpus.rows["desirable"][index]), tokens.tolist()))
        return SimpleNamespace(rows=found, report=job.data.report, job=job)

    return run
