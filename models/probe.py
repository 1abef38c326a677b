"""Chooses the fastest forward mode that matches the model's own outputs, by trying each on the model and device."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halotune.core import compat
from halotune.core.console import log
from halotune.core.errors import UsageError, first_line
from halotune.core.patching import patch
from halotune.dataloaders.batching.packing import PackedBatch, Packer
from halotune.dataloaders.tokens import Row, ids_of
from halotune.models.attention import kernels
from halotune.models.attention.shared_prefix import Call
from halotune.models.scorer import ForwardMode, Scorer, logps_of
from halotune.runtime.devices import is_out_of_memory

# The root-mean-square error allowed, relative to the values' standard deviation.
MODEL_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
KERNEL_TOLERANCE = {torch.float32: 1e-2, torch.float16: 0.01, torch.bfloat16: 0.04}  # fp32 may be run as TF32.

UNMODIFIED = ForwardMode("padded", "eager", own_logits=True, own_modules=True)

Run = Callable[[PackedBatch], Tensor]


class Mismatch(Exception):
    pass


def choose_path(scorer: Scorer, run: Run, choice: str, on_all_ranks: Callable[[bool], bool] = bool) -> None:
    """A collective: call it on every rank. `run` scores through the back end, and `on_all_ranks` reduces with AND."""
    probe = _Probe(scorer, run)
    reason = None
    for path in _candidates(scorer, choice):
        try:
            with warnings.catch_warnings(action="ignore"):
                probe.check(path)
            problem = None
        except Exception as error:  # Whatever stops a path from running rules it out.
            if is_out_of_memory(error):
                raise
            problem = first_line(error)
        if on_all_ranks(problem is None):
            scorer.set_path(path)
            if reason and choice == "auto":
                log(f"Attention: using {path.attention}, because {reason}.")
            return
        reason = reason or f"{path.attention} does not work with this model and device ({problem or 'on another rank'})"
    if choice in ("auto", "padded"):
        raise UsageError(f"{type(scorer.base).__name__} cannot be trained as a causal language model: {problem}.")
    raise UsageError(f"model.attention={choice} cannot be used: {reason}. Use model.attention=auto.")


def sample_rows(vocabulary: int) -> list[Row]:
    """Two replies to one prompt, a second prompt that starts like it, and a row that shares nothing."""
    draw = partial(np.random.default_rng(0).integers, vocabulary // 8, vocabulary // 2, dtype=np.int32)
    prompt, alone = draw(7), np.append(np.int32(vocabulary // 2), draw(3))
    parts = [(prompt, draw(5)), (prompt, draw(4)), (np.append(prompt[:3], draw(2)), draw(5)), (alone, draw(4))]
    return [[np.concatenate([~question, reply])] for question, reply in parts]


def _candidates(scorer: Scorer, choice: str) -> Iterator[ForwardMode]:
    if choice == "auto":
        if kernels.is_ampere_or_later(scorer.device) and scorer.dtype != torch.float32:
            yield from (ForwardMode("flash"), ForwardMode("flex"))
        yield ForwardMode("sdpa")
    elif choice != "padded":
        yield ForwardMode(choice)
        return
    own = scorer.own_path
    yield from dict.fromkeys([own, replace(own, own_logits=True), UNMODIFIED])


class _Probe:
    def __init__(self, scorer: Scorer, run: Run) -> None:
        self.scorer, self.run = scorer, run
        self.rows = sample_rows(scorer.config.vocab_size)
        # fp32 shows small faults that 16-bit rounding would hide, but it needs fp32 weights.
        is_exact = all(weight.dtype == torch.float32 for weight in scorer.parameters() if weight.is_floating_point())
        self.dtype = torch.float32 if is_exact and not scorer.casts_weights else scorer.dtype
        self.expected = cache(self._unmodified_scores)
        self.attention_calls = cache(self._check_shared_prefix)

    def check(self, path: ForwardMode) -> None:
        if path.attention == "padded":
            self._compare(self._scores(path))
            return
        if path.attention != "sdpa" and self.scorer.device.type != "cuda":
            raise Mismatch("it needs a CUDA GPU")
        for call in self.attention_calls():
            check_kernel(kernels.KERNELS[path.attention], call, self.scorer.device, self.scorer.dtype)

    def _unmodified_scores(self) -> Tensor:
        """Each row by itself, unpacked, through the model's plain forward pass."""
        whole = [[np.append(row[0], ~ids_of(row[0][-1:]))] for row in self.rows]
        results = torch.cat([self._scores(UNMODIFIED, [row]) for row in whole])
        if not results.isfinite().all():
            raise Mismatch("its own forward pass gives NaN or infinity; the weights may be corrupt, or overflow fp16")
        return results

    def _check_shared_prefix(self) -> list[Call]:
        """Checks the architecture on the simplest kernel, and returns each distinct kind of attention call."""
        _check_layer_kinds(self.scorer)
        self.expected()
        calls: list[Call] = []
        with patch(self.scorer, "calls", calls):
            scores = self._scores(ForwardMode("sdpa"))
        _check_options(calls, self.scorer.config)
        self._compare(scores)
        self._check_rows_are_independent()
        return list({(call.shapes, replace(call.options, sinks=None)): call for call in calls}.values())

    def _check_rows_are_independent(self) -> None:
        """Fills one sequence with NaN. Any mixing of positions outside attention spreads it, however weak."""
        apart = [self.rows[0], self.rows[-1]]
        n_first = self.scorer.packer().pack(apart).chains.lengths[0]  # type: ignore[union-attr]

        def poison(_module: Any, _inputs: Any, embedded: Tensor) -> Tensor:
            return embedded.index_fill(1, torch.arange(n_first, device=embedded.device), torch.nan)

        with self.scorer.base.get_input_embeddings().register_forward_hook(poison):
            scores = self._scores(ForwardMode("sdpa"), apart)
        if scores.isnan().all():
            raise Mismatch("it mixes positions outside attention")

    def _scores(self, path: ForwardMode, rows: list[Row] | None = None) -> Tensor:
        self.scorer.set_path(path)
        with torch.no_grad(), patch(self.scorer, "dtype", self.dtype):
            return logps_of(self.run(self.scorer.packer().pack(rows or self.rows)))

    def _compare(self, scores: Tensor) -> None:
        expected = self.expected()
        error = (scores - expected).square().mean().sqrt().item()
        size = expected.abs().mean().item()
        rounding = 4 * torch.finfo(self.dtype).eps * (size if self.dtype == torch.float32 else min(size, 1))
        if not error <= MODEL_TOLERANCE[self.dtype] * expected.std().item() + rounding:
            raise Mismatch(f"its log-probabilities differ from the model's own by {error:.2g}")


