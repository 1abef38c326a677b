"""Every way of training gives the plain run's gradients, and saves what it learned."""

import copy
import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import halotune
from halotune.models.export.writer import Exporter
from halotune.models.scorer import ForwardMode
from tests.support import plain, tiny
from tests.support.runs import PLAIN_LOSSES, PLAINLY, assert_same_steps, examples_for

LORA = {"model.use_peft": True}
WAYS = {
    "full": {},
    "lora": LORA,
    "4bit": LORA | {"model.quantization": "4bit"},
    "8bit": LORA | {"model.quantization": "8bit"},
    "loreft": LORA | {"model.peft.type": "loreft", "model.peft.lora_r": 4, "model.peft.first_positions": 2},
}
TOKENS = torch.tensor([[5, 80, 200, 31, 3, 2, 77, 150, 9, 300, 12, 13]])


@pytest.fixture
def trained_logits(monkeypatch):
    """Collects the logits of each model as training left it, just before it is saved."""
    found, write = [], Exporter.write

    def spy(self, policy, *arguments):
        policy.scorer.set_path(ForwardMode("padded"))
        tokens = TOKENS.clone()
        tokens[0, 3] = policy.scorer.config.vocab_size - 1
        found.append((tokens, policy.model(input_ids=tokens).logits.detach()))
        return write(self, policy, *arguments)

    monkeypatch.setattr(Exporter, "write", spy)
    return found


def assert_same_logits(model, trained_logits):
    tokens, expected = trained_logits[-1]
    torch.testing.assert_close(model(input_ids=tokens).logits, expected, atol=2e-5, rtol=1e-4)


def dequantized_by_transformers(folder, bits):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, f"load_in_{bits}": True}
    quantized = AutoModelForCausalLM.from_pretrained(folder, quantization_config=BitsAndBytesConfig(**options))
    model = plain.load(folder)
    model.load_state_dict(quantized.dequantize().state_dict())
    return model


class PlainLoreft(torch.nn.Module):
    """The paper's formula, at the first two and last five positions of a prompt that ends 'assistant\\n'."""

    def __init__(self, model, tokenizer):
        super().__init__()
        self.model, self.tokenizer = model.requires_grad_(False), tokenizer
        self.a = torch.nn.ParameterList(torch.nn.init.orthogonal_(torch.empty(4, 32)) for _ in range(2))
        self.w_minus_r = torch.nn.ParameterList(torch.zeros(4, 32) for _ in range(2))
        self.b = torch.nn.ParameterList(torch.zeros(4) for _ in range(2))

    def forward(self, input_ids):
        header = self.tokenizer("<|im_start|>assistant\n")["input_ids"]
        end = max(i for i, token in enumerate(input_ids[0]) if token == header[0]) + len(header)
        is_edited = torch.tensor([i < 2 or end - 5 <= i < end for i in range(input_ids.shape[1])])[:, None]

        def edit(i, h):
            rows = []
            for row in self.a[i]:
                row = row - sum((row @ earlier) * earlier for earlier in rows)
                rows.append(row / row.norm())
            r = torch.stack(rows)
            return torch.where(is_edited, h + (h @ (self.w_minus_r[i] + r).T + self.b[i] - h @ r.T) @ r, h)

        hooks = [
            layer.register_forward_hook(lambda _m, _i, h, i=i: edit(i, h))
            for i, layer in enumerate(self.model.model.layers)
        ]
        output = self.model(input_ids=input_ids)
        for hook in hooks:
            hook.remove()
        return output


def plain_start(folder, way):
    model = dequantized_by_transformers(folder, way) if "bit" in way else plain.load(folder)
    torch.manual_seed(1)
    if way == "loreft":
        return PlainLoreft(model, AutoTokenizer.from_pretrained(folder))
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    return model if way == "full" else peft.get_peft_model(model, config)


