"""Every back end, on two real processes, gives one process's run."""

from importlib.util import find_spec
from pathlib import Path

import peft
import pytest
import torch

from halotune.cli import main
from halotune.models.prepare import prepare_model
from halotune.models.source import find_model
from halotune.runtime.signals import Stopped, StopRequest
from halotune.settings import ModelSettings
from tests.support import plain, tiny
from tests.support.processes import run_together
from tests.support.runs import PLAINLY, Run, assert_same_steps, assert_same_weights, examples_for, overrides

pytestmark = pytest.mark.cpu

NEEDS_DEEPSPEED = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
BACKENDS = ["ddp", "fsdp", *(pytest.param(f"zero{stage}", marks=NEEDS_DEEPSPEED) for stage in (1, 2, 3))]

# Several micro-batches a process, then a last step with fewer rows than processes.
USUAL = PLAINLY | {
    "optimizer": "AdamW",
    "lr": 1e-3,
    "weight_decay": 0.1,
    "model.batch_size": 6,
    "model.tokens_per_microbatch": 150,
    "model.max_grad_norm": 0.5,
}
ADAMS_EPS = {"optimizer_args.eps": 1e-4}  # With the usual one, Adam magnifies rounding error.
LORA = {"model.use_peft": True}
CHECKPOINTING = {"model.activation_checkpointing": True}


def rows_for(loss):
    return examples_for(loss, 14)[:13]


