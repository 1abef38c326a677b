"""Everything about a model that is known without loading its weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from halotune.core.console import log
from halotune.core.errors import UsageError, first_line
from halotune.models.quantization import require_bitsandbytes
from halotune.settings import Head, ModelSettings, PeftSettings
from halotune.storage.run_folder import find_source_run

PEFT_CONFIG = "adapter_config.json"
LOREFT_CONFIG = "loreft.json"
BASE_FINGERPRINT = "base_fingerprint.txt"
BASE_QUANTIZATION = "base_quantization.txt"
VALUE_HEAD = "value_head.safetensors"
_WEIGHTS = (".safetensors", ".bin")


@dataclass(frozen=True)
class ModelSource:
    settings: ModelSettings
    base: str
    """Where the base model's weights are: a Hub id or an absolute path."""
    revision: str | None
    adapter: Path | None
    """An earlier run's adapter, which this run continues."""
    adapter_type: str | None
    """None for full training."""
    head: Head
    config: Any
    tokenizer: Any

    @property
    def name(self) -> str:
        """Its file in config/model/, its Hub id or its folder."""
        return self.settings.name if self.settings.name != "hf" else self.settings.name_or_path or self.base

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config(decoder=True)

    @property
    def max_positions(self) -> int | None:
        limits = (getattr(self.text_config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        return next((limit for limit in limits if limit and limit > 0), None)

    @cached_property
    def n_token_rows(self) -> int:
        """The embedding grows only for added tokens. Some tokenizers hold a stray token that their model lacks."""
        n_tokens = max(self.tokenizer.get_vocab().values()) + 1
        is_grown = bool(self.settings.added_tokens)
        for path in self.adapter.glob("*.safetensors") if self.adapter else ():
            with safe_open(path, "np") as file:
                is_grown |= any(file.get_slice(key).get_shape()[:1] == [n_tokens] for key in file.offset_keys())
        return max(self.text_config.vocab_size, n_tokens if is_grown else 0)

    @property
    def folders(self) -> list[Path]:
        return [Path(place) for place in (self.base, self.adapter) if place]

    @property
    def critic(self) -> Path | None:
        """The value head that was trained with this model, which a run keeps beside its FINAL/ and adapter/."""
        folder = self.adapter or Path(self.base)
        path = folder.parent / VALUE_HEAD
        return path if self.head == "values" and folder.name in ("FINAL", "adapter") and path.is_file() else None

    def fingerprint(self) -> str:
        """Changes when the starting weights do, and not when a folder is merely moved."""
        base = fingerprint_of(Path(self.base)) if Path(self.base).is_dir() else f"{self.base}@{self.revision}"
        return f"{base}+{fingerprint_of(self.adapter)}" if self.adapter else base


def find_model(settings: ModelSettings, head: Head = "tokens") -> ModelSource:
    base, revision, adapter, saved = settings.name_or_path, settings.revision, None, {}
    tokenizer_from = settings.tokenizer_name_or_path
    if settings.load_from:
        folder = _earlier_run(settings.load_from)
        settings = replace(settings, load_from=str(folder))
        if (folder / "tokenizer_config.json").exists():
            tokenizer_from = tokenizer_from or str(folder)
        if saved := adapter_config(folder):
            adapter, base = folder, _base_of_adapter(saved["base_model_name_or_path"], base)
            revision = revision or saved.get("revision")
        else:
            base, revision = str(folder), None
    base = resolve_location(resolve_run_folder(base))
    if adapter_config(Path(base)):
        raise UsageError(f"model.name_or_path={base} is an adapter, not a full model. Use model.load_from={base}.")

    if settings.quantization:
        require_bitsandbytes(f"model.quantization={settings.quantization}")

    remote_code = {"trust_remote_code": settings.trust_remote_code}
    with loading(base):
        config = AutoConfig.from_pretrained(base, revision=revision, **remote_code)
    _check_trainable(base, config)
    with loading(tokenizer_from or base):
        tokenizer = AutoTokenizer.from_pretrained(
            resolve_location(tokenizer_from or base), revision=None if tokenizer_from else revision, **remote_code
        )
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise UsageError(f"{tokenizer_from or base} has no tokenizer files. Set model.tokenizer_name_or_path.")
    tokenizer.add_tokens(list(settings.added_tokens), special_tokens=True)

    adapter_type = (saved.get("peft_type") or (settings.peft.type if settings.use_peft else "")).lower() or None
    if head == "reward" and config.model_type not in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        raise UsageError(f"{config.model_type} cannot be a reward model: transformers has no classifier for it.")
    if saved and (saved.get("task_type") == "SEQ_CLS") != (head == "reward"):
        advice = "Load that run's FINAL/" if head == "reward" else "Only loss=bradley-terry can continue training it"
        raise UsageError(f"The adapter in {adapter} is {'not ' * (head == 'reward')}a reward model's. {advice}.")
    if not Path(base).is_dir():
        revision = commit_of(base, revision)
    if adapter:
        _check_adapter_fits(adapter, saved, base, settings.peft)
    return ModelSource(settings, base, revision, adapter, adapter_type, head, config, tokenizer)


def find_saved(location: str, like: ModelSettings) -> ModelSource:
    """A saved model or adapter, to score or sample with."""
    folder = Path(resolve_run_folder(location)).expanduser()
    settings = ModelSettings(
        name_or_path="" if folder.is_dir() else location,
        load_from=str(folder) if folder.is_dir() else None,
        quantization=quantization_of(folder),
        trust_remote_code=like.trust_remote_code,
        allow_pickle=like.allow_pickle,
        fused_ops=like.fused_ops,
    )
    source = find_model(settings, "reward" if adapter_config(folder).get("task_type") == "SEQ_CLS" else "tokens")
    is_classifier = any(name.endswith("ForSequenceClassification") for name in source.config.architectures or ())
    return replace(source, head="reward") if is_classifier else source


def resolve_run_folder(location: str) -> str:
    """Resolves a run's folder to its FINAL/. Any other location is returned as it is."""
    folder = Path(location).expanduser()
    if not location or (folder / "config.json").is_file():
        return location
    if (folder / "FINAL").is_dir():
        return str(folder / "FINAL")
    if (run := find_source_run(folder)) and run.path == folder.resolve():
        if (run.checkpoints / "failure.json").exists():
            raise UsageError(f"{run.path} has failed, so it has no FINAL/. Its report.html says why.")
        raise UsageError(f"{run.path} has no FINAL/ yet. Finish the run, or make one with mode=export.")
    return location


def quantization_of(folder: Path) -> Any:
    """How the base was quantized while this adapter trained. On other weights it gives another model."""
    saved, record = adapter_config(folder), folder / BASE_QUANTIZATION
    if not saved or "quantization" in saved:  # A full model, or LoReFT.
        return saved.get("quantization")
    if record.is_file():
        if (bits := record.read_text(encoding="utf-8", errors="replace").strip()) not in ("4bit", "8bit"):
            raise UsageError(f"{record} is corrupt. It should say 4bit or 8bit, as in the adapter's run.")
        return bits
    run = find_source_run(folder)  # Up to 0.2.0, only the run's config.yaml recorded it.
    return run.config()["model"]["quantization"] if run else None


def commit_of(hub_id: str, revision: str | None) -> str:
    """The cache names each download's folder after its commit."""
    return Path(cached_file(hub_id, "config.json", revision=revision)).parent.name


def adapter_config(folder: Path) -> dict[str, Any]:
    """Empty if the folder holds no adapter."""
    path = next((folder / name for name in (PEFT_CONFIG, LOREFT_CONFIG) if (folder / name).is_file()), None)
    with loading(str(folder)):
        return json.loads(path.read_text(encoding="utf-8")) if path else {}


def safe_loading(settings: ModelSettings) -> dict[str, Any]:
    """Options for `from_pretrained`. By default, transformers 5.27 fetches kernels from the Hub and runs them."""
    return {
        "trust_remote_code": settings.trust_remote_code,
        "use_safetensors": None if settings.allow_pickle else True,
        "use_kernels": False,
    }


@contextmanager
def loading(name: str, setting: str = "model.name_or_path") -> Iterator[None]:
    """Turns a failure to load a model into a UsageError that says how to fix it."""
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = first_line(error)
        if "trust_remote_code" in str(error):
            advice = "It needs its own Python code. If you trust that code, set model.trust_remote_code=true."
        elif isinstance(error.__cause__, GatedRepoError):
            advice = f"Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
        elif "model.safetensors" in cause:
            advice = "If it has only pickled weights (.bin) and you trust them, set model.allow_pickle=true."
        elif Path(name).is_dir():
            advice = "The folder should be one that transformers' save_pretrained wrote."
        else:
            advice = (
                f"Check the name and the network, or point {setting} at a local copy. "
                "To try halotune out, model=smollm135m is small."
            )
        raise UsageError(f"Cannot load {name}: {cause}\n{advice}") from None


def resolve_location(name: str) -> str:
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UsageError(f"There is no folder {name}. A model is named by a Hub id (owner/name) or a folder.")
    return name


def _earlier_run(location: str) -> Path:
    folder = Path(resolve_run_folder(location)).expanduser().resolve()
    if not any((folder / name).is_file() for name in ("config.json", PEFT_CONFIG, LOREFT_CONFIG)):
        raise UsageError(f"{location} holds no model or adapter. Name a run's folder, its FINAL/ or its adapter/.")
    return folder


def _base_of_adapter(recorded: str | None, given: str) -> str:
    if not recorded or not given or recorded == given:
        return recorded or given
    then, now = Path(recorded), Path(resolve_location(given))
    if then.is_dir() and now.is_dir() and fingerprint_of(then) == fingerprint_of(now):
        return given
    if not then.is_dir() and (then.is_absolute() or now.is_dir()):  # A moved folder, or a local copy: no way to tell.
        log(f"The adapter was trained on {recorded}. Assuming that {given} is the same model.")
        return given
    raise UsageError(
        f"The adapter in model.load_from was trained on {recorded}, not on {given}. Set model.name_or_path={recorded}."
    )


def _check_adapter_fits(adapter: Path, saved: dict[str, Any], base: str, given: PeftSettings) -> None:
    record = adapter / BASE_FINGERPRINT
    if record.exists() and Path(base).is_dir() and record.read_text().strip() != fingerprint_of(Path(base)):
        raise UsageError(
            f"The adapter in {adapter} was trained on other weights than {base} holds now. Use that run's FINAL/, "
            f"or delete {record} to apply the adapter anyway."
        )
    saved = {**saved, **saved.get("loreft", {}), "lora_r": saved.get("r") or saved.get("loreft", {}).get("rank")}
    is_variant = given.type in ("dora", "rslora") and saved.get(f"use_{given.type}")
    saved["type"] = given.type if is_variant else saved["peft_type"].lower()
    changed = {key: value for key, value in vars(given).items() if value != getattr(PeftSettings(), key)}
    for key, value in (changed | changed.pop("options", {})).items():
        if key != "options" and _unordered(value) != _unordered(saved.get(key)):
            raise UsageError(
                f"model.peft.{key}={value}, but the adapter in {adapter} has {saved.get(key)}, and keeps its own "
                "settings. Leave model.peft out, or load that run's FINAL/ to train a new adapter."
            )


def _unordered(value: Any) -> Any:
    return sorted(value, key=str) if isinstance(value, list | tuple) else value


def _check_trainable(name: str, config: Any) -> None:
    is_custom = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_causal = is_custom or config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if not is_causal or config.is_encoder_decoder:
        raise UsageError(f"{name} is a {config.model_type} model. Only causal language models can be trained.")
    if getattr(config, "quantization_config", None):
        raise UsageError(
            f"{name} is stored quantized, so it cannot be trained or merged into. Name the original model, "
            "with model.use_peft=true model.quantization=4bit."
        )


def fingerprint_of(folder: Path) -> str:
    """Hashes a thousand evenly spaced blocks of each file, which covers a small file and is quick for a large one."""
    digest, block = xxhash.xxh3_64(), 1 << 14
    for path in sorted(folder.iterdir()):
        if path.suffix in _WEIGHTS or path.name in ("config.json", PEFT_CONFIG, LOREFT_CONFIG):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(block, size // 1000)):
                    file.seek(offset)
                    digest.update(file.read(block))
    return digest.hexdigest()
