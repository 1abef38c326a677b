"""mode=check: shows what a run would train on, without loading any weights."""

import sys
from itertools import groupby

import numpy as np

from halotune.commands.job import Job, plan_job
from halotune.commands.summary import describe_job
from halotune.core.console import log, printable
from halotune.dataloaders.batching.packing import Packer
from halotune.dataloaders.example import Kind
from halotune.dataloaders.tokens import Tokens, ids_of
from halotune.models.prepare import load_base, try_adapter
from halotune.runs.settings import Settings
from halotune.runtime.world import World
from halotune.trainers.engine.engine import Rows

ROWS_SHOWN = 3
STEPS_MEASURED = 50
CHARACTERS_SHOWN = 1200


def check(settings: Settings, world: World) -> None:
    job = plan_job(settings, world.device)
    if job.source.adapter_type not in (None, "loreft"):
        try_adapter(job.source)
    _show_rows(job)
    describe_job(job)
    _describe_lengths(job)
    if job.folder.record():
        log(f"{job.folder.path} holds a run, so its data_report.json is left as it is.")
    else:
        with job.folder.locked():
            job.folder.write("data_report.json", job.data.report)
        log(f"Report: {job.folder.path / 'data_report.json'}")
    if settings.prefetch:
        for source in filter(None, (job.source, job.reference)):
            load_base(source)  # This downloads just the files that training reads, and memory-maps them.
        log("The model and the data are on this machine. With HF_HUB_OFFLINE=1, the run needs no network.")


def _describe_lengths(job: Job) -> None:
    corpus, plan, model = job.data.corpus, job.data.sampler, job.settings.model
    prompts, totals = (corpus.rows[name][plan.examples] for name in ("prompt_length", "uncut_length"))
    for name, lengths in (("Prompts", prompts), ("Replies", totals - prompts)):
        median, most, longest = np.percentile(lengths, [50, 95, 100], method="higher")
        log(f"{name}: median {median:,} tokens, 95% within {most:,}, longest {longest:,}")
    counts = job.data.report["train"]
    if counts["truncated"]:
        log(
            f"To fit model.max_length={model.max_length}, {counts['truncated_prompts']:,} prompts are cut (to no "
            f"less than {model.max_prompt_length} tokens, except by dropping whole turns) "
            f"and {counts['truncated_replies']:,} replies."
        )
    steps = [Rows.matched(corpus, plan[index]).rows for index in range(min(len(plan), STEPS_MEASURED))]
    unshared = sum(len(sequence) - 1 for rows in steps for row in rows for sequence in row)
    log(f"Sharing prompts saves {1 - sum(map(Packer().cost, steps)) / unshared:.0%} of the tokens.")


def _show_rows(job: Job) -> None:
    start, end = ("\033[1;32m", "\033[0m") if sys.stdout.isatty() else ("⟦", "⟧")
    log(f"The first rows, as the model sees them. The loss is on the {start}marked{end} tokens.")
    for index in job.data.sampler[0].rows[: ROWS_SHOWN + job.data.sampler.examples.shape[1] - 1]:
        row = job.data.corpus.rows[index]
        labels = {
            Kind.PAIR: ("rejected", "chosen"),
            Kind.BINARY: ("undesirable", "desirable"),
            Kind.SCORED: (f"score {row['score']:g}",) * 2,
        }
        label = labels.get(row["kind"], ("", "demonstration"))[int(row["desirable"])]
        for sequence in job.data.corpus.row(index):
            log(f"\n--- {label}, {len(sequence):,} tokens")
            spans = [np.array(list(span)) for _, span in groupby(sequence, key=lambda token: token >= 0)]
            if job.source.head == "reward":
                log(f"{_text(job, spans[0])}{start}the reward is read here{end}")
                continue
            log("".join(f"{start}{_text(job, span)}{end}" if span[0] >= 0 else _text(job, span) for span in spans))
    log("")


def _text(job: Job, tokens: Tokens) -> str:
    text = job.source.tokenizer.decode(ids_of(tokens).tolist(), clean_up_tokenization_spaces=False)
    if len(text) > CHARACTERS_SHOWN:
        half = CHARACTERS_SHOWN // 2
        text = f"{text[:half]} [... {len(text) - 2 * half:,} characters not shown ...] {text[-half:]}"
    return printable(text)
