"""Writes the trained model to the run folder, and pushes it to the Hub."""

__lazy_modules__ = ["huggingface_hub"]

import glob
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from huggingface_hub import HfApi
from safetensors import SafetensorError

from halotune.core.console import log
from halotune.core.errors import TrainingError, UsageError, first_line
from halotune.models.export.writer import Exporter, Saved
from halotune.models.prepare import Policy
from halotune.settings import HubSettings
from halotune.storage.model_files import ModelFiles
from halotune.storage.run_folder import RunFolder

# The files that from_pretrained reads. If an earlier model's stayed in the repository, they could be loaded instead.
_MODEL_FILE = re.compile(
    r"([\w.-]+\.safetensors|(pytorch|adapter)_model[\w.-]*\.bin)(\.index\.json)?|"
    r"(config|(adapter|generation|tokenizer)_config|loreft|tokenizer|special_tokens_map|added_tokens|vocab)\.json|"
    r"chat_template\.(jinja|json)|tokenizer\.model|merges\.txt|base_(fingerprint|quantization)\.txt"
)


def write_final(
    exporter: Exporter, policy: Policy, trained: Iterable[tuple[str, torch.Tensor]], folder: RunFolder
) -> Saved:
    try:
        with ModelFiles(folder.path).staging(replaces_all=True) as staging:
            return exporter.write(policy, trained, staging)
    except (OSError, SafetensorError) as error:
        raise TrainingError(
            f"Cannot write {folder.path / 'FINAL'}: {first_line(error)}. "
            "Free some disk space, then run the same command."
        ) from None


def push(folder: Path, settings: HubSettings) -> None:
    files = [path for path in folder.rglob("*") if path.is_file()]
    pushed = ModelFiles(folder.parent).owned_even_if_edited(files)  # Users may keep their data there too.
    try:
        api = HfApi()
        # A repository that exists keeps its visibility, whatever is asked for here.
        url = api.create_repo(str(settings.repo_id), private=settings.private, exist_ok=True)
        is_private = api.model_info(url.repo_id).private
        if settings.private and not is_private:
            raise UsageError(
                f"{url.repo_id} is public, so nothing was pushed. The model is safe in {folder}. Push it with "
                "mode=export: to another hub.repo_id, or with hub.private=false to publish it."
            )
        earlier = filter(_MODEL_FILE.fullmatch, api.list_repo_files(url.repo_id))
        stale = sorted(name for name in earlier if folder / name not in pushed)
        api.upload_folder(
            repo_id=url.repo_id,
            folder_path=folder,
            allow_patterns=[glob.escape(path.relative_to(folder).as_posix()) for path in pushed],
            delete_patterns=stale or None,
            commit_message="Upload a model trained with halotune",
        )
    except UsageError:
        raise
    except Exception as error:  # The Hub's client raises its HTTP library's errors as well as its own.
        raise TrainingError(
            f"Cannot push to {settings.repo_id}: {first_line(error)}\nThe model is safe in {folder}. "
            "Check the name and the network, run `hf auth login`, then push with mode=export."
        ) from None
    if others := sorted(str(path.relative_to(folder)) for path in {*files} - {*pushed}):
        log(f"Not pushed, since halotune did not write them: {', '.join(others)}")
    if stale:
        log(f"Removed an earlier model's files, which stay in the repository's history: {', '.join(stale)}")
    log(f"Pushed to {url}, which is {'private' if is_private else 'public'}.")
