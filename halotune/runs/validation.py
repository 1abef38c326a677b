"""Turns a composed config into typed settings, or raises a `UsageError` that explains the mistake."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from halotune.core.errors import UsageError, did_you_mean
from halotune.core.user_code import import_object
from halotune.runs.saved_config import with_saved_config
from halotune.runs.settings import ExportSettings, ReportSettings, Settings
from halotune.settings import Feedback, Head, ModelSettings, PeftSettings, dotted
lazy from halotune.trainers.loss import Loss, Unnamed

HALOS_NAMES = {
    "train_datasets": "datasets",
    "use_fsdp": "distributed=fsdp",
    "fsdp_port": "MASTER_PORT in the environment",
    "loss.sync_reference": "humanline=true",
    "loss.chosen_control_token": "loss.control_tokens.chosen",
    "loss.rejected_control_token": "loss.control_tokens.rejected",
    "warmup_steps": "warmup, a fraction of the steps",
    "eps": "optimizer_args.eps",
    "template_tokens": "model.added_tokens",
    "intermediate_checkpoints": "save_every and keep_checkpoints",
    "online": "scripts/rounds.py",
    "model.reward_model.path": "labeler.reward_model",
    "do_first_eval": "n_eval_examples (0 turns evaluation off)",
    "model.gradient_accumulation_steps": "model.tokens_per_microbatch (model.batch_size is the global batch size)",
    "model.microbatch_size": "model.tokens_per_microbatch",
    **dict.fromkeys(["model.eval_batch_size", "model.eval_microbatch_size"], "model.tokens_per_microbatch"),
    **dict.fromkeys(["local_run_dir", "samples_dir"], "cache_dir and exp_name"),
    **dict.fromkeys(["beta1", "beta2"], "optimizer_args.betas"),
    **dict.fromkeys(["saved_policy", "model.load_lora_from"], "model.load_from"),
    **dict.fromkeys(["human_prefix", "human_suffix", "assistant_prefix", "assistant_suffix"], "template"),
    **dict.fromkeys(["model.policy_dtype", "model.reference_dtype", "model.fsdp_policy_mp"], "precision"),
    **dict.fromkeys(["model.attn_implementation", "model.use_flash_attention"], "model.attention"),
}
HALOS_NOT_NEEDED = {
    "model.block_name": "layer classes are found automatically",
    "model.from_checkpoint": "the same command resumes an unfinished run",
    "model.v_head_max_grad_norm": "the value head is clipped with the other weights",
    "loss.dataloader": "the loss declares the feedback that it needs",
    **dict.fromkeys(["trainer", "loss.trainer"], "one training loop serves every loss"),
    **dict.fromkeys(["cache_reference_logprobs", "load_reference_logprobs"], "the reference is always precomputed"),
}


def defaults(schema: type = Settings) -> dict[str, Any]:
    """The default config, which Hydra composes the user's on top of."""
    values: dict[str, Any] = {"model": defaults(ModelSettings)} if schema is Settings else {}
    for entry in dataclasses.fields(schema):
        if dataclasses.is_dataclass(entry.default_factory):
            values[entry.name] = defaults(entry.default_factory)
        elif entry.default_factory is not dataclasses.MISSING:
            values[entry.name] = entry.default_factory()
        elif entry.default is not dataclasses.MISSING:
            values[entry.name] = entry.default
    return values


def changed_settings(config: Mapping[str, Any]) -> list[str]:
    """The dotted names of the settings that differ from their defaults."""
    default = dotted(defaults())
    return [name for name, value in dotted(config).items() if value not in (default.get(name), [])]


def check_config(
    config: dict[str, Any], explicit: Sequence[str]
) -> tuple[Settings | ExportSettings | ReportSettings, dict[str, Any]]:
    """The settings that the config's mode needs, and the config with any saved settings filled in."""
    if not {"mode", "model", "server"} <= config.keys():
        raise UsageError("The config lacks halotune's defaults. Begin a config file with defaults: [config, _self_]")
    mode = config["mode"]
    if mode == "report" or (mode == "export" and config["exp_name"]):
        return _check_subset(ReportSettings if mode == "report" else ExportSettings, config), config
    if uses_trained_model := mode in ("sample", "eval"):
        config = with_saved_config(config, explicit)
    if mode in ("train", "check", "export") and "_target_" not in config.get("loss", {}):
        raise _required("exp_name", "exp_name=RUN") if mode == "export" else _required("loss", "loss=kto")
    has_model = config["model"]["name_or_path"] or config["model"]["load_from"] or config["server"]["url"]
    if mode != "label" and not has_model and "model" not in explicit:
        raise _required(
            "model", "model.load_from=RUN or model=smollm135m" if uses_trained_model else "model=smollm135m"
        )
    return check_settings(config), config


def _required(name: str, example: str) -> UsageError:
    return UsageError(f"{name} is required, as in {example}. --help lists the choices.")


