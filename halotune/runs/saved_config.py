"""A run's model is sampled and evaluated as it was trained: its settings stand in for those not given."""

from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from halotune.core.errors import UsageError, did_you_mean
from halotune.dataloaders.formats.columns import NO_COLUMN, normal
from halotune.dataloaders.formats.labels import Labels
from halotune.dataloaders.formats.nested import with_inner_column
from halotune.dataloaders.formats.parser import Shapes
from halotune.dataloaders.readers.locations import is_loader, locate
from halotune.settings import LabelSettings, is_among
from halotune.storage.run_folder import run_that_made
lazy from halotune.models.source import adapter_config, final_in, quantization_of
lazy from halotune.runs.resolve import absolute_dataset

_SPLIT = ("test_fraction", "shuffle")
_DATA = ("datasets", "test_datasets")
_ONLY_FOR_EVAL = ("n_eval_examples", "max_truncated", "humanline", "log_epsilon_P", "log_epsilon_R")
_MODEL = ("added_tokens", "max_length", "max_prompt_length")


def with_runs_settings(composed: dict[str, Any], typed: list[str]) -> dict[str, Any]:
    """`typed` are the names on the command line. Nothing that would run code is taken from a run's folder."""
    composed = deepcopy(composed)
    model = composed["model"]
    folder = Path(str(model["load_from"] or model["name_or_path"] or "no model")).expanduser()
    if model["load_from"] and not folder.is_dir():
        runs = [str(path.parent) for path in Path(composed["cache_dir"]).expanduser().glob("*/run.json")]
        hint = did_you_mean(str(Path(composed["cache_dir"], folder.name)), runs)
        raise UsageError(f"model.load_from: there is no folder {folder}.{hint}")
    run, folder = run_that_made(folder), Path(final_in(str(folder)))
    if run or adapter_config(folder):
        model |= {"load_from": str(folder), "name_or_path": model["name_or_path"] if model["load_from"] else ""}
    model |= {"use_peft": False, "peft": {}}  # They would add a new adapter, which has learned nothing.
    if "model.quantization" not in typed:
        model["quantization"] = quantization_of(folder) or model["quantization"]
    if run:
        _inherit(composed, run.config(), typed)
    if composed["test_datasets"] and not composed["datasets"]:
        composed |= {"datasets": composed["test_datasets"], "split": "test"}
    return composed


def _inherit(composed: dict[str, Any], trained: dict[str, Any], typed: list[str]) -> None:
    def is_typed(name: str) -> bool:
        return any(is_among(key, [name]) for key in typed)

    names = [*_SPLIT, *(_ONLY_FOR_EVAL if composed["mode"] == "eval" else ())]
    if not any(map(is_typed, _DATA)) and not any(map(is_loader, _data_of(trained))):
        names += _DATA
    composed |= {name: trained[name] for name in names if not is_typed(name)}
    _inherit_reading(composed, trained, is_typed("labels"))
    composed["template_args"] = trained["template_args"] | composed["template_args"]
    if not is_typed("test_seed"):
        composed["test_seed"] = trained["seed"] if trained.get("test_seed") is None else trained["test_seed"]
    if trained["template"] == "plain" and not is_typed("template"):  # Any other is saved with the model.
        composed["template"] = "plain"
    if "_target_" not in composed.get("loss", {}) and trained["loss"]["_target_"].startswith("halotune.trainers."):
        composed["loss"] = trained["loss"] | composed.get("loss", {})
    of_model = list(_MODEL)
    if is_typed("model.max_length"):
        of_model.remove("max_prompt_length")
    composed["model"] |= {name: trained["model"][name] for name in of_model if not is_typed(f"model.{name}")}


def _inherit_reading(composed: dict[str, Any], trained: dict[str, Any], are_labels_typed: bool) -> None:
    """Other data is read as the run's was, as far as it has the same columns and the same kind of labels."""
    items, typed = _data_of(composed), composed["columns"]
    labels = TypeAdapter(LabelSettings).validate_python(trained["labels"])
    if not isinstance(typed, dict) or (not trained["columns"] and labels == LabelSettings()):
        return
    columns = {field: name for field, name in trained["columns"].items() if name not in typed.values()} | typed
    if {*map(absolute_dataset, items)} != {*map(absolute_dataset, _data_of(trained))}:
        shapes = Shapes(columns, bare_prompts=True)
        locations = [locate(item, shapes.is_header) for item in items]
        rows = [row for found in locations for table in (*found.train, *found.test) for row in table.first_rows]
        for inner in (name for name in columns.values() if "." in str(name)):
            rows = [with_inner_column(row, inner) for row in rows]
        present = {NO_COLUMN, *(normal(name) for row in rows for name in row)}
        columns = {field: name for field, name in columns.items() if normal(name) in present} | typed
        values = (row.get(shapes.fields_in(tuple(row)).get("label", "")) for row in rows)
        lacks_its_column = "label" in trained["columns"] and "label" not in columns
        if lacks_its_column or Labels(labels).are_for_other_data(values, names_winner=False, is_only_dataset=False):
            labels = LabelSettings()
    composed["columns"] = columns
    if not are_labels_typed:
        composed["labels"] = asdict(labels)


def _data_of(settings: dict[str, Any]) -> list[str]:
    lists = (settings[name] for name in _DATA)
    return [str(item) for items in lists if isinstance(items, list) for item in items]
