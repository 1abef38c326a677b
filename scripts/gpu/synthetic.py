"""Models built from configs and rows of random words, so that the checks need no network."""

import json
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from halotune.commands.train import train
from halotune.runs.settings import Settings
from halotune.runtime.world import World
from halotune.settings import ModelSettings

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

N_WORDS = 1000
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SMALL = dict(zip(_SIZES, (1024, 256, 256, 2, 4), strict=True)) | {"num_key_value_heads": 2, "head_dim": 64}
LLAMA_1B = dict(zip(_SIZES, (128256, 2048, 8192, 16, 32), strict=True)) | {
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "max_position_embeddings": 32768,
}
LLAMA_8B = dict(zip(_SIZES, (128256, 4096, 14336, 32, 32), strict=True)) | {
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
}
_TEMPLATE = "{% for m in messages %}{{ m.content ~ ' ' ~ eos_token * (m.role == 'assistant') }}{% endfor %}"


def make_model(kind: str, **config: Any) -> Any:
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **config)).eval()


def save_llama(folder: Path, sizes: dict[str, Any], device: torch.device) -> Path:
    with device:
        make_model("llama", **sizes, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"</s>": 0} | {f"w{i}": i for i in range(1, N_WORDS)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="</s>", chat_template=_TEMPLATE
    ).save_pretrained(folder)
    return folder


def write_pairs(path: Path, count: int, length: int | None = None) -> Path:
    """With HH's mean lengths, 149 tokens a prompt and 47 a reply; or rows of `length`, half of it the prompt."""
    generator = np.random.default_rng(0)

    def text(mean: int) -> str:
        n_words = length // 2 if length else 1 + min(int(generator.gamma(1.5, mean / 1.5)), 6 * mean)
        return "".join(f" w{word}" for word in generator.integers(1, N_WORDS, n_words))

    rows = ({"prompt": text(149), "chosen": text(46), "rejected": text(46)} for _ in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def settings_for(
    loss: Any, model: Path, data: Path, name: str, model_options: dict[str, Any], **options: Any
) -> Settings:
    return Settings(
        loss=loss,
        model=ModelSettings(name_or_path=str(model), **model_options),
        datasets=(str(data),),
        template="plain",
        test_fraction=0,
        cache_dir=str(model.parent / "runs"),
        exp_name=name,
        **options,
    )


def run_quietly(settings: Settings, world: World) -> tuple[list[dict[str, float]], dict[str, Any]]:
    """The steps' metrics, and the summary."""
    with redirect_stdout(StringIO()):
        train(settings, world)
    world.wait()
    folder = Path(settings.cache_dir, str(settings.exp_name))
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return steps, json.loads((folder / "summary.json").read_text())


if __name__ == "__main__":
    for name, sizes in (("1B", LLAMA_1B), ("8B", LLAMA_8B)):
        where = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        save_llama(Path(sys.argv[1], name), SMALL if "--tiny" in sys.argv else sizes, where)
