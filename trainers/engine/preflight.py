"""One small forward and backward pass before step 1, to check that gradients reach the trainable weights."""

import re
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from halotune.core.errors import TrainingError
from halotune.models.probe import sample_rows
from halotune.trainers.backends.single import Backend

_CAUSE = "Look for detach(), .data or no_grad() in the model's code or in a hook."


def check_gradients(backend: Backend) -> None:
    """This is a collective: call it on every rank."""
    scorer, model, names = backend.policy.scorer, backend.policy.model, list(backend.weights)
    ran: set[str] = set()

    def record(name: str, *_: Any) -> None:
        if torch.is_grad_enabled():
            ran.add(name)

    with ExitStack() as hooks, backend.record_gradients() as seen, backend.microbatch(is_last=True):
        for name, module in model.named_modules():
            if next(module.children(), None) is None:
                hooks.enter_context(module.register_forward_pre_hook(partial(record, name)))
        logps = backend.score(scorer.packer().pack(sample_rows(scorer.config.vocab_size)))
        if not logps.requires_grad:
            raise TrainingError(
                "The loss is cut off from every trainable weight. torch would report this as 'element 0 of tensors "
                f"does not require grad and does not have a grad_fn'. Trainable: {_listed(names)}. {_CAUSE}"
            )
        backend.backward(logps.mean())
    backend.discard_gradients()
    is_reached = dict(zip(names, backend.world.count(*(name in seen for name in names)), strict=True))
    is_nonzero = dict(zip(names, backend.world.count(*(seen.get(name, False) for name in names)), strict=True))

    # A module that did not run, such as an expert that no token chose or a vision tower, gets no gradient.
    owners = {name: name.rpartition(".")[0] for name in backend.weights}
    reached = {owner for name, owner in owners.items() if is_reached[name]}
    if cut_off := [owner for owner in dict.fromkeys(owners.values()) if owner in ran and owner not in reached]:
        raise TrainingError(f"No gradient reaches {_listed(cut_off)}, so they would never train. {_CAUSE}")

    # Single weights may start with a zero gradient, as LoRA's A does, but a whole block may not.
    blocks = [name for name, module in model.named_modules() if module in backend.policy.blocks]
    groups = {block: [name for name in names if name.startswith(f"{block}.")] for block in blocks}
    if hasattr(scorer.base, "loreft"):  # After the last block, only a prompt's last position is read.
        groups.pop(blocks[-1])
    groups = {block: members for block, members in groups.items() if members} or {"the model": names}
    if dead := [block for block, members in groups.items() if not any(map(is_nonzero.get, members))]:
        raise TrainingError(
            f"The gradient is missing or exactly zero throughout {_listed(dead)}, so it would never train. {_CAUSE}"
        )
    backend.start_training(all(is_reached.values()))


def _listed(names: list[str]) -> str:
    """Lists one name of each kind, since the blocks repeat."""
    kinds = list({re.sub(r"\.\d+\.", ".", name): name for name in reversed(names)}.values())[::-1][:8]
    return ", ".join(kinds) + (f" and {len(names) - len(kinds)} more like them" if len(names) > len(kinds) else "")