# Every way meets every loss, and runs both with and without checkpointing. So does every loss.
@pytest.mark.parametrize(
    ("loss", "way", "checkpointing"),
    [(loss, way, (i + j) % 2 == 0) for i, loss in enumerate(PLAIN_LOSSES) for j, way in enumerate(WAYS)],
)
def test_gradients_match_plain_training_and_only_trainable_weights_change(train, llama, loss, way, checkpointing):
    rows = examples_for(loss, 8)
    run = train(loss, rows, PLAINLY | WAYS[way] | {"model.activation_checkpointing": checkpointing})
    model, steps = plain.train(llama, PLAIN_LOSSES[loss], rows, 4, 0.05, model=plain_start(llama, way))
    assert_same_steps(run.steps, steps)
    assert (run.summary["attention"], run.summary["activation_checkpointing"]) == ("sdpa", checkpointing)
    assert run.summary["trainable_parameters"] == sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert run.summary["changed_parameters"] > run.summary["trainable_parameters"] / 2
    if way == "loreft":
        prompt, reply = plain.tokenize(model.tokenizer, "A new question?", "An answer.")
        restored = plain.token_logps(halotune.load(run.folder / "FINAL"), prompt, reply, prompt_length=len(prompt))
        torch.testing.assert_close(restored, plain.token_logps(model, prompt, reply))
    else:
        assert plain.largest_difference(run.model, model if way == "full" else model.merge_and_unload()) < 1e-6
    if way == "lora":
        changed = {
            name
            for name, weight in plain.load(llama).named_parameters()
            if not weight.equal(run.model.get_parameter(name))
        }
        assert len(changed) == 14 and all("_proj" in name for name in changed)


def test_checkpointing_recomputes_blocks(train, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaAttention

    calls, forward = [], LlamaAttention.forward

    def counted(self, hidden_states, **others):
        calls.append(hidden_states.shape[1] > 100)
        return forward(self, hidden_states, **others)

    monkeypatch.setattr(LlamaAttention, "forward", counted)
    for checkpointing, expected in ((False, 4), (True, 8)):
        calls.clear()
        train("sft", examples_for("sft", 8), PLAINLY | LORA | {"model.activation_checkpointing": checkpointing})
        assert sum(calls) == expected


@pytest.mark.parametrize(
    "method",
    [
        {"type": "dora"},
        {"type": "lora", "use_rslora": True, "bias": "all"},
        {"type": "boft", "boft_block_size": 4},
        {"type": "ia3", "target_modules": ["k_proj", "down_proj"], "feedforward_modules": ["down_proj"]},
        {"type": "ia3"},
        {"type": "loha", "lora_r": 4},
        {"type": "vera", "target_modules": ["q_proj", "o_proj"]},
        {"type": "lora", "init_lora_weights": "pissa", "lora_r": 4},
        {"type": "lora", "target_modules": ["q_proj", "lm_head", "embed_tokens"]},
    ],
    ids=str,
)
def test_other_peft_methods_train_and_both_saves_give_the_trained_logits(train, tmp_path, trained_logits, method):
    folder = tiny.save_model(tmp_path / "model", attention_bias=True, dtype=torch.bfloat16)
    settings = {f"model.peft.{key}": value for key, value in method.items()} | {"model.name_or_path": folder}
    run = train(
        "dpo",
        examples_for("dpo", 8),
        PLAINLY | LORA | settings | {"optimizer": "AdamW", "lr": 1e-3, "save_dtype": "fp32"},
    )
    assert plain.largest_difference(run.model, plain.load(folder)) > 1e-5
    assert_same_logits(run.model, trained_logits)
    assert_same_logits(halotune.load(run.folder / "adapter").float(), trained_logits)
    # PiSSA splits the base in its stored dtype. For the others, fp32 keeps peft from rounding a trained bias.
    base = AutoModelForCausalLM.from_pretrained(folder, dtype="auto" if "pissa" in method.values() else torch.float32)
    assert_same_logits(peft.PeftModel.from_pretrained(base, run.folder / "adapter").float(), trained_logits)


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral", "gemma2"])
@pytest.mark.parametrize("way", ["lora", "4bit"])
def test_other_architectures_merge_to_the_trained_logits(train, tmp_path, trained_logits, architecture, way):
    folder = tiny.save_model(tmp_path / "model", architecture)
    run = train("sft", examples_for("sft", 8), PLAINLY | WAYS[way] | {"model.name_or_path": folder})
    assert_same_logits(run.model, trained_logits)


@pytest.mark.parametrize("table", ["lm_head", "embed_tokens"])
def test_an_adapter_on_one_of_two_tied_embeddings_is_merged_into_that_one(train, tmp_path, trained_logits, table):
    folder = tiny.save_model(tmp_path / "model", tie_word_embeddings=True)
    run = train(
        "sft",
        examples_for("sft", 8),
        PLAINLY | LORA | {"model.name_or_path": folder, "model.peft.target_modules": [table]},
    )
    assert_same_logits(run.model, trained_logits)


def test_a_misspelt_target_is_refused(fails):
    settings = LORA | {"model.peft.target_modules": ["q_proj", "v_prj"]}
    assert "no layer v_prj. Did you mean v_proj?" in fails("sft", examples_for("sft", 8), settings)


def test_a_base_model_under_a_chat_template_trains_its_tokens(train, tmp_path):
    folder = tiny.save_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(eos="</s>"), eos_token_id=1)
    run = train("sft", examples_for("sft", 8), PLAINLY | LORA | {"model.name_or_path": folder})
    assert (run.model.lm_head.weight != plain.load(folder).lm_head.weight).any(1).nonzero().flatten().tolist() == [2, 3]