def check_settings(config: Mapping[str, Any]) -> Settings:
    loss_options = dict(config.get("loss", {}))
    loss_options.pop("name", None)  # A saved config.yaml has it, only for people to read.
    loss_class = _loss_class(loss_options.pop("_target_")) if "_target_" in loss_options else Unnamed
    known = [*dotted(defaults()), *(f"loss.{entry.name}" for entry in dataclasses.fields(loss_class))]
    loss: Any = _validate(loss_class, loss_options, "loss.", known)
    config = _nest_peft_options(config)
    _refuse_unknown(config, known)
    return _validate(Settings, {**config, "loss": loss}, "", known)


def check_model_settings(config: Mapping[str, Any]) -> ModelSettings:
    """Safe for a saved config: unlike check_settings, it imports no code that the config names."""
    return _validate(ModelSettings, _nest_peft_options(config)["model"], "model.", [])


def _check_subset(schema: Any, config: Mapping[str, Any]) -> Any:
    """For a mode that needs only a few settings."""
    known = list(dotted(defaults()))
    config = _nest_peft_options(config)
    _refuse_unknown(config, known)
    return _validate(schema, {name: config[name] for name in schema.__annotations__ if name in config}, "", known)


def _loss_class(path: str) -> type:
    found = import_object(path, "loss")
    if not (isinstance(found, type) and issubclass(found, Loss)) or found.terms is Loss.terms:
        raise UsageError(f"loss={path} must be a subclass of halotune.trainers.loss.Loss that defines `terms`.")
    if inspect.get_annotations(found) and "__dataclass_fields__" not in vars(found):
        raise UsageError(f"loss={path} needs the decorator @dataclass(frozen=True, kw_only=True) to have settings.")
    for name, choices in (
        ("feedback", get_args(Feedback)),
        ("head", get_args(Head)),
        ("averaged_over", ("examples", "tokens")),
    ):
        if getattr(found, name, None) not in choices:
            raise UsageError(f"loss={path} must set `{name}` to one of: {', '.join(choices)}.")
    if found.needs_kl and not found.needs_reference:
        raise UsageError(f"loss={path} sets needs_kl, and a KL estimate needs a reference.")
    return found


def _nest_peft_options(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Moves unknown keys under model.peft into `options`. The PEFT method validates them itself."""
    given = config["model"]["peft"]
    if not isinstance(given, dict):
        raise UsageError(f"model.peft={given} is not valid. Use model.use_peft=true, with model.peft.type=NAME.")
    ours = defaults(PeftSettings)
    peft = {key: value for key, value in given.items() if key in ours}
    peft["options"] = peft.get("options", {}) | {key: value for key, value in given.items() if key not in ours}
    return {**config, "model": {**config["model"], "peft": peft}}


def _refuse_unknown(config: Mapping[str, Any], known: list[str]) -> None:
    """Runs before the other checks, which would report the typo `dataset=[hh]` as "datasets is required"."""
    for name in dotted({key: value for key, value in config.items() if key != "loss"}):
        if not any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for key in known):
            raise UsageError(_explain_unknown(name, known))


def _explain_unknown(name: str, known: list[str]) -> str:
    if name in HALOS_NAMES:
        return f"{name} is a HALOs setting. Here, use {HALOS_NAMES[name]}."
    if name in HALOS_NOT_NEEDED:
        return f"{name} is a HALOs setting that is not needed here: {HALOS_NOT_NEEDED[name]}. Leave it out."
    if name.endswith("key"):
        return (
            f"There is no setting {name}, since settings are saved. Put the key in the environment: in OPENAI_API_KEY "
            "for OpenAI, and for another server in the variable that judge.key_variable or server.key_variable names."
        )
    elsewhere = [key for key in known if key.rpartition(".")[2] == name.rpartition(".")[2]]
    hint = f" Did you mean {elsewhere[0]}?" if elsewhere else did_you_mean(name, known)
    return f"There is no setting {name}.{hint or ' docs/settings.md lists them all.'}"


def _validate[T](schema: type[T], values: Mapping[str, Any], prefix: str, known: list[str]) -> T:
    try:
        return TypeAdapter(schema).validate_python(values)
    except ValidationError as error:
        raise UsageError("\n".join(_error_messages(error, prefix, known))) from None


def _error_messages(error: ValidationError, prefix: str, known: list[str]) -> Iterator[str]:
    wanted: dict[str, list[str]] = {}
    for problem in error.errors():
        parts = [str(part) for part in problem["loc"]]
        names = [prefix + ".".join(parts[:end]) for end in range(len(parts), 0, -1)]
        if problem["type"] == "unexpected_keyword_argument":
            yield _explain_unknown(names[0], known)
            continue
        # pydantic reports one error for each member of a union, nested below the setting's name.
        name = next((name for name in names if name in known), names[0])
        is_list = problem["type"] == "tuple_type"
        expected = f"a list: {name}=[{problem['input']}]" if is_list else problem["msg"]
        wanted.setdefault(f"{name}={problem['input']}", []).append(expected.removeprefix("Input should be "))
    for setting, expectations in wanted.items():
        yield f"{setting} is not valid. It should be {', or '.join(expectations)}."