def check_kernel(kernel: kernels.Kernel, call: Call, device: torch.device, dtype: torch.dtype) -> None:
    """Compares outputs and gradients with plain attention, on random inputs of the model's own shapes."""
    tokens = np.arange(300, dtype=np.int32)
    chains = Packer().pack([[tokens[:150]], [np.append(tokens[:100], tokens[200:240])], [tokens[250:]]]).chains
    assert chains is not None
    generator = torch.Generator().manual_seed(0)
    random = partial(torch.randn, generator=generator)
    inputs = [random(shape[1], sum(chains.lengths), shape[3]).to(device, dtype) for shape in call.shapes]
    direction = random(sum(chains.lengths), call.shapes[0][1], call.shapes[2][3]).to(device)
    # The window and the cap are scaled down so that they affect these short inputs.
    options = kernels.Options(
        scale=call.shapes[0][3] ** -0.5 * 1.5,
        window=call.options.window and min(call.options.window, 37),
        softcap=call.options.softcap and 2.0,
        sinks=None if call.options.sinks is None else random(call.shapes[0][1]).to(device),
    )

    def results(function: kernels.Kernel, precision: torch.dtype) -> list[Tensor]:
        query, key, value = leaves = [tensor.to(precision).detach().requires_grad_() for tensor in inputs]
        output = function(query, key, value, kernels.Layout(chains, device), options).float()
        return [output, *torch.autograd.grad((output * direction).sum(), leaves)]

    for got, expected in zip(results(kernel, dtype), results(kernels.plain, torch.float32), strict=True):
        if not (got - expected).norm() <= KERNEL_TOLERANCE[dtype] * expected.norm():
            raise Mismatch("its kernel differs from plain attention")


def _check_layer_kinds(scorer: Scorer) -> None:
    if not compat.can_set_attention(scorer.base):
        raise Mismatch("its attention cannot be replaced")
    kinds = set(getattr(scorer.config, "layer_types", None) or ())
    others = kinds - {"full_attention", "sliding_attention", "attention"}
    if others or compat.is_stateful(scorer.base):
        raise Mismatch(f"it has {', '.join(sorted(others)) or 'recurrent'} layers")


def _check_options(calls: list[Call], config: Any) -> None:
    """Short rows cannot show a long window, so any option that does not reach the kernels rules them out."""
    if not calls:
        raise Mismatch("it does not use the attention function that it is given")
    if unknown := sorted({name for call in calls for name in call.unknown_arguments}):
        raise Mismatch(f"its attention takes {', '.join(unknown)}")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    has_window = getattr(config, "sliding_window", None) and "sliding_attention" in kinds
    if has_window and not any(call.options.window for call in calls):
        raise Mismatch("its sliding window is applied through a mask")
