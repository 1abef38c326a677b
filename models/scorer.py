"""A batch in, token log-probabilities out. Back ends wrap this one module."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halotune.dataloaders.batching.packing import PackedBatch, Packer
from halotune.models.adapters.loreft import find_prompts_itself
from halotune.models.attention import shared_prefix
from halotune.models.attention.kernels import KERNELS, Layout
from halotune.models.attention.rotary import rope_switch, switching_by_row
from halotune.models.blocks import find_blocks
from halotune.models.fused.fuse import Shortcuts
from halotune.models.fused.head import chunked_logps, picked_logps
from halotune.runtime.devices import to_device


@dataclass(frozen=True)
class ForwardMode:
    attention: str
    """A kernel on the shared-prefix path, or `padded`."""
    own_attention: str = "eager"
    """The model's own implementation, used when padded."""
    own_logits: bool = False
    """Whether the model makes the logits itself, for every position at once."""
    own_modules: bool = False
    """Whether the model's norms, MLPs and so on run as they are written, and not in their faster forms."""


class Scorer(nn.Module):
    def __init__(self, model: Any, base: Any, dtype: torch.dtype) -> None:
        """`base` is the transformers model; `model` is that, or an adapter's wrapper around it."""
        super().__init__()
        self.model = model
        self.__dict__["base"] = base  # Already a submodule through `model`.
        self.base: Any
        self.config = base.config.get_text_config(decoder=True)
        self.dtype = dtype
        self.output_shape = (2,) if hasattr(base, "value_head") else ()
        self.device = torch.device("cpu")
        self.loaded_attention = base.config._attn_implementation
        self.path = ForwardMode("padded", self.loaded_attention, own_logits=True)
        self.shortcuts = Shortcuts(find_blocks(base))
        self.calls: list[shared_prefix.Call] | None = None
        # A back end may change these: whether it hands the model 16-bit copies of its weights, and whether a head
        # that must be called as a module is called a fixed number of times.
        self.casts_weights = False
        self.head_calls: int | None = None

    def take(self, path: ForwardMode) -> None:
        wanted = path.own_attention if path.attention == "padded" else shared_prefix.IMPLEMENTATION
        if self.base._can_set_attn_implementation():
            self.base.set_attn_implementation(wanted)
        self.path, self.shortcuts.enabled = path, not path.own_modules
        self.shortcuts.read_positions = None

    def packer(self) -> Packer:
        loreft = getattr(self.base, "loreft", None)
        ends = (loreft.config.first_positions, loreft.config.last_positions) if loreft else (0, 0)
        return Packer(self.path.attention != "padded", rope_switch(self.config), ends)

    @property
    def own_path(self) -> ForwardMode:
        """The model's own attention. Some versions' SDPA leaves a soft cap out, which short rows would not show."""
        return ForwardMode(
            "padded", "eager" if getattr(self.config, "attn_logit_softcapping", None) else self.loaded_attention
        )

    def forward(self, task: PackedBatch | Callable[[Any], Any]) -> Any:
        """A function is called with the plain model. It comes through here because back ends gather weights here."""
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self._outputs(task) if isinstance(task, PackedBatch) else self._lend_to(task)

    def _lend_to(self, function: Callable[[Any], Any]) -> Any:
        with ExitStack() as stack:
            stack.callback(self.take, self.path)
            self.take(replace(self.own_path, own_modules=self.path.own_modules))
            if hasattr(self.base, "loreft"):
                stack.callback(find_prompts_itself(self.base))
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
        self.shortcuts.read_positions = moved(np.unique(batch.sources))
        sources, targets = moved(batch.sources), moved(batch.targets)

        with ExitStack() as stack:
            if switch := rope_switch(self.config):
                stack.enter_context(switching_by_row(self.base, switch, moved(batch.is_long)))
            if self.base.get_output_embeddings() is None:
                return self._rewards(inputs, sources)
            logps, hidden = self._logps(inputs, sources, targets)
            return torch.stack([logps, self.base.value_head(hidden)], dim=1) if self.output_shape else logps

    def _logps(self, inputs: dict[str, Any], sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        """Also the hidden states that they come from, taken as the model hands them to its output head."""
        head, taken = self.base.get_output_embeddings(), []

        def intercept(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor] | None:
            taken.append(_at(args[0], sources))
            return None if self.path.own_logits else (args[0][:, :0].detach(),)  # No positions to work on.

        with head.register_forward_pre_hook(intercept):
            logits = self.base(**inputs).logits
        if self.path.own_logits:
            return picked_logps(_at(logits, sources), targets), next(iter(taken), None)
        if len(taken) != 1:
            raise NotImplementedError("the model does not call its output head once")
        if type(head) is not nn.Linear:
            return chunked_logps(head, taken[0], targets, self.config, self.head_calls), taken[0]
        return chunked_logps(partial(self.shortcuts.linear, head), taken[0], targets, self.config), taken[0]

    def _rewards(self, inputs: dict[str, Any], sources: Tensor) -> Tensor:
        """The model's own pooling knows nothing of packing, so its score for every position is taken before that."""
        taken = []
        with self.base.score.register_forward_hook(lambda _module, _inputs, scores: taken.append(scores)):
            self.base(**inputs)
        return _at(taken[0], sources)[:, 0].float()


def logps_of(outputs: Tensor) -> Tensor:
    return outputs[:, 0] if outputs.ndim == 2 else outputs


def _at(states: Tensor, positions: Tensor) -> Tensor:
    return states.flatten(0, 1).index_select(0, positions)
