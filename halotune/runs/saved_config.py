"""When a run's model is sampled or evaluated, the run's saved config supplies the settings that the user left out."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from halotune.core.errors import UsageError, did_you_mean
from halotune.core.user_code import is_ours
from halotune.dataloaders.formats.columns import NO_COLUMN, normalize_name
from halotune.dataloaders.formats.labels import Labels
from halotune.dataloaders.formats.nested import with_nested_column
from halotune.dataloaders.formats.parser import RowParser
from halotune.dataloaders.readers.locations import is_loader, locate
from halotune.settings import LabelSettings, is_among
from halotune.storage.run_folder import find_source_run
lazy from halotune.models.source import adapter_config, quantization_of, resolve_run_folder
lazy from halotune.runs.resolve import absolute_dataset

_SPLIT = ("test_fraction", "shuffle")
_DATA = ("datasets", "test_datasets")
_ONLY_FOR_EVAL = ("n_eval_examples", "max_truncated", "humanline", "log_epsilon_P", "log_epsilon_R")


def with_saved_config(config: dict[str, Any], explicit: Sequence[str]) -> dict[str, Any]:
    """`explicit` names the settings that the user gave. Nothing that would run code is taken from a run folder."""
    config = deepcopy(config)
    model = config["model"]
    folder = Path(str(model["load_from"] or model["name_or_path"] or "no model")).expanduser()
    if model["load_from"] and not folder.is_dir():
        runs = [str(path.parent) for path in Path(config["cache_dir"]).expanduser().glob("*/run.json")]
        hint = did_you_mean(str(Path(config["cache_dir"], folder.name)), runs)
        raise UsageError(f"model.load_from: there is no folder {folder}.{hint}")
    run, folder = find_source_run(folder), Path(resolve_run_folder(str(folder)))
    if run or adapter_config(folder):
        model |= {"load_from": str(folder), "name_or_path": model["name_or_path"] if model["load_from"] else ""}
    model |= {"use_peft": False, "peft": {}}  # They would add a new adapter, which has learned nothing.
    if "model.quantization" not in explicit:
        model["quantization"] = quantization_of(folder) or model["quantization"]
    if run:
        _inherit(config, run.config(), explicit)
    if config["test_datasets"] and not config["datasets"]:
        config |= {"datasets": config["test_datasets"], "split": "test"}
    return config


def _inherit(config: dict[str, Any], trained: dict[str, Any], explicit: Sequence[str]) -> None:
    def is_explicit(name: str) -> bool:
        return any(is_among(key, [name]) for key in explicit)

    names = [*_SPLIT, *(_ONLY_FOR_EVAL if config["mode"] == "eval" else ())]
    if not any(map(is_explicit, _DATA)) and not any(map(is_loader, _data_of(trained))):
        names += _DATA
    config |= {name: trained[name] for name in names if not is_explicit(name)}
    _inherit_columns_and_labels(config, trained, is_explicit("labels"))
    config["template_args"] = trained["template_args"] | config["template_args"]
    if not is_explicit("test_seed"):
        config["test_seed"] = trained["seed"] if trained.get("test_seed") is None else trained["test_seed"]
    if trained["template"] == "plain" and not is_explicit("template"):  # Any other template is saved with the model.
        config["template"] = "plain"
    if "_target_" not in config.get("loss", {}) and is_ours(trained["loss"]["_target_"]):
        config["loss"] = trained["loss"] | config.get("loss", {})
    names = ["added_tokens", *(() if is_explicit("model.max_length") else ("max_length", "max_prompt_length"))]
    config["model"] |= {name: trained["model"][name] for name in names if not is_explicit(f"model.{name}")}


def _inherit_columns_and_labels(config: dict[str, Any], trained: dict[str, Any], has_explicit_labels: bool) -> None:
    """For other data, keeps only the saved columns that it has, and the saved labels if they are of the same kind."""
    items, given = _data_of(config), config["columns"]
    labels = TypeAdapter(LabelSettings).validate_python(trained["labels"])
    if not isinstance(given, dict) or (not trained["columns"] and labels == LabelSettings()):
        return
    columns = {field: name for field, name in trained["columns"].items() if name not in given.values()} | given
    if {*map(absolute_dataset, items)} != {*map(absolute_dataset, _data_of(trained))}:
        shapes = RowParser(columns, bare_prompts=True)
        locations = [locate(item, shapes.is_header) for item in items]
        rows = [row for found in locations for table in (*found.train, *found.test) for row in table.first_rows]
        for inner in (name for name in columns.values() if "." in str(name)):
            rows = [with_nested_column(row, inner) for row in rows]
        present = {NO_COLUMN, *(normalize_name(name) for row in rows for name in row)}
        columns = {field: name for field, name in columns.items() if normalize_name(name) in present} | given
        values = (row.get(shapes.fields_in(tuple(row)).get("label", "")) for row in rows)
        lacks_label_column = "label" in trained["columns"] and "label" not in columns
        if lacks_label_column or Labels(labels).are_for_other_data(values, names_winner=False, is_only_dataset=False):
            labels = LabelSettings()
    config["columns"] = columns
    if not has_explicit_labels:
        config["labels"] = asdict(labels)


def _data_of(settings: dict[str, Any]) -> list[str]:
    lists = (settings[name] for name in _DATA)
    return [str(item) for items in lists if isinstance(items, list | tuple) for item in items]