def assert_really_sharded(summary, alone, backend):
    assert (summary["world_size"], summary["distributed"]) == (2, backend)
    (whole,) = alone["state_per_process"]
    for held in summary["state_per_process"]:
        assert held["weights"] / whole["weights"] == pytest.approx(0.5 if backend in ("fsdp", "zero3") else 1, abs=0.02)
        assert held["optimizer"] / whole["optimizer"] == pytest.approx(1 if backend == "ddp" else 0.5, abs=0.02)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Settings that name a model or a data file."""
    folder = tmp_path_factory.mktemp("files")
    models = ("qwen2", "gemma2", "mixtral", "bloom")
    return {name: {"model.name_or_path": tiny.save_model(folder / name, name)} for name in models} | {
        "reference": {"model.reference": tiny.save_model(folder / "reference", seed=4)},
        "held out": {"test_datasets": [tiny.write_jsonl(folder / "test.jsonl", tiny.sample_pairs(3, start=50))]},
    }


@pytest.fixture(scope="module")
def finished_runs():
    return {}


@pytest.fixture
def train_once(train, finished_runs):
    """As `train`, but the back ends share the run that they are compared with."""

    def run(*given):
        if repr(given) not in finished_runs:
            finished_runs[repr(given)] = train(*given)
        return finished_runs[repr(given)]

    return run


def cases_for(backend, files):
    """ZeRO 1 and 2 differ by one number in DeepSpeed's config, so stage 1 runs only what every back end does."""
    held_out, pairs, binary = files["held out"], rows_for("dpo"), rows_for("kto")
    one_class = [row for row in examples_for("kto", 14) if row["label"]]
    cases = [
        ("sft", pairs, held_out),
        ("dpo", pairs, LORA | held_out),
        ("kto", binary, files["qwen2"] | CHECKPOINTING | held_out),  # Tied embeddings.
        ("dpo", pairs, files["mixtral"]),  # Some experts get no gradient.
        ("kto", binary, {"precision": "fp16"}),
        ("dpo", pairs, LORA | {"model.quantization": "4bit"} if backend == "ddp" else {"cpu_offload": True}),
    ]
    if backend != "zero1":  # Which weights train, in what precision, and how they are restored.
        early_stopping = {"early_stopping_patience": 1, "eval_every": 1, "eval_metric": "eval/loss", "lr": 0.3}
        tagged = [row | {"chosen": f"<say>{row['chosen']}"} for row in pairs]
        cases += [
            ("kto", one_class, LORA | CHECKPOINTING | {"model.peft.type": "loreft"}),
            ("ppo", pairs, LORA),
            ("bradley-terry", pairs, {}),
            ("sft", tagged, LORA | {"model.added_tokens": ["'<say>'"]}),
            ("sft", pairs, held_out | early_stopping),
            ("dpo", pairs, files["reference"]),
            ("dpo", pairs, LORA | {"precision": "bf16"}),
        ]
    if backend in ("fsdp", "zero3"):  # Code that reads weights, which these two must gather first.
        cases += [
            ("dpo", pairs, LORA | CHECKPOINTING | files["gemma2"]),
            ("dpo", pairs, files["bloom"]),
            ("dpo", pairs, held_out | {"labeler.function": "tests.support.rewards.vowels", "max_new_tokens": 5}),
            ("ppo", pairs, {}),
            ("bradley-terry", pairs, LORA),
            ("sft", pairs, {"precision": "bf16"}),
        ]
    if backend in ("fsdp", "zero2"):  # The two ways of sharding an optimizer: as DTensors, and as one flat tensor.
        cases += [("sft", pairs, {"optimizer": name}) for name in ("Adam", "Adamax", "RAdam", "Adadelta", "RMSprop")]
    cases = [(loss, rows, ADAMS_EPS | settings) for loss, rows, settings in cases]
    return [*cases, ("sft", pairs, {"optimizer": "SGD", "optimizer_args.momentum": 0.9})]


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_processes_give_the_run_of_one(train_once, arguments, files, llama, tmp_path, backend):
    cases = cases_for(backend, files)
    started = [arguments(loss, rows, USUAL | settings | {"distributed": backend}) for loss, rows, settings in cases]
    run_together(tmp_path, [(command, 0) for command, _ in started], own_hash_seeds=backend in ("fsdp", "zero3"))

    for (loss, rows, settings), (_, run) in zip(cases, started, strict=True):
        alone = {"model.tokens_per_microbatch": "auto", "cpu_offload": False}
        expected = train_once(loss, rows, USUAL | settings | alone)
        assert_really_sharded(run.summary, expected.summary, backend)
        assert run.summary["changed_parameters"] > 0 and run.summary["attention"] == expected.summary["attention"]
        if "precision" in settings:
            for name in ("loss", "grad_norm"):
                assert [step[name] for step in run.steps] == pytest.approx(
                    [step[name] for step in expected.steps], rel=0.03
                )
        elif "early_stopping_patience" in settings:
            assert run.summary["saved_step"] == expected.summary["saved_step"] < run.summary["steps"]
            assert_same_weights(run, expected, 1e-3)  # This rate is 300 times the others.
        else:
            # Accuracy is left out: at step 1 it counts ties, which any rounding breaks.
            records = [{name: x for name, x in record.items() if "accuracy" not in name} for record in expected.records]
            assert_same_steps(run.records, records, 1e-5)
            assert_same_weights(run, expected)
        if settings == ADAMS_EPS | LORA | files["held out"]:
            adapted = peft.PeftModel.from_pretrained(plain.load(llama), run.folder / "adapter")
            assert plain.largest_difference(adapted.merge_and_unload(), expected.model) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_run_moves_between_one_process_and_two(train_once, arguments, tmp_path, backend):
    """One process, then two, then one: across an epoch's end, with shuffling, a schedule and Adam's state."""
    settings = USUAL | ADAMS_EPS | {"shuffle": True, "schedule": "cosine", "warmup": 0.3, "n_epochs": 3}
    runs = [arguments("kto", rows_for("kto"), settings | way) for way in ({}, LORA)]
    for command, _ in runs:
        answers = iter([False] * 11 + [True])  # Ten checks while the reference is scored, then two steps.
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match=str(Stopped.status)):
            patch.setattr(StopRequest, "__call__", lambda _, answers=answers: next(answers))
            main(command)
    output = run_together(tmp_path, [([*command, f"distributed={backend}"], 5) for command, _ in runs])
    assert output.count(f"2 x cpu ({backend})") == output.count("Resuming after step 2") == 2

    for (command, run), way in zip(runs, ({}, LORA), strict=True):
        assert len(list(run.folder.glob("checkpoints/step-00000005/*.safetensors"))) == 2
        main(command)
        expected = train_once("kto", rows_for("kto"), settings | way)
        assert_same_steps(run.steps, expected.steps, 1e-5)
        assert_same_weights(run, expected)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"distributed": "fsdp", "model.use_peft": True, "model.quantization": "4bit"}, "model.quantization=4bit"),
        ({"distributed": "zero2", "optimizer": "AdamW8bit"}, "optimizer=AdamW8bit"),
        ({"distributed": "ddp", "cpu_offload": True}, "cpu_offload needs"),
        ({"distributed": "zero3", "shard_within_node": True}, "shard_within_node needs"),
    ],
)
def test_a_mix_that_cannot_work_is_refused(refused, settings, expected):
    assert expected in refused("sft", rows_for("sft"), settings)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_a_prepared_model_is_mapped_from_its_file_so_that_processes_share_one_copy(tmp_path):
    folder = tiny.save_model(tmp_path / "model", dtype=torch.bfloat16)
    source = find_model(ModelSettings(name_or_path=str(folder)))
    policy = prepare_model(source, device=torch.device("cpu"), dtype=torch.float32)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]
    mapped = [range(*(int(address, 16) for address in line.split()[0].split("-"))) for line in lines]
    assert all(any(weight.data_ptr() in addresses for addresses in mapped) for weight in policy.model.parameters())


def test_two_processes_sample_and_evaluate_as_one_does(train, run_mode, tmp_path):
    trained = train("kto", tiny.sample_pairs(20), {"test_fraction": 0.3, "lr": 0.003})
    settings = {"model.load_from": trained.folder, "max_new_tokens": 6, "precision": "fp32"}
    modes = {"sample": settings | {"n_samples": 3}, "eval": settings | {"text_metrics": True}}
    ways = [{"mode": mode, "distributed": way, "exp_name": mode + way} for mode in modes for way in ("ddp", "fsdp")]
    run_together(tmp_path, [(overrides(modes[way["mode"]] | way | {"cache_dir": tmp_path}), 0) for way in ways])
    samples, metrics = (run_mode(mode, None, given) for mode, given in modes.items())
    for way in ("ddp", "fsdp"):
        sampled, evaluated = (Run(tmp_path / f"{mode}{way}") for mode in modes)
        assert {(run.summary["world_size"], run.summary["distributed"]) for run in (sampled, evaluated)} == {(2, way)}
        assert sampled.completions == samples.completions
        assert evaluated.summary["eval_after"] == pytest.approx(metrics.summary["eval_after"], rel=1e-4, abs=1e-4)
