"""A training run from start to end."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

import torch

from halotune.commands.job import Job, plan_job
from halotune.commands.summary import announce, conclude
from halotune.core.atomic import write_text
from halotune.core.console import log
from halotune.core.errors import HalotuneError, TrainingError, UsageError, first_line
from halotune.evaluation.during_training import RunReplies
from halotune.models.export.writer import Saved
from halotune.report.page import write_report
from halotune.runs.history import write_history
from halotune.runs.identity import as_dict, digest, inputs_of
from halotune.runs.lifecycle import ActiveRun, open_run
from halotune.runs.saving import push, write_final
from halotune.runs.settings import Settings
from halotune.runtime.devices import is_out_of_memory, return_freed_memory
from halotune.runtime.signals import Stopped, StopRequest
from halotune.runtime.world import World
from halotune.storage.run_folder import ENDING, REPORT, TEMPLATE, RunFolder
from halotune.trainers.backends.single import Backend
from halotune.trainers.batches import CorpusBatches
from halotune.trainers.checkpoints import Checkpoints
from halotune.trainers.divergence import Divergence
from halotune.trainers.engine import memory
from halotune.trainers.engine.engine import Engine
from halotune.trainers.engine.loading import load_for_scoring, load_for_training, with_backend
from halotune.trainers.loop import FIRST_LOSS_SCALE, Trainer
from halotune.trainers.metrics import MetricsLog
from halotune.trainers.reference import LaggedReference, ReferenceTable
from halotune.trainers.state import State

# Work that took longer than this is saved once more before the export, in case that is killed.
SECONDS_WORTH_SAVING = 5 * 60


def train(settings: Settings, world: World, arguments: Sequence[str] = ()) -> float | None:
    """Returns the saved model's `eval_metric`, if it was evaluated. Every process must enter."""
    job = plan_job(settings, world.device)
    if len({digest(identity) for identity in world.gather(job.identity)}) > 1:
        raise UsageError("The processes see different data, models or settings. Give every node the same files.")
    job = replace(job, settings=with_backend(job.settings, job.source, world))

    inputs = [*inputs_of(settings), *job.source.folders, *(job.reference.folders if job.reference else ())]
    with open_run(job, world, inputs) as active:
        if active.is_finished:
            if not job.folder.holds_model():
                raise UsageError(
                    f"{job.folder.path} is finished, but its model is gone from FINAL/. Put it back, make it from a "
                    "checkpoint with mode=export, or train it again with overwrite=true."
                )
            return job.folder.figure(settings.eval_metric)
        _check_has_not_failed(job, world)
        _check_evaluates_alike(job)
        try:
            _train(job, active, arguments)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise memory.out_of_memory("distributed=fsdp on more GPUs or with cpu_offload=true", True) from None
    if settings.hub.repo_id and world.is_first:
        push(job.folder.path / "FINAL", settings.hub)
    return job.folder.figure(settings.eval_metric) if world.is_first else None


def _check_has_not_failed(job: Job, world: World) -> None:
    if job.settings.overwrite:
        return
    if failure := Checkpoints(job.folder.checkpoints, world, job.settings.keep_checkpoints).failure():
        raise TrainingError(
            f"{job.folder.path} has failed, so it is not resumed. overwrite=true starts it over.\n{failure['message']}"
        )


def _check_evaluates_alike(job: Job) -> None:
    """It does not change the weights, so it is no part of the identity; but the reference has scored those rows."""
    then, now = job.folder.config().get("n_eval_examples", job.settings.n_eval_examples), job.settings.n_eval_examples
    n_held_out = job.data.report["test"]["examples"]
    if (
        min(then, n_held_out) != min(now, n_held_out)
        and now
        and job.settings.loss.needs_reference
        and not job.settings.overwrite
    ):
        raise UsageError(
            f"{job.folder.path} began with n_eval_examples={then}, and figures on other rows would not compare. "
            "Resume it with that, and use mode=eval afterwards."
        )


