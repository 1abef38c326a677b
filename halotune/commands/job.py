"""Everything that is resolved before any weights load: the model's config, the data and the `auto` settings."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import torch

from halotune.core.console import log
from halotune.core.errors import UsageError
from halotune.dataloaders.conversations import History
from halotune.dataloaders.dataset import Dataset, load_corpus, prepare_dataset
from halotune.dataloaders.formats.columns import normalize_name
from halotune.dataloaders.sources import open_splits
from halotune.dataloaders.splits import split_rows
from halotune.dataloaders.store.corpus import Corpus
from halotune.dataloaders.tokenization.encoding import Encoder
from halotune.evaluation.held_out import HeldOutReplies
from halotune.evaluation.planning import evaluated_prompts, plan_replies
from halotune.models.adapters.loreft import loreft_config
from halotune.models.adapters.peft_methods import describe_ignored_dropout, peft_config
from halotune.models.export.writer import Exporter
from halotune.models.preprocessor import Preprocessor
from halotune.models.source import ModelSource, find_saved, quantization_of, resolve_run_folder
from halotune.runs.history import group_column_of, history_of
from halotune.runs.identity import digest, identity_of
from halotune.runs.lifecycle import Run
from halotune.runs.resolve import other_start_date, resolved
from halotune.runs.settings import Settings
from halotune.storage.run_folder import RunFolder
from halotune.trainers.backends.optimizers import MakeOptimizer, optimizer_factory
from halotune.trainers.batches import StepBatch
from halotune.trainers.evaluation import Evaluation
from halotune.trainers.schedule import default_lr

_SPLIT = "the held-out rows"


@dataclass(frozen=True)
class Job(Run):
    """A training run, with its settings resolved."""

    source: ModelSource
    reference: ModelSource | None  # None if the reference is the initial policy.
    data: Dataset
    evaluation: Evaluation | None
    replies: HeldOutReplies | None
    make_optimizer: MakeOptimizer
    exporter: Exporter
    today: date
    notes: list[str]  # Log lines on what was inferred from the data or inherited from an earlier run.


def plan_job(given: Settings, device: torch.device, today: date | None = None) -> Job:
    """When an adapter is trained further, its base is quantized as it was in the earlier run."""
    start = given.model.load_from
    bits = (
        quantization_of(Path(resolve_run_folder(start)).expanduser())
        if start and not given.model.quantization
        else None
    )
    if not bits:
        return _plan(given, device, today)
    job = _plan(replace(given, model=replace(given.model, quantization=bits)), device, today)
    if _began_unquantized(job, given):
        return _plan(given, device, today)
    return replace(job, notes=[f"The base is quantized to {bits}, as it was when the adapter trained.", *job.notes])


def _began_unquantized(job: Job, given: Settings) -> bool:
    """Releases up to 0.2.0 left that base unquantized, and a run that they began must finish the same way."""
    identity = job.identity | {"model.quantization": None}
    folder = Run.named(replace(job.settings, exp_name=given.exp_name), job.source.name, identity).folder
    return folder.record().get("identity") == identity and not (given.overwrite or folder.is_finished())


def _plan(given: Settings, device: torch.device, today: date | None) -> Job:
    """The cheapest checks come first, so that a mistake is reported at once."""
    make_optimizer = optimizer_factory(given)
    splits = open_splits(given)
    group = "group" not in given.columns and group_column_of(given.model)
    if group and any(
        normalize_name(column) == normalize_name(group) for split in splits for column in split.first_columns
    ):
        log(f"Rows are grouped by {group!r}, as in the earlier run.")
        return _plan(replace(given, columns=given.columns | {"group": group}), device, today)
    preprocessor = Preprocessor.of(given, today or date.today())
    source, encoder, limits = preprocessor.source, preprocessor.encoder, preprocessor.limits
    _check_adapter(source)
    reference = find_reference(given, source)

    corpus = load_corpus(given, splits, encoder, limits)
    check_model_has_tokens(source, corpus)
    history, exporter = history_of(given), make_exporter(given, source, encoder)

    def job_with(by_prompt: bool) -> Job:
        data = prepare_dataset(given, corpus, limits, source.max_positions, history, by_prompt)
        if given.follows_evaluation and not data.evaluation:
            raise UsageError(
                "schedule=plateau and early stopping follow held-out metrics, but nothing is evaluated. "
                "Raise test_fraction or n_eval_examples, or set test_datasets."
                + (" What an earlier run trained on is never held out." if history else "")
            )
        settings = _resolved(resolved(given, preprocessor, device), source, data)
        evaluation = make_evaluation(settings, data)
        replies = plan_replies(settings, preprocessor, evaluated_prompts(settings, splits, data), device)
        identity = identity_of(settings, source, reference, corpus.digest, encoder.template.source)
        identity |= {_SPLIT: data.split.digest} if data.split.digest else {}
        if evaluation:
            evaluation.check_has(settings.eval_metric, replies.names if replies else [])
        if replies and settings.follows_evaluation and settings.eval_metric in replies.names:
            identity |= {"the way that replies are measured": digest(replies.identity)}

        settings = Run.named(settings, preprocessor.name, identity).settings
        notes = list(given.loss.explain(data.report["train"]["desirable"], data.report["train"]["undesirable"]))
        notes += [f"The critic is loaded from {source.critic}."] if source.critic else []
        if data.split.digest and not data.report["test"]["examples"]:
            notes.append(
                "No row can be held out: an earlier run may have trained on them, or they come from "
                "too few conversations or groups. To evaluate, set test_datasets."
            )
        parts = (data, evaluation, replies, make_optimizer, exporter, preprocessor.today, notes)
        return Job(settings, identity, source, reference, *parts)

    job = None
    if _may_have_begun_by_prompt(given, corpus, history):
        with suppress(UsageError):  # Then no earlier run can have used this split.
            job = job_with(by_prompt=True)
    if not job or job.folder.record().get("identity") != job.identity:
        job = job_with(by_prompt=False)
    day = other_start_date(job.settings, preprocessor, job.folder)
    return _plan(given, device, day) if day else job


def _may_have_begun_by_prompt(given: Settings, corpus: Corpus, history: History | None) -> bool:
    """Releases up to 0.2.0 split by prompt. Their runs keep that split, which their names also depend on."""
    root = Path(given.cache_dir).expanduser()
    folders = [root / given.exp_name] if given.exp_name else root.glob(f"{given.loss.name}-*")
    for folder in () if given.overwrite or "group" in given.columns else folders:
        with suppress(UsageError):  # Ignore other runs' corrupt files.
            identity = RunFolder(folder).record().get("identity", {})
            if identity.get("the data") == corpus.digest and _SPLIT not in identity:
                return split_rows(corpus.rows, corpus.links, given, history).digest is not None
    return False


def make_evaluation(settings: Settings, data: Dataset) -> Evaluation | None:
    return Evaluation(settings.loss, settings, StepBatch.of(data.corpus, data.evaluation)) if data.evaluation else None


def make_exporter(settings: Settings, source: ModelSource, encoder: Encoder) -> Exporter:
    tokens, end_of_turn = encoder.template_tokens(), encoder.end_of_turn_id()
    return Exporter(source, settings.seed, encoder.template.source, tokens, end_of_turn, settings.save_dtype)


def _check_adapter(source: ModelSource) -> None:
    if source.settings.quantization and not source.adapter_type:
        raise UsageError(
            f"model.quantization={source.settings.quantization} freezes the weights, so nothing would train. "
            "Add model.use_peft=true, or leave model.quantization out."
        )
    if source.adapter_type == "loreft":
        loreft_config(source)
    elif source.adapter_type and not source.adapter:
        peft_config(source.settings.peft)
        describe_ignored_dropout(source.settings.peft)


def check_model_has_tokens(source: ModelSource, corpus: Corpus) -> None:
    if (highest := corpus.highest_token) >= source.n_token_rows:
        raise UsageError(
            f"The data holds the token {source.tokenizer.convert_ids_to_tokens(highest)} (id {highest}), but the model "
            f"has only {source.n_token_rows} tokens. Use the model's own tokenizer, or list it in model.added_tokens."
        )


def find_reference(settings: Settings, source: ModelSource) -> ModelSource | None:
    if not settings.model.reference:
        return None
    reference = find_saved(settings.model.reference, like=settings.model)
    if reference.head == "reward":
        raise UsageError(f"model.reference={settings.model.reference} is a reward model, not a language model.")
    if reference.tokenizer.get_vocab() != source.tokenizer.get_vocab():
        raise UsageError(
            f"model.reference={settings.model.reference} has other tokens than the policy, so their "
            "log-probabilities cannot be compared. Use a reference with the same tokenizer and added tokens."
        )
    return reference


def _resolved(settings: Settings, source: ModelSource, data: Dataset) -> Settings:
    counts, n_examples = data.report["train"], data.sampler.n_examples
    n_evaluated = len(data.evaluation.examples) if data.evaluation else 0
    return replace(
        settings,
        loss=settings.loss.fitted_to(counts["desirable"], counts["undesirable"]),
        n_examples=n_examples,
        lr=settings.lr or default_lr(settings.loss.default_lr * settings.model.lr_multiplier, source.adapter_type),
        # Ten times a run, but never so often that evaluating takes more than about an eighth of the time.
        eval_every=settings.eval_every or max(-(-n_examples // 10), 2 * n_evaluated),
    )
