"""The script that counts the architectures."""

import subprocess
import sys

import pytest

from halotune.models.scorer import Scorer
from tests.support import tiny


@pytest.fixture
def architectures(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("os.environ", {})  # The import sets variables that other tests must not inherit.
        from scripts import architectures
    return architectures


def test_it_prints_each_outcome_and_the_counts():
    command = [sys.executable, "-m", "scripts.architectures", "llama", "mistral", "bloom", "bert"]
    *lines, totals = subprocess.check_output(command, cwd=tiny.ROOT, text=True).splitlines()
    assert [line.split()[1] for line in lines] == ["shared-prefix", "shared-prefix", "padded", "refused"]
    assert totals.startswith("4 architectures") and totals.endswith(": 2 shared-prefix, 1 padded, 1 refused.")


@pytest.mark.parametrize("fault", [lambda logps: logps + 0.001, lambda logps: 2 * logps - logps.detach()])
def test_wrong_logps_or_gradients_are_found(architectures, monkeypatch, fault):
    forward = Scorer.forward
    monkeypatch.setattr(Scorer, "forward", lambda *args: fault(forward(*args)))
    assert architectures.check("llama")[0] == "differs"


def test_a_model_that_stays_large_is_skipped(architectures, monkeypatch):
    monkeypatch.setitem(architectures.SPECIAL, "llama", {"vocab_size": 10**10})
    outcome, details = architectures.check("llama")
    assert outcome == "skipped" and "parameters" in details


def test_an_unknown_name_is_refused(architectures, capsys):
    with pytest.raises(SystemExit):
        architectures.main(["lama"])
    assert "of type lama" in capsys.readouterr().err
