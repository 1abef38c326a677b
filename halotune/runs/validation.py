"""From the configuration that Hydra composed to typed settings, or to a message about the mistake."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from halotune.core.errors import UsageError, did_you_mean
from halotune.core.user_code import import_object
from halotune.runs.settings import Settings
from halotune.settings import Feedback, Head, ModelSettings, PeftSettings, dotted
lazy from halotune.trainers.loss import Loss, Unnamed

HALOS_NAMES = {
    "train_datasets": "datasets",
    "local_run_dir": "cache_dir and exp_name",
    "use_fsdp": "distributed=fsdp",
    "fsdp_port": "MASTER_PORT in the environment",
    "loss.sync_reference": "humanline=true",
    "loss.chosen_control_token": "loss.control_tokens.chosen",
    "loss.rejected_control_token": "loss.control_tokens.rejected",
    "warmup_steps": "warmup, a share of the steps",
    "beta1": "optimizer_args.betas",
    "beta2": "optimizer_args.betas",
    "eps": "optimizer_args.eps",
    "template_tokens": "model.added_tokens",
    "intermediate_checkpoints": "save_every and keep_checkpoints",
    "saved_policy": "model.load_from",
    "model.load_lora_from": "model.load_from",
    "samples_dir": "cache_dir and exp_name",
    "online": "scripts/rounds.py",
    "model.reward_model.path": "labeler.reward_model",
    "do_first_eval": "n_eval_examples (0 turns evaluation off)",
    "human_prefix": "template",
    "human_suffix": "template",
    "assistant_prefix": "template",
    "assistant_suffix": "template",
    "model.policy_dtype": "precision",
    "model.reference_dtype": "precision",
    "model.fsdp_policy_mp": "precision",
    "model.attn_implementation": "model.attention",
    "model.use_flash_attention": "model.attention",
    "model.gradient_accumulation_steps": "model.tokens_per_microbatch (model.batch_size is the whole step)",
    "model.microbatch_size": "model.tokens_per_microbatch",
    "model.eval_batch_size": "model.tokens_per_microbatch",
    "model.eval_microbatch_size": "model.tokens_per_microbatch",
}
HALOS_NOT_NEEDED = {
    "model.block_name": "layer classes are found",
    "cache_reference_logprobs": "the reference is always scored ahead of training",
    "load_reference_logprobs": "the reference is always scored ahead of training",
    "model.from_checkpoint": "the same command resumes an unfinished run",
    "model.v_head_max_grad_norm": "the value head is clipped with the other weights",
    "trainer": "one loop serves every loss",
    "loss.trainer": "one loop serves every loss",
    "loss.dataloader": "the loss declares the feedback that it needs",
}


def defaults(schema: type = Settings) -> dict[str, Any]:
    """The defaults, as the configuration that Hydra starts from."""
    values: dict[str, Any] = {"model": defaults(ModelSettings)} if schema is Settings else {}
    for entry in dataclasses.fields(schema):
        if dataclasses.is_dataclass(entry.default_factory):
            values[entry.name] = defaults(entry.default_factory)
        elif entry.default_factory is not dataclasses.MISSING:
            values[entry.name] = entry.default_factory()
        elif entry.default is not dataclasses.MISSING:
            values[entry.name] = entry.default
    return values


def check_settings(composed: Mapping[str, Any]) -> Settings:
    loss_options = dict(composed.get("loss", {}))
    loss_options.pop("name", None)  # A run's config.yaml has it, for its readers.
    loss_class = _loss_class(loss_options.pop("_target_")) if "_target_" in loss_options else Unnamed
    known = [*dotted(defaults()), *(f"loss.{entry.name}" for entry in dataclasses.fields(loss_class))]
    loss: Any = _typed(loss_class, loss_options, "loss.", known)
    composed = _with_peft_options_gathered(composed)
    _refuse_unknown(composed, known)
    return _typed(Settings, {**composed, "loss": loss}, "", known)


def check_model_settings(composed: Mapping[str, Any]) -> ModelSettings:
    """Unlike the whole of a run's settings, these name no code to import."""
    return _typed(ModelSettings, _with_peft_options_gathered(composed)["model"], "model.", [])


def check_some_settings[T](schema: type[T], composed: Mapping[str, Any]) -> T:
    """For a mode that needs only a few of them."""
    known = list(dotted(defaults()))
    composed = _with_peft_options_gathered(composed)
    _refuse_unknown(composed, known)
    return _typed(schema, {name: composed[name] for name in schema.__annotations__ if name in composed}, "", known)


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


def _with_peft_options_gathered(composed: Mapping[str, Any]) -> Mapping[str, Any]:
    """Keys under model.peft that are not ours belong to the method, which checks them itself."""
    given = composed["model"]["peft"]
    if not isinstance(given, dict):
        raise UsageError(f"model.peft={given} is not valid. Use model.use_peft=true, with model.peft.type=NAME.")
    ours = defaults(PeftSettings)
    peft = {key: value for key, value in given.items() if key in ours}
    peft["options"] = peft.get("options", {}) | {key: value for key, value in given.items() if key not in ours}
    return {**composed, "model": {**composed["model"], "peft": peft}}


def _refuse_unknown(composed: Mapping[str, Any], known: list[str]) -> None:
    """Comes before the rules between settings, since `dataset=[hh]` would otherwise read as "datasets is missing"."""
    for name in dotted({key: value for key, value in composed.items() if key != "loss"}):
        if not any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for key in known):
            raise UsageError(_unknown(name, known))


def _unknown(name: str, known: list[str]) -> str:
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


def _typed[T](schema: type[T], values: Mapping[str, Any], prefix: str, known: list[str]) -> T:
    try:
        return TypeAdapter(schema).validate_python(values)
    except ValidationError as error:
        raise UsageError("\n".join(_complaints(error, prefix, known))) from None


def _complaints(error: ValidationError, prefix: str, known: list[str]) -> Iterator[str]:
    wanted: dict[str, list[str]] = {}
    for problem in error.errors():
        parts = [str(part) for part in problem["loc"]]
        names = [prefix + ".".join(parts[:end]) for end in range(len(parts), 0, -1)]
        if problem["type"] == "unexpected_keyword_argument":
            yield _unknown(names[0], known)
            continue
        # A union reports once for each of its members, below the setting's own name.
        name = next((name for name in names if name in known), names[0])
        is_list = problem["type"] == "tuple_type"
        expected = f"a list: {name}=[{problem['input']}]" if is_list else problem["msg"]
        wanted.setdefault(f"{name}={problem['input']}", []).append(expected.removeprefix("Input should be "))
    for setting, expectations in wanted.items():
        yield f"{setting} is not valid. It should be {', or '.join(expectations)}."
