"""What a training run prints when it starts and ends, and its summary.json."""

from typing import Any

from halotune.commands.job import Job
from halotune.core.console import log
from halotune.models.export.writer import Saved
from halotune.report.model_card import write_model_card
from halotune.report.page import write_report
from halotune.report.verdict import is_degraded
from halotune.runs.lifecycle import ActiveRun, Summary
from halotune.runtime.devices import peak_memory
from halotune.storage.run_folder import REPORT
from halotune.trainers.engine.engine import Engine
from halotune.trainers.evaluation import HEADLINE, is_better
from halotune.trainers.metrics import as_json
from halotune.trainers.state import State


def describe_job(job: Job) -> None:
    settings = job.settings
    for split, counts in job.data.report.items():
        names = ("pairs", "truncated", "duplicates", "contradictory")
        notes = [f"{counts[name]:,} {name}" for name in names if counts[name]]
        notes += [f"{count:,} dropped for {reason}" for reason, count in counts["dropped"].items()]
        log(f"{split.capitalize()} data: " + ", ".join([f"{counts['examples']:,} examples", *notes]))
    if shared := job.data.report["test"]["shared_prompts"]:
        log(
            f"{shared:,} prompts are in both the training and the test data, or in a conversation that is, "
            "so held-out metrics may be too optimistic."
        )
    if job.data.unused_columns:
        log(f"Columns that are not used: {', '.join(map(repr, job.data.unused_columns))}")
    for note in job.notes:
        log(note)
    if not job.evaluation:
        log("Nothing is evaluated, so there will be no held-out metrics.")
    trained = job.source.adapter_type or "all weights"
    log(f"Training {trained} with {settings.loss.name}: {len(job.data.sampler):,} steps, peak lr {settings.lr:g}")


def announce(job: Job, engine: Engine) -> None:
    settings, backend = job.settings, engine.backend
    describe_job(job)
    checkpointing = ", activation checkpointing" if backend.policy.checkpointing.enabled else ""
    log(
        f"Running on {engine.world.size} x {engine.world.device.type} ({backend.name}), {settings.precision}, "
        f"{backend.policy.scorer.path.attention} attention, "
        f"{engine.tokens_per_microbatch:,} tokens a micro-batch{checkpointing}"
    )


def conclude(
    job: Job, active: ActiveRun, engine: Engine, state: State, saved: Saved, held: list[dict[str, int]]
) -> None:
    """This is a collective: call it on every rank."""
    world, policy = engine.world, engine.backend.policy
    keeps_best = job.settings.early_stopping_patience and state.best_step
    first, final = state.evaluations.get("first", {}), state.evaluations.get("best" if keeps_best else "last", {})
    summary: dict[str, Any] = {
        "steps": state.step,
        "saved_step": state.best_step if keeps_best else state.step,
        "skipped_steps": state.skipped_steps,
        "stopped_early": state.stopped_early,
        "attention": policy.scorer.path.attention,
        "precision": job.settings.precision,
        "tokens_per_microbatch": engine.tokens_per_microbatch,
        "activation_checkpointing": policy.checkpointing.enabled,
        "trainable_parameters": policy.n_trainable,
        "state_per_process": held,
        "changed_parameters": saved.changed_parameters,
        "saved_dtype": str(saved.dtype).removeprefix("torch."),
        "peak_memory_bytes": max(world.gather(peak_memory(world.device))),
        "eval_before": as_json(first),
        "eval_after": as_json(final),
    }

    def write_reports(summary: Summary) -> None:
        write_model_card(job.folder, job.folder.path / "FINAL", summary)
        write_report([job.folder], job.folder.path / REPORT, summary)

    active.finish(summary, write_reports)

    early = f" Stopped early: {job.settings.eval_metric} no longer improved." if state.stopped_early else ""
    best = f" Kept the best model, from step {state.best_step}." if keeps_best else ""
    skipped = f" ({state.skipped_steps} skipped)" if state.skipped_steps else ""
    log(f"\nTrained for {state.step:,} steps{skipped}.{early}{best}")
    log(f"{saved.changed_parameters:,} of {policy.n_trainable:,} trainable parameters changed.")
    for name in (name for name in HEADLINE if name in first and name in final):
        log(f"  held-out {name.removeprefix('eval/'):<15} {first[name]:9.4f} -> {final[name]:.4f}")
    if first and final and not is_better("eval/loss", final["eval/loss"], first["eval/loss"]):
        log("The held-out loss did not improve. docs/troubleshooting.md lists what to try.")
    if is_degraded(first, final):
        log("The held-out perplexity rose over tenfold, so the model's text may be ruined. Check it, and lower lr.")
    log(f"Model ({summary['saved_dtype']}): {job.folder.path / 'FINAL'}")
    if (job.folder.path / "adapter").exists():
        log(f"Adapter: {job.folder.path / 'adapter'}")
    log(f"Report: {job.folder.path / REPORT}")
