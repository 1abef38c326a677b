"""mode=train: a training run from start to end."""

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
from halotune.trainers.engine.backend_choice import backend_class
from halotune.trainers.engine.engine import Engine
from halotune.trainers.engine.loading import load_for_scoring, load_for_training, with_backend
from halotune.trainers.loop import FIRST_LOSS_SCALE, Trainer
from halotune.trainers.metrics import MetricsLog
from halotune.trainers.reference import LaggedReference, ReferenceTable
from halotune.trainers.state import State

# If more training time than this is unsaved, a checkpoint is written before the export, in case that is killed.
SECONDS_WORTH_SAVING = 5 * 60


def train(settings: Settings, world: World, arguments: Sequence[str] = ()) -> float | None:
    """Returns the saved model's `eval_metric`, if it was evaluated. This is a collective: call it on every rank."""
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
            return job.folder.metric(settings.eval_metric)
        checkpoints = Checkpoints(job.folder.checkpoints, world, settings.keep_checkpoints)
        if not settings.overwrite:
            _check_can_resume(job, checkpoints)
        try:
            with backend_class(job.settings.distributed, is_trained=True).environment():
                _train(job, active, checkpoints, arguments)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise memory.out_of_memory("distributed=fsdp on more GPUs or with cpu_offload=true", True) from None
    if settings.hub.repo_id and world.is_rank_zero:
        push(job.folder.path / "FINAL", settings.hub)
    return job.folder.metric(settings.eval_metric) if world.is_rank_zero else None


def _check_can_resume(job: Job, checkpoints: Checkpoints) -> None:
    if failure := checkpoints.failure():
        raise TrainingError(
            f"{job.folder.path} has failed, so it is not resumed. overwrite=true starts it over.\n{failure['message']}"
        )
    # n_eval_examples is not part of the run's identity, but the reference has already scored those rows.
    now, n_held_out = job.settings.n_eval_examples, job.data.report["test"]["examples"]
    then = job.folder.config().get("n_eval_examples", now)
    if now and min(then, n_held_out) != min(now, n_held_out) and job.settings.loss.needs_reference:
        raise UsageError(
            f"{job.folder.path} began with n_eval_examples={then}, and metrics on other rows would not be comparable. "
            "Resume it with that value, and use mode=eval afterwards."
        )


def _train(job: Job, active: ActiveRun, checkpoints: Checkpoints, arguments: Sequence[str]) -> None:
    settings, folder, world = job.settings, job.folder, active.world
    # A separate reference model is scored and freed before the policy loads, so the two are never in memory together.
    engine = load_for_scoring(job.reference, settings, world) if job.reference else _load_policy(job, world)
    _start(job, active, arguments)
    announce(job, engine)
    checkpoint = checkpoints.newest()
    state = checkpoints.state_of(checkpoint) if checkpoint else State(loss_scale=FIRST_LOSS_SCALE)
    with (
        _report_on_failure(folder) if world.is_rank_zero else nullcontext(),
        StopRequest(world) as should_stop,
        MetricsLog(folder.metrics if world.is_rank_zero else None, state.step) as metrics_log,
    ):
        metrics_log.mirror_to_wandb(settings.wandb, folder.path, folder.record()["id"], as_dict(settings))
        table = _score_reference(job, engine, should_stop) if settings.loss.needs_reference else None
        if job.reference:
            del engine
            engine = _load_policy(job, world)
        replies = RunReplies(job.replies, engine.backend, folder)
        replies.before_training(should_stop)
        retry = memory.OutOfMemoryRetry(engine, settings.model.activation_checkpointing == "auto")
        batches = CorpusBatches(job.data.corpus, job.data.sampler)
        trainer = Trainer(
            settings=settings,
            loss=settings.loss,
            humanline=settings,
            max_grad_norm=settings.model.max_grad_norm,
            batches=batches,
            reference=LaggedReference(table, batches, retry, state) if table and settings.humanline else table,
            retry=retry,
            evaluation=job.evaluation,
            measure_replies=replies.measure,
            divergence=Divergence(settings.loss, settings, batches.get(0), retry, state),
            checkpoints=checkpoints,
            metrics_log=metrics_log,
            should_stop=should_stop,
            state=state,
        )
        if checkpoint:  # Only now, since everything above needs the initial weights.
            checkpoints.load(checkpoint, engine.backend)
            log(f"Resuming after step {state.step}, from {checkpoint}.")
        trainer.train()
        _finish(job, active, trainer, replies)


def _start(job: Job, active: ActiveRun, arguments: Sequence[str]) -> None:
    folder, world = job.folder, active.world
    world.wait()
    active.start(job.today, arguments)
    if world.is_rank_zero:
        (folder.path / ENDING).unlink(missing_ok=True)
        write_text(folder.path / TEMPLATE, job.exporter.template)
        folder.write("data_report.json", job.data.report)
        write_history(folder, job.data.split.history)
    world.wait()
    if not folder.record():
        raise UsageError(f"{folder.path} is not on a file system that every node shares. Set cache_dir to one that is.")


def _finish(job: Job, active: ActiveRun, trainer: Trainer, replies: RunReplies) -> None:
    state, backend = trainer.state, trainer.backend
    if active.world.any(time.monotonic() - trainer.last_checkpoint > SECONDS_WORTH_SAVING):
        trainer.save()
    held = active.world.gather(backend.state_sizes())
    backend.release_optimizer()
    return_freed_memory()
    best_step = state.best_step if job.settings.early_stopping_patience else None
    if best_step and best_step != state.step:
        trainer.checkpoints.load(trainer.checkpoints.best(best_step), backend)
    saved = _export(job, backend)
    replies.after_training(best_step or state.step)
    conclude(job, active, trainer.engine, state, saved, held)


@contextmanager
def _report_on_failure(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(OSError, UsageError):  # A full disk may be why the run ended, and that is the error to show.
            write_text(folder.path / ENDING, str(error) if isinstance(error, HalotuneError) else first_line(error))
            write_report([folder], folder.path / REPORT)
        raise


def _load_policy(job: Job, world: World) -> Engine:
    tokens = job.exporter.template_tokens
    return load_for_training(job.source, job.settings, world, job.data, job.make_optimizer, tokens)


def _score_reference(job: Job, engine: Engine, should_stop: Callable[[], bool]) -> ReferenceTable:
    n_steps = 1 if job.settings.humanline else len(job.data.sampler)
    table = ReferenceTable(job.data, job.folder.reference, engine.world, n_steps, is_policy=job.reference is None)
    if not table.fill(memory.OutOfMemoryRetry(engine), should_stop):
        raise Stopped("Stopped while scoring the reference. Its progress is saved, and the same command resumes.")
    table.open()
    return table


def _export(job: Job, backend: Backend) -> Saved:
    def trained() -> Iterator[tuple[str, torch.Tensor]]:
        model = backend.policy.model
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if name in backend.weights or "default" in name.split("."):  # peft's name for the adapter.
                yield name, backend.full_tensor(tensor)

    tensors = trained()
    saved = write_final(job.exporter, backend.policy, tensors, job.folder) if backend.world.is_rank_zero else None
    deque(tensors, maxlen=0)  # The other ranks must join the gathering of each tensor.
    return backend.world.gather(saved)[0]