def test_a_loaded_adapter_needs_its_own_base_and_settings(train, fails, tmp_path):
    rows, folder = examples_for("sft", 8), tiny.save_model(tmp_path / "model")
    settings = PLAINLY | LORA | {"model.name_or_path": folder, "model.peft.lora_r": 4}
    settings["model.load_from"] = train("sft", rows, settings).folder / "adapter"
    assert train("sft", rows, settings).steps
    assert "has 4, and keeps its own settings" in fails("sft", rows, settings | {"model.peft.lora_r": 8})
    assert "has no row for <b>" in fails("sft", rows, settings | {"model.added_tokens": ["'<b>'"]})
    tiny.save_model(folder, seed=3)
    assert "trained on other weights" in fails("sft", rows, settings)


def test_a_method_that_cannot_be_merged_is_refused_before_training(fails):
    assert "cannot be merged" in fails(
        "sft", examples_for("sft", 8), LORA | {"model.peft.alora_invocation_tokens": [2]}
    )


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("way", [{}, LORA, LORA | {"model.peft.type": "loha"}], ids=["full", "lora", "loha"])
def test_added_tokens_train_and_survive_every_save(train, tmp_path, trained_logits, way, is_tied):
    folder = tiny.save_model(tmp_path / "model", tie_word_embeddings=is_tied)
    rows = [
        {"prompt": f"<ask>{pair['prompt']}", "completion": f"<say>{pair['chosen']}"} for pair in tiny.sample_pairs(8)
    ]
    settings = PLAINLY | way | {"model.name_or_path": folder, "model.added_tokens": ["'<ask>'", "'<say>'"]}
    run = train("sft", rows, settings)
    assert AutoTokenizer.from_pretrained(run.folder / "FINAL")("<ask><say>")["input_ids"] == [420, 421]
    for table in ("get_input_embeddings", "get_output_embeddings"):
        new, old = (getattr(model, table)().weight for model in (run.model, plain.load(folder)))
        assert (new[420:] - old.mean(0)).abs().amax(1).min() > 1e-6
        assert way != LORA or new[:420].equal(old)
    assert_same_logits(run.model, trained_logits)
    if way:
        assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter"), trained_logits)
        assert_same_logits(halotune.load(run.folder / "adapter"), trained_logits)


