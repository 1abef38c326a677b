"""Online rounds: the model replies to prompts, a labeler scores the replies, and the model trains on that feedback.

python scripts/rounds.py NAME loss=kto model=smollm135m 'datasets=[prompts.txt]' labeler.function=reward.py:score

Give train.py's settings once, and each stage gets those that apply to it. The same command resumes, and a higher
--rounds adds more rounds.
"""

import argparse
import re
import signal
import subprocess
import sys
from pathlib import Path

TRAIN = Path(__file__).resolve().parent.parent / "train.py"
STOPPED = 75

# Settings that go to one stage only. All the others go to every stage.
STAGE_SETTINGS = {
    "sample": ("datasets", "columns", "split", "server"),
    "label": ("labeler", "judge", "labels", "feedback"),
    "train": ("test_datasets", "n_examples", "hub", "text_metrics", "eval_metric"),
}


class Stages:
    """Runs one command after another, and forwards stop signals to the one that is running."""

    def __init__(self, settings: list[str]) -> None:
        self.settings, self.is_stopping = settings, False
        self.process: subprocess.Popen[bytes] | None = None
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            signal.signal(number, self._stop)

    def run(self, mode: str, overrides: dict[str, object], also: tuple[str, ...] = ()) -> None:
        others = {name for stage, names in STAGE_SETTINGS.items() if stage != mode for name in names} - {*also}
        shared = [
            setting
            for setting in self.settings
            if _name(setting).partition(".")[0] not in others and _name(setting) not in overrides
        ]
        if self.is_stopping:
            sys.exit(STOPPED)
        arguments = [f"{name}={value}" for name, value in overrides.items()]
        self.process = subprocess.Popen([sys.executable, str(TRAIN), *shared, f"mode={mode}", *arguments])
        if status := self.process.wait():
            sys.exit(STOPPED if self.is_stopping and status not in (1, 2) else status if status > 0 else 128 - status)

    def _stop(self, number: int, _frame: object) -> None:
        self.is_stopping = True
        if self.process and number != signal.SIGINT:  # The terminal sends Ctrl-C to the child itself.
            self.process.send_signal(number)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="the rounds are kept in cache_dir/NAME")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompts", type=int, help="how many prompts each round draws (default: all)")
    parser.add_argument("settings", nargs="+", help="train.py's settings")
    options = parser.parse_intermixed_args()
    given = {_name(setting): setting.partition("=")[2].strip("'\"") for setting in options.settings}
    root = Path(given.get("cache_dir", "runs"), options.name).expanduser()
    _check(parser, options, root, given)

    stages, model = Stages(options.settings), dict[str, object]()
    for number in range(1, options.rounds + 1):
        print(f"\n=== Round {number} of {options.rounds}", flush=True)
        folder = root / f"round-{number}"
        own = {mode: model | {"exp_name": _quoted(Path(options.name, folder.name, mode))} for mode in STAGE_SETTINGS}
        sampling = {"seed": int(given.get("seed", 1)) + number - 1, "n_examples": options.prompts or "null"}
        stages.run("sample", own["sample"] | sampling | {"n_samples": given.get("n_samples", 4)})
        stages.run("label", own["label"] | {"datasets": f"[{_quoted(folder / 'sample/samples.jsonl')}]"})
        labeler = ("labeler", "judge") if "win_rate" in given.get("eval_metric", "") else ()
        stages.run("train", own["train"] | {"datasets": f"[{_quoted(folder / 'label/feedback.jsonl')}]"}, labeler)
        # Continue from the adapter if there is one: quantizing a merged model again would round away the updates.
        result = folder / "train" / ("adapter" if (folder / "train/adapter").is_dir() else "FINAL")
        model = {"model.load_from": _quoted(result)}
    print(f"\nThe model: {root / f'round-{options.rounds}/train/FINAL'}")


def _check(parser: argparse.ArgumentParser, options: argparse.Namespace, root: Path, given: dict[str, str]) -> None:
    """Catches the mistakes that would otherwise be found only after a round of sampling."""
    if "=" in options.name:
        parser.error(f"the first argument is a name for the rounds, not a setting such as {options.name}")
    if (root / "run.json").exists():
        parser.error(f"{root} holds a run. Use another name, with model.load_from={root}/FINAL to start from it")
    if min(options.rounds, 1 if options.prompts is None else options.prompts) < 1:
        parser.error("--rounds and --prompts must be at least 1")
    if "loss" not in given:
        parser.error("loss is required, as in loss=kto")
    if not given.keys() & {"labeler.reward_model", "labeler.function", "judge.model"}:
        parser.error("something must score the replies: labeler.reward_model, labeler.function or judge.model")
    for setting in given.keys() & {"mode", "exp_name", "server.url", "opponent"}:
        parser.error(f"{setting} cannot be set here: each round samples from its own model, into its own folder")


def _name(setting: str) -> str:
    return setting.partition("=")[0].lstrip("+")


def _quoted(path: Path) -> str:
    return str(path) if re.fullmatch(r"[\w./-]+", str(path), re.ASCII) else "'" + str(path).replace("'", "\\'") + "'"


if __name__ == "__main__":
    main()
