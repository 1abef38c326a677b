"""mode=eval: a model's held-out metrics, next to those of its reference."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import torch

from halotune.commands.job import check_model_has_tokens, find_reference, make_evaluation
from halotune.core.atomic import write_lines
from halotune.core.console import log
from halotune.core.errors import UsageError
from halotune.dataloaders.conversations import History
from halotune.dataloaders.dataset import Dataset, load_corpus, prepare_dataset
from halotune.dataloaders.example import Example, Kind
from halotune.dataloaders.prompts import read_prompts
from halotune.dataloaders.sources import Split, SplitName, open_splits
from halotune.evaluation.held_out import HeldOutReplies, side_by_side
from halotune.evaluation.planning import evaluated_prompts, n_shown, plan_replies
from halotune.labelers.labeler import Sample
from halotune.models.preprocessor import Preprocessor
from halotune.models.scorer import logps_of
from halotune.models.source import ModelSource, find_model
from halotune.report.page import write_report
from halotune.runs.history import history_of
from halotune.runs.identity import check_starting_model, digest, identity_of
from halotune.runs.lifecycle import Run, Summary
from halotune.runs.resolve import resolved
from halotune.runs.settings import Settings
from halotune.runs.validation import check_model_settings
from halotune.runtime.world import World
from halotune.settings import LABELERS
from halotune.storage.run_folder import REPLIES_SHOWN, REPORT, RunFolder, find_source_run
from halotune.trainers.engine.loading import load_backend, load_for_scoring, with_backend
from halotune.trainers.engine.memory import OutOfMemoryRetry
from halotune.trainers.evaluation import Evaluation
from halotune.trainers.loss import Loss
from halotune.trainers.losses.binary import KTO
from halotune.trainers.losses.imitation import SFT
from halotune.trainers.losses.paired import DPO
from halotune.trainers.losses.scored import GRPO
from halotune.trainers.metrics import as_json
from halotune.trainers.objective import Metrics

_USUAL_LOSS: dict[Kind, Loss] = {Kind.DEMONSTRATION: SFT(), Kind.BINARY: KTO(), Kind.PAIR: DPO(), Kind.SCORED: GRPO()}


def evaluate(given: Settings, world: World, arguments: Sequence[str] = ()) -> float | None:
    """Returns `eval_metric`. This is a collective: call it on every rank."""
    if not given.n_eval_examples:
        raise UsageError("n_eval_examples=0 leaves nothing to evaluate.")
    splits = open_splits(given, bare_prompts=True)
    kind = _kind_of(splits)
    given = given if given.loss.name else replace(given, loss=_USUAL_LOSS.get(kind, given.loss))
    preprocessor = Preprocessor.of(given, date.today())
    source = preprocessor.source
    reference = find_reference(given, source) or _initial_model_of(source)
    settings = with_backend(resolved(given, preprocessor, world.device), source, world)

    history = history_of(given)
    log(f"Model: {source.adapter or source.base}")
    if (not history or history.lacks_last_run) and any(split.side == SplitName.EITHER for split in splits):
        log(f"test_fraction={given.test_fraction:g} of the data is held out. test_datasets=[FILE] takes a whole file.")
    data = None if kind is Kind.PROMPT else _prepare(settings, preprocessor, history)
    if data:
        counts = data.report["train" if data.report["train"]["examples"] else "test"]
        settings = replace(settings, loss=settings.loss.fitted_to(counts["desirable"], counts["undesirable"]))
        prompts = evaluated_prompts(settings, splits, data)
    elif settings.measures_replies:
        prompts = read_prompts(splits, replace(settings, split="test"), settings.n_eval_examples, Counter(), history)
    else:
        raise UsageError(f"The data has prompts but no replies, so only a win rate can be measured. Set {LABELERS}.")
    replies = plan_replies(settings, preprocessor, prompts, world.device)
    if settings.labelers and not (reference or settings.opponent):
        raise UsageError("A win rate needs something to win against. Set opponent=MODEL, or opponent=data.")

    data_digest = data.corpus.digest if data else ""
    identity = identity_of(settings, source, reference, data_digest, preprocessor.encoder.template.source)
    identity["the held-out rows"] = digest(data.evaluation.rows.tolist() if data and data.evaluation else [])
    run = Run.named(settings, preprocessor.name, identity | (replies.identity if replies else {}))
    comparison = _Comparison(settings, source, reference, data, replies, run.folder, world)
    summary = run.execute(comparison.run, world, arguments)
    _print_results(summary, run.folder)
    return summary["eval_after"].get(settings.eval_metric)


@dataclass(frozen=True)
class _Comparison:
    settings: Settings
    source: ModelSource
    reference: ModelSource | None
    data: Dataset | None
    replies: HeldOutReplies | None
    folder: RunFolder
    world: World

    def run(self, should_stop: Callable[[], bool]) -> Summary:
        """One model is in memory at a time."""
        data, replies, journals = self.data, self.replies, self.folder.path / "replies"
        evaluation = make_evaluation(self.settings, data) if data else None
        if replies:
            replies.sample_opponent(self.world, journals, should_stop)
        reference_outputs, reference_replies = self._run_model(self.reference, evaluation, "reference", should_stop)
        outputs, model_replies = self._run_model(self.source, evaluation, "model", should_stop)

        before: Metrics = {}
        after: Metrics = {}
        if evaluation:
            logps = logps_of(reference_outputs if self.reference else outputs).cpu().numpy()
            before, after = (
                evaluation.metrics(reference_outputs, logps) if self.reference else {},
                evaluation.metrics(outputs, logps),
            )
        if replies:
            replies.opponents = replies.opponents or reference_replies
            after |= replies.gather_metrics(model_replies, self.world, journals, should_stop)
            if reference_replies and replies.text_metrics:
                before |= replace(replies, labeler=None).gather_metrics(reference_replies, self.world, journals)
        summary = {
            "examples": len(data.evaluation.examples) if data and data.evaluation else len(model_replies),
            "reference": self.reference and (self.reference.settings.load_from or self.reference.base),
            "eval_before": as_json(before),
            "eval_after": as_json(after),
        }
        if self.world.is_rank_zero:
            self._write(summary, {"Reference": reference_replies, "Model": model_replies})
        return summary

    def _run_model(
        self, source: ModelSource | None, evaluation: Evaluation | None, name: str, should_stop: Callable[[], bool]
    ) -> tuple[torch.Tensor, list[Sample]]:
        """Returns the model's outputs for the held-out rows, and its generated replies."""
        outputs = torch.zeros(0)
        if not source:
            return outputs, []
        if evaluation:
            engine = load_for_scoring(source, self.settings, self.world)
            backend = engine.backend
            outputs = OutOfMemoryRetry(engine)(lambda: evaluation.score(engine))
        else:
            backend = load_backend(source, self.settings, self.world)
        if not (self.replies and self.replies.is_worth_generating(backend)):
            return outputs, []
        return outputs, self.replies.generate(backend, self.folder.path / "replies" / f"{name}.jsonl", should_stop)

    def _write(self, summary: Summary, columns: dict[str, list[Sample]]) -> None:
        write_lines(self.folder.metrics, [{"step": 0, **summary["eval_after"]}])
        if self.data:
            self.folder.write("data_report.json", self.data.report)
        if self.replies:
            columns |= {"Opponent": self.replies.opponents} if self.settings.opponent else {}
            self.folder.write(REPLIES_SHOWN, side_by_side(columns, n_shown(self.settings)))
        write_report([self.folder], self.folder.path / REPORT, summary)


