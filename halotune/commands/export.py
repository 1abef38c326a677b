"""mode=export: makes FINAL/ from a checkpoint."""

import re
from dataclasses import replace
from datetime import date
from pathlib import Path

from halotune.commands.job import make_exporter, plan_job
from halotune.core.console import log, printable
from halotune.core.errors import UsageError
from halotune.core.user_code import is_ours
from halotune.models.prepare import prepare_model
from halotune.models.preprocessor import Preprocessor
from halotune.report.model_card import write_model_card
from halotune.runs.identity import as_dict, check_starting_model
from halotune.runs.saving import push, write_final
from halotune.runs.settings import ExportSettings, Settings
from halotune.runs.validation import check_settings
from halotune.runtime.devices import DTYPES
from halotune.runtime.world import World
from halotune.storage.run_folder import TEMPLATE, RunFolder
from halotune.trainers.checkpoints import Checkpoints


def export(request: Settings | ExportSettings, world: World) -> None:
    """Needs the run folder and the starting model. Given `exp_name`, it needs neither the data nor the backend."""
    if isinstance(request, Settings):  # The training command with mode=export added: derive the run's name from it.
        name = str(plan_job(replace(request, mode="train"), world.device).settings.exp_name)
        shared = {key: getattr(request, key) for key in ("cache_dir", "checkpoint", "save_dtype", "hub", "model")}
        request = ExportSettings(exp_name=name, loss=as_dict(request)["loss"], **shared)
    folder = RunFolder(Path(request.cache_dir).expanduser() / request.exp_name)
    if not (record := folder.record()) or record.get("mode", "train") != "train":
        raise UsageError(f"There is no run in {folder.path}. Set exp_name and cache_dir to the run's.")
    with folder.locked():
        if folder.is_finished() and folder.holds_model() and request.checkpoint is None:
            log(f"{folder.path} is finished, so its FINAL/ is left untouched.")
            target = folder
        else:
            target = _export_checkpoint(request, folder, world)
    if request.hub.repo_id:
        push(target.path / "FINAL", request.hub)


def _export_checkpoint(request: ExportSettings, folder: RunFolder, world: World) -> RunFolder:
    settings = _saved_settings(folder, request)
    checkpoints = Checkpoints(folder.checkpoints, world, settings.keep_checkpoints)
    path = _choose_checkpoint(request, folder, checkpoints, keeps_best=bool(settings.early_stopping_patience))

    try:
        preprocessor = Preprocessor.of(settings, date.today())
    except UsageError as error:
        raise UsageError(
            f"{error}\nThe run started from that model. If it has moved, set model.load_from=NEW_PLACE."
        ) from None
    source = preprocessor.source
    check_starting_model(folder, source)
    exporter = make_exporter(settings, source, preprocessor.encoder)
    policy = prepare_model(
        source,
        device=world.device,
        dtype=DTYPES[settings.precision],
        seed=settings.seed,
        template_tokens=exporter.template_tokens,
    )
    # A checkpoint that is asked for by its step never replaces the run's own result.
    target = folder if request.checkpoint is None else RunFolder(folder.path / "exports" / path.name)
    saved = write_final(exporter, policy, checkpoints.weights(path), target)
    summary = {"saved_step": int(path.name.rpartition("-")[2]), "changed_parameters": saved.changed_parameters}
    write_model_card(folder, target.path / "FINAL", summary)
    log(f"Exported {path}, with {saved.changed_parameters:,} parameters changed: {target.path / 'FINAL'}")
    return target


def _saved_settings(folder: RunFolder, request: ExportSettings) -> Settings:
    """The folder may be untrusted, so only the request can name code to run or allow pickles."""
    config, given = folder.config(), request.model
    if not config:
        raise UsageError(f"{folder.path} has no config.yaml, which is needed to read a checkpoint.")
    if not is_ours(recorded := config["loss"]["_target_"]):
        named = request.loss.get("_target_", "")
        if re.split("[.:]", named)[-1] != re.split("[.:]", recorded)[-1]:
            raise UsageError(
                f"The run used a loss of its own, and a run's folder may not run code. If you trust that code, add "
                f"loss={printable(recorded)}, or its path on this machine."
            )
        config["loss"]["_target_"] = named

    model = config["model"]
    if given.name_or_path and model["load_from"] and not Path(model["load_from"]).exists():
        model["load_from"] = None
    paths = ("name_or_path", "load_from", "tokenizer_name_or_path")
    model |= {name: path for name in paths if (path := getattr(given, name))}
    model |= {"trust_remote_code": given.trust_remote_code, "allow_pickle": given.allow_pickle}
    return replace(check_settings(config), save_dtype=request.save_dtype, template=str(folder.path / TEMPLATE))


def _choose_checkpoint(request: ExportSettings, folder: RunFolder, checkpoints: Checkpoints, keeps_best: bool) -> Path:
    steps = f"It has these steps: {', '.join(map(str, checkpoints.steps())) or 'none'}."
    if request.checkpoint is None and folder.is_finished():
        # Its summary and its report describe this step, so FINAL/ may not come from another.
        step = folder.read("summary.json")["saved_step"]
        if path := checkpoints.at_step(step):
            return path
        if keeps_best and checkpoints.best(step).is_dir():
            return checkpoints.best(step)
        raise UsageError(
            f"{folder.path} is finished, but its FINAL/ is gone, and no checkpoint holds step {step}. {steps} "
            "checkpoint=STEP puts one of those in exports/, and the training command with overwrite=true trains again."
        )
    path = checkpoints.newest() if request.checkpoint is None else checkpoints.at_step(request.checkpoint)
    if path is None and request.checkpoint is None and (failure := checkpoints.failure()):
        raise UsageError(f"{folder.path} has failed, and has no checkpoint from before that.\n{failure['message']}")
    if path is None:
        raise UsageError(f"{folder.checkpoints} has no such complete checkpoint. {steps}")
    best_step = checkpoints.state_of(path).best_step
    return checkpoints.best(best_step) if keeps_best and best_step and request.checkpoint is None else path
