"""Packing, the kernels and the probe."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import varlen
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from halotune.core.errors import UsageError
from halotune.dataloaders.batching.microbatches import split_microbatches
from halotune.dataloaders.batching.packing import Packer
from halotune.models.attention import kernels
from halotune.models.attention.shared_prefix import Call
from halotune.models.fused import head
from halotune.models.probe import Mismatch, check_kernel, choose_path
from halotune.models.scorer import ForwardMode, Scorer
from tests.support import plain, tiny

CPU = torch.device("cpu")
FEW_TOKENS = st.lists(st.integers(4, 6), min_size=1, max_size=8)  # So few that prefixes often coincide.
ROWS = st.lists(st.tuples(FEW_TOKENS, FEW_TOKENS), min_size=1, max_size=8)


def as_rows(pairs):
    return [[np.array([~token for token in prompt] + reply, np.int32)] for prompt, reply in pairs]


def scorer_of(model, path=None):
    scorer = Scorer(model.eval(), model, torch.float32)
    scorer.device = model.device
    if path:
        scorer.set_path(path)
    return scorer


@cache
def both_ways(architecture):
    packed, reference = (tiny.make_model(architecture).to(tiny.DEVICE).eval() for _ in range(2))
    return scorer_of(packed, ForwardMode("sdpa")), reference


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
@given(ROWS)
def test_packing_changes_no_logp_and_computes_each_prefix_once(architecture, pairs):
    scorer, model = both_ways(architecture)
    batch = Packer().pack(as_rows(pairs))
    torch.testing.assert_close(scorer(batch), torch.cat([plain.token_logps(model, *pair) for pair in pairs]))
    prefixes = {tuple((prompt + reply)[:end]) for prompt, reply in pairs for end in range(1, len(prompt + reply))}
    assert batch.input_ids.size == Packer().cost(as_rows(pairs)) == len(prefixes)


@given(ROWS, st.integers(1, 60), st.integers(1, 3), st.booleans())
def test_microbatches_hold_every_item_once_and_within_the_budget(pairs, budget, n_processes, shares):
    rows, packer = as_rows(pairs), Packer(shares)
    batches = split_microbatches([[row] for row in rows], packer, budget, n_processes)
    assert sorted(i for batch in batches for i in batch) == list(range(len(rows)))
    assert len(batches) % n_processes == 0
    for batch in batches:
        if len({tuple(pairs[i][0]) for i in batch}) > 1:
            assert packer.cost([rows[i] for i in batch]) <= budget


def test_a_long_reply_and_a_chunked_head_give_the_plain_gradients(monkeypatch):
    monkeypatch.setitem(head.CHUNK_ELEMENTS, tiny.DEVICE.type, 100 * tiny.VOCABULARY)
    words = np.random.default_rng(0).integers(4, 400, 1300).tolist()
    pairs = [(words[:20], words[20:650]), (words[:20], words[650:])]
    scorer, model = scorer_of(tiny.make_model().to(tiny.DEVICE), ForwardMode("sdpa")), tiny.make_model().to(tiny.DEVICE)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        scorer(Packer().pack(as_rows(pairs))).mean().backward()
    torch.cat([plain.token_logps(model, *pair) for pair in pairs]).mean().backward()
    for ours, theirs in zip(scorer.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    assert 0 < sum(len(tensor) for tensor in kept if tensor.shape[1:] == (tiny.VOCABULARY,)) - 32 <= 100


def call(**options):
    shapes = (torch.Size([1, 4, 9, 8]), torch.Size([1, 2, 9, 8]), torch.Size([1, 2, 9, 8]))
    return Call(shapes, kernels.Options(1.0, **options), [])


def variable_length(query, key, value, query_ends, key_ends, max_queries, max_keys, scale, window_size):
    """What the variable-length kernels document, sequence by sequence."""
    assert query_ends.dtype == key_ends.dtype == torch.int32 and window_size[1] == 0
    assert (max_queries, max_keys) == (query_ends.diff().max(), key_ends.diff().max())
    outputs = []
    for (a, b), (c, d) in zip(pairwise(query_ends.tolist()), pairwise(key_ends.tolist()), strict=True):
        mask = causal_lower_right(b - a, d - c)._materialize()
        if window_size[0] >= 0:
            mask = mask.triu((d - c) - (b - a) - window_size[0])
        pieces = (piece.transpose(0, 1)[None] for piece in (query[a:b], key[c:d], value[c:d]))
        outputs.append(scaled_dot_product_attention(*pieces, mask, scale=scale, enable_gqa=True)[0].transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [None, 4096])
@pytest.mark.parametrize("library", ["flash-attn", "torch 2.11", "torch 2.16"])
def test_the_inputs_to_the_variable_length_kernels(monkeypatch, library, window):
    def flash_attn(*inputs, softmax_scale, causal, window_size, softcap):
        assert causal and softcap == 0
        return variable_length(*inputs, softmax_scale, window_size)

    def older(*inputs, scale, window_size):
        return variable_length(*inputs, scale, window_size)

    def newer(*inputs, scale, window_size, enable_gqa=False):
        assert enable_gqa
        return variable_length(*inputs, scale, window_size)

    monkeypatch.setattr(kernels, "_flash_attn", lambda: flash_attn if library == "flash-attn" else None)
    monkeypatch.setattr(varlen, "varlen_attn", older if library == "torch 2.11" else newer)
    check_kernel(kernels.flash, call(window=window), CPU, torch.float32)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("options", [{}, {"window": 3, "softcap": 1.5}, {"sinks": torch.arange(4.0)}])
def test_the_forward_pass_of_flex_attention(options):
    chains = (
        Packer().pack(as_rows([([4, 5, 6], [7, 8, 9]), ([4, 5, 6], [9, 9]), ([4, 6], [7] * 5), ([5], [6, 7])])).chains
    )
    inputs = [torch.randn(heads, sum(chains.lengths), 16) for heads in (4, 2, 2)]
    ours, expected = (
        kernel(*inputs, kernels.Layout(chains, CPU), kernels.Options(0.4, **options))
        for kernel in (kernels.flex, kernels.plain)
    )
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("fault", ["ignores the window", "cuts a gradient"])
def test_the_probe_catches_a_faulty_kernel(fault):
    def faulty(query, key, value, layout, options):
        if fault == "ignores the window":
            return kernels.sdpa(query, key, value, layout, kernels.Options(options.scale))
        return kernels.sdpa(query, key.detach() + 0 * key, value, layout, options)

    with pytest.raises(Mismatch):
        check_kernel(faulty, call(window=4096), CPU, torch.bfloat16)


def with_faint_mixing(model):
    def mix(_module, _inputs, output):
        return output + 1e-9 * output.cumsum(1)

    model.model.layers[0].mlp.register_forward_hook(mix)


def with_unknown_option(model):
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"block_size": 4096}), with_kwargs=True
    )


def with_window_in_the_mask(model):
    model.config.sliding_window = 4096


def with_unusual_logits(model):
    def halve(_module, _inputs, output):
        output.logits = output.logits / 2

    model.register_forward_hook(halve)


@pytest.mark.parametrize(
    "change", [with_faint_mixing, with_unknown_option, with_window_in_the_mask, with_unusual_logits]
)
def test_an_unusual_model_moves_to_the_padded_path_and_an_explicit_choice_fails(change, capsys):
    model = tiny.make_model()
    change(model)
    scorer = scorer_of(model)
    choose_path(scorer, scorer, "auto")
    assert (scorer.path.attention, scorer.path.own_logits) == ("padded", change is with_unusual_logits)
    assert "using padded, because" in capsys.readouterr().out
    with pytest.raises(UsageError, match=r"model\.attention=sdpa cannot be used"):
        choose_path(scorer, scorer, "sdpa")


def test_a_bidirectional_model_is_refused():
    scorer = scorer_of(tiny.make_model("bert", is_decoder=False, initializer_range=0.5, pad_token_id=0))
    with pytest.raises(UsageError, match="cannot be trained as a causal language model"):
        choose_path(scorer, scorer, "auto")