def _kind_of(splits: list[Split]) -> Kind:
    """The kind of the held-out rows, ignoring any that lack a reply."""
    items = (item for split in splits if split.side != SplitName.TRAIN for _, item in split)
    kinds = (item.kind for item in items if isinstance(item, Example))
    return next((kind for kind in kinds if kind is not Kind.PROMPT), Kind.PROMPT)


def _prepare(settings: Settings, preprocessor: Preprocessor, history: History | None) -> Dataset:
    source = preprocessor.source
    corpus = load_corpus(settings, open_splits(settings), preprocessor.encoder, preprocessor.limits)
    data = prepare_dataset(settings, corpus, preprocessor.limits, source.max_positions, history)
    check_model_has_tokens(source, corpus)
    if not history:  # The model may never have seen this data's train split.
        data.report["test"]["shared_prompts"] = 0
    elif shared := data.report["test"]["shared_prompts"]:
        log(f"The model trained on {shared:,} of these prompts, or on their conversations, which inflates its metrics.")
    return data


def _initial_model_of(source: ModelSource) -> ModelSource | None:
    run = find_source_run(Path(source.settings.load_from)) if source.settings.load_from else None
    if not run:
        return None
    trust = {name: getattr(source.settings, name) for name in ("trust_remote_code", "allow_pickle")}
    then = replace(check_model_settings(run.config()), **trust)
    try:
        start = find_model(then, source.head)
        check_starting_model(run, start)
    except UsageError as error:
        raise UsageError(f"{error}\nThat model is the reference. To use another, set model.reference.") from None
    return start


def _print_results(summary: Summary, folder: RunFolder) -> None:
    before, after = summary["eval_before"], summary["eval_after"]
    log(f"\nOn {summary['examples']:,} held-out examples:\n  {'':<20} {'reference' * bool(before):>10} {'model':>10}")
    for name in after:
        cells = (f"{column[name]:10.4f}" if column.get(name) is not None else " " * 10 for column in (before, after))
        log(f"  {name.removeprefix('eval/'):<20} {' '.join(cells)}")
    if not summary["reference"] and "eval/accuracy" in after:
        log(
            "There is no model.reference, so a metric that needs one compares the model with itself. To evaluate "
            "a run, set model.load_from=runs/NAME."
        )
    log(f"Report: {folder.path / REPORT}")