def _train(job: Job, active: ActiveRun, arguments: Sequence[str]) -> None:
    settings, folder, world = job.settings, job.folder, active.world
    # A named reference is scored and gone before the policy loads, so the two never share the memory.
    engine = load_for_scoring(job.reference, settings, world) if job.reference else _load_policy(job, world)
    world.wait()
    active.start(job.today, arguments)
    if world.is_first:
        (folder.path / ENDING).unlink(missing_ok=True)
        write_text(folder.path / TEMPLATE, job.exporter.template)
        folder.write("data_report.json", job.data.report)
        write_history(folder, job.data.sides.history)
    world.wait()
    if not folder.record():
        raise UsageError(f"{folder.path} is not on a file system that every node shares. Set cache_dir to one that is.")
    announce(job, engine)

    checkpoints = Checkpoints(folder.checkpoints, world, settings.keep_checkpoints)
    checkpoint = checkpoints.newest()
    state = checkpoints.state_of(checkpoint) if checkpoint else State(loss_scale=FIRST_LOSS_SCALE)
    with (
        _reporting_an_early_end(folder) if world.is_first else nullcontext(),
        StopRequest(world) as should_stop,
        MetricsLog(folder.metrics if world.is_first else None, state.step) as metrics_log,
    ):
        metrics_log.mirror_to_wandb(settings.wandb, folder.path, folder.record()["id"], as_dict(settings))
        table = _reference_table(job, engine, should_stop) if settings.loss.needs_reference else None
        if job.reference:
            del engine
            engine = _load_policy(job, world)
        replies = RunReplies(job.replies, engine.backend, folder)
        replies.before_training(should_stop)
        retry = memory.OutOfMemoryRetry(engine, settings.model.activation_checkpointing == "auto")
        batches = CorpusBatches(job.data.corpus, job.data.plan)
        divergence = Divergence(settings.loss, settings, batches.get(0), retry, state)
        if checkpoint:  # Only now: the reference is the policy as it started.
            checkpoints.load(checkpoint, engine.backend)
            log(f"Resuming after step {state.step}, from {checkpoint}.")

        reference = LaggedReference(table, batches, retry, state) if table and settings.humanline else table
        trainer = Trainer(
            settings,
            settings.loss,
            settings,
            settings.model.max_grad_norm,
            batches,
            reference,
            retry,
            job.evaluation,
            replies.measure,
            divergence,
            checkpoints,
            metrics_log,
            should_stop,
            state,
        )
        trainer.train()
        if world.any(time.monotonic() - trainer.last_checkpoint > SECONDS_WORTH_SAVING):
            trainer.save()
        held = world.gather(engine.backend.values_held())
        engine.backend.release_optimizer()
        return_freed_memory()
        if settings.early_stopping_patience and state.best_step not in (None, state.step):
            checkpoints.load_best(state.best_step or 0, engine.backend)
        saved = _export(job, engine.backend)
        replies.after_training((state.best_step if settings.early_stopping_patience else None) or state.step)
        conclude(job, active, engine, state, saved, held)


@contextmanager
def _reporting_an_early_end(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(OSError, UsageError):  # A full disk may be why the run ended, and that is the error to show.
            write_text(folder.path / ENDING, str(error) if isinstance(error, HalotuneError) else first_line(error))
            write_report([folder], folder.path / REPORT)
        raise


def _load_policy(job: Job, world: World) -> Engine:
    return load_for_training(
        job.source, job.settings, world, job.data, job.make_optimizer, job.exporter.template_tokens
    )


def _reference_table(job: Job, engine: Engine, should_stop: Callable[[], bool]) -> ReferenceTable:
    n_steps = 1 if job.settings.humanline else len(job.data.plan)
    table = ReferenceTable(job.data, job.folder.reference, engine.world, n_steps, is_policy=job.reference is None)
    if not table.fill(memory.OutOfMemoryRetry(engine), should_stop):
        raise Stopped("Stopped while scoring the reference. What is scored is saved, and the same command resumes.")
    table.open()
    return table


def _export(job: Job, backend: Backend) -> Saved:
    def trained() -> Iterator[tuple[str, torch.Tensor]]:
        model = backend.policy.model
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if name in backend.weights or "default" in name.split("."):  # peft's name for what is the adapter's.
                yield name, backend.whole(tensor)

    saved = None
    if backend.world.is_first:
        saved = write_final(job.exporter, backend.policy, trained(), job.folder)
    else:
        deque(trained(), maxlen=0)  # Each tensor is gathered in turn, and only the first process keeps it.
    return backend.world.gather(saved)[0]