@pytest.mark.parametrize("looks", ["zero", "like its neighbour"])
def test_an_untrained_end_token_trains_with_the_adapter(train, tmp_path, looks):
    folder = tiny.save_model(tmp_path / "model")
    start = plain.load(folder)
    start.lm_head.weight.data[3] = 0 if looks == "zero" else start.lm_head.weight[1] * 1.01
    start = copy.deepcopy(start)  # Its weights are mapped from the file that is overwritten next.
    start.save_pretrained(folder)
    run = train("sft", examples_for("sft", 8), PLAINLY | LORA | {"model.name_or_path": folder})
    assert (run.model.lm_head.weight != start.lm_head.weight).any(1).nonzero().flatten().tolist() == [3]


def test_a_merge_into_bf16_weights_keeps_what_was_learned(train, tmp_path, trained_logits):
    folder = tiny.save_model(tmp_path / "model", dtype=torch.bfloat16)
    run = train("dpo", examples_for("dpo", 8), LORA | {"model.name_or_path": folder, "model.batch_size": 4})
    assert run.summary["saved_dtype"] == "float32"
    assert run.steps[0]["lr"] == 1e-5
    assert_same_logits(run.model, trained_logits)


def test_a_model_larger_than_memory_is_saved_through_files(train, monkeypatch):
    expected = train("sft", examples_for("sft", 8), PLAINLY | LORA)
    readings, mapped, from_file = iter([3]), [], torch.from_file
    monkeypatch.setattr(torch, "from_file", lambda path, **options: mapped.append(path) or from_file(path, **options))
    monkeypatch.setattr("halotune.models.export.writer.free_memory", lambda _: next(readings, 0))
    assert plain.largest_difference(train("sft", examples_for("sft", 8), PLAINLY | LORA).model, expected.model) == 0
    assert len(mapped) > 14


def test_load_from_mistakes(train, refused, tmp_path):
    earlier, rows = train("sft", examples_for("sft", 8), PLAINLY | LORA).folder, examples_for("dpo", 8)
    assert "holds no model or adapter" in refused("dpo", rows, {"model.load_from": earlier.parent})
    assert "Use model.load_from" in refused("dpo", rows, {"model.name_or_path": earlier / "adapter"})
    other = {"model.name_or_path": tiny.save_model(tmp_path / "other", seed=3), "model.load_from": earlier / "adapter"}
    assert "was trained on" in refused("dpo", rows, other)


def test_loreft_starts_as_the_identity_reloads_generates_and_continues(train, llama, tmp_path):
    rows, tokenizer = examples_for("sft", 8), AutoTokenizer.from_pretrained(llama, padding_side="left")
    run = train("sft", rows, PLAINLY | WAYS["loreft"] | {"lr": 3, "model.peft.layers": [0]})
    assert run.steps[0]["loss"] == pytest.approx(plain.sft(plain.load(llama), None, tokenizer, rows[:4])[0].item())
    assert {name.split(".")[2] for name in load_file(run.folder / "FINAL" / "loreft.safetensors")} == {"0"}
    assert json.loads((run.folder / "FINAL" / "loreft.json").read_text())["base_model_name_or_path"] == str(llama)

    model = halotune.load(run.folder / "FINAL")
    chats = [[{"role": "user", "content": text}] for text in ("Hi?", rows[0]["prompt"])]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    for use_cache in (True, False):
        output = model.generate(**batch, **options, use_cache=use_cache)
        for i, mask in enumerate(batch["attention_mask"]):
            tokens, n_prompt = output.sequences[i, (mask == 0).sum() :][None], int(mask.sum())
            expected = model(tokens, prompt_length=n_prompt).logits[0, n_prompt - 1 : -1]
            torch.testing.assert_close(torch.stack(output.logits)[:, i], expected, atol=1e-4, rtol=1e-4)
            assert not torch.allclose(expected, plain.load(llama)(tokens).logits[0, n_prompt - 1 : -1], atol=1e-2)

    again = train("sft", rows, PLAINLY | {"model.load_from": run.folder / "FINAL"})
    pairs = [plain.tokenize(tokenizer, row["prompt"], row["chosen"]) for row in rows[:4]]
    logps = torch.cat([plain.token_logps(model, *pair, prompt_length=len(pair[0])) for pair in pairs])
    assert again.steps[0]["loss"] == pytest.approx(-logps.mean().item(), rel=1e-5)
