"""Computes a packed batch's token log-probabilities. This is the module that back ends wrap."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halotune.core import compat
from halotune.dataloaders.batching.packing import PackedBatch, Packer
from halotune.models.adapters.loreft import edit_prompts
from halotune.models.attention import shared_prefix
from halotune.models.attention.kernels import KERNELS, Layout
from halotune.models.attention.rotary import rope_switch, scale_rope_by_row
from halotune.models.fused.fuse import FusedOps
from halotune.models.fused.head import chunked_logps, picked_logps
from halotune.models.patches import Patches
from halotune.runtime.devices import to_device


@dataclass(frozen=True)
class ForwardMode:
    attention: str
    """A kernel on the shared-prefix path, or `padded`."""
    own_attention: str = "eager"
    """The model's own implementation, used when padded."""
    own_logits: bool = False
    """Whether the model computes the logits itself, for every position at once, and not in chunks."""
    own_modules: bool = False
    """Whether the model's norms, MLPs and so on run unfused."""


class Scorer(nn.Module):
    def __init__(self, model: Any, base: Any, dtype: torch.dtype, fused_ops: bool = True) -> None:
        """`base` is the transformers model; `model` is that, or an adapter's wrapper around it."""
        super().__init__()
        self.model = model
        self.__dict__["base"] = base  # Already a submodule through `model`.
        self.base: Any
        self.config = base.config.get_text_config(decoder=True)
        self.dtype = dtype
        self.output_shape = (2,) if hasattr(base, "value_head") else ()
        self.device = torch.device("cpu")
        self.loaded_attention = compat.attention_implementation(base)
        self.path = ForwardMode("padded", self.loaded_attention, own_logits=True)
        self.fused = FusedOps()
        self.patches = Patches(base, self.fused if fused_ops else None)
        self.calls: list[shared_prefix.Call] | None = None
        # Set by back ends: whether the model gets 16-bit copies of its weights, and a fixed number of calls of an
        # output head that has to be called as a module.
        self.casts_weights = False
        self.head_calls: int | None = None

    def set_path(self, path: ForwardMode) -> None:
        wanted = path.own_attention if path.attention == "padded" else shared_prefix.IMPLEMENTATION
        if compat.can_set_attention(self.base):
            self.base.set_attn_implementation(wanted)
        self.path, self.fused.enabled = path, not path.own_modules
        self.fused.scored_positions = None

    def release(self) -> None:
        """Gives the model back its own attention and `forward` methods."""
        self.set_path(self.own_path)
        self.patches.close()

    def packer(self) -> Packer:
        loreft = getattr(self.base, "loreft", None)
        ends = (loreft.config.first_positions, loreft.config.last_positions) if loreft else (0, 0)
        return Packer(self.path.attention != "padded", rope_switch(self.config), ends)

    @property
    def own_path(self) -> ForwardMode:
        """The model's own attention. In some versions SDPA ignores soft-capping, which short rows would not show."""
        has_cap = getattr(self.config, "attn_logit_softcapping", None)
        return ForwardMode("padded", "eager" if has_cap else self.loaded_attention)

    def forward(self, task: PackedBatch | Callable[[Any], Any]) -> Any:
        """Scores a batch, or calls a function with the plain model: back ends gather weights only around `forward`."""
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self._outputs(task) if isinstance(task, PackedBatch) else self._call_with_model(task)

    def _call_with_model(self, function: Callable[[Any], Any]) -> Any:
        with ExitStack() as stack:
            stack.callback(self.set_path, self.path)
            self.set_path(replace(self.own_path, own_modules=self.path.own_modules))
            if hasattr(self.base, "loreft"):
                stack.enter_context(edit_prompts(self.base))
            return function(self.base)

    def _outputs(self, batch: PackedBatch) -> Tensor:
        """[scored], in fp32, row after row: log-probabilities, or rewards. With a value head, [scored, 2]."""
        moved = partial(to_device, device=self.device)
        inputs: dict[str, Any] = {"input_ids": moved(batch.input_ids), "use_cache": False}
        if batch.chains:
            layout = Layout(batch.chains, self.device)
            inputs["position_ids"] = moved(batch.position_ids)
            inputs["chain_attention"] = shared_prefix.ChainAttention(KERNELS[self.path.attention], layout, self.calls)
        if hasattr(self.base, "loreft"):
            self.base.loreft.positions = moved(batch.edited)
        self.fused.scored_positions = moved(np.unique(batch.sources))
        sources, targets = moved(batch.sources), moved(batch.targets)

        with ExitStack() as stack:
            if switch := rope_switch(self.config):
                scale_rope_by_row(stack, self.base, switch, moved(batch.is_long))
            if self.base.get_output_embeddings() is None:
                return self._rewards(inputs, sources)
            logps, hidden = self._logps(inputs, sources, targets)
            return torch.stack([logps, self.base.value_head(hidden)], dim=1) if self.output_shape else logps

    def _logps(self, inputs: dict[str, Any], sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        """Also returns the hidden states at those positions, captured as the input of the output head."""
        head, captured = self.base.get_output_embeddings(), []

        def intercept(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor] | None:
            captured.append(_at(args[0], sources))
            return None if self.path.own_logits else (args[0][:, :0].detach(),)  # The head gets no positions.

        with head.register_forward_pre_hook(intercept):
            logits = self.base(**inputs).logits
        if self.path.own_logits:
            return picked_logps(_at(logits, sources), targets), next(iter(captured), None)
        if len(captured) != 1:
            raise NotImplementedError("the model does not call its output head once")
        if type(head) is not nn.Linear:
            return chunked_logps(head, captured[0], targets, self.config, self.head_calls), captured[0]
        return chunked_logps(partial(self.fused.linear, head), captured[0], targets, self.config), captured[0]

    def _rewards(self, inputs: dict[str, Any], sources: Tensor) -> Tensor:
        """The model's own pooling ignores packing, so the scores of all positions are captured before it."""
        captured = []
        with self.base.score.register_forward_hook(lambda _module, _inputs, scores: captured.append(scores)):
            self.base(**inputs)
        return _at(captured[0], sources)[:, 0].float()


def logps_of(outputs: Tensor) -> Tensor:
    return outputs[:, 0] if outputs.ndim == 2 else outputs


def _at(states: Tensor, positions: Tensor) -> Tensor:
    return states.flatten(0, 1).index_select(0, positions)
