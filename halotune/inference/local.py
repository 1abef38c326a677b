"""Replies from a model on this machine, a batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from halotune.core.console import Progress
from halotune.core.errors import UsageError
from halotune.dataloaders.example import BadRow
from halotune.dataloaders.prompts import Prompt
from halotune.dataloaders.store.writer import check_not_templated
from halotune.dataloaders.tokenization.truncation import fit_prompt
from halotune.dataloaders.tokens import Tokens
from halotune.models.generation.decoding import Decoding
from halotune.models.generation.generator import Generation, Request
from halotune.models.preprocessor import Preprocessor
from halotune.models.vocabulary import stop_tokens
from halotune.runtime.devices import is_out_of_memory, total_memory
from halotune.settings import SamplingSettings
from halotune.storage.journal import Entry, Journal
from halotune.trainers.backends.single import Backend
from halotune.trainers.engine.memory import out_of_memory

# Past this many rows a batch is no faster; and the share of the device's memory that its cache may take.
MOST_ROWS = {"cpu": 128, "cuda": 512}
MEMORY_SHARE = {"cpu": 0.08, "cuda": 0.3}
# However few rows it has, a step of generation reads all of the weights, and takes as long as this many prompt tokens.
TOKENS_WORTH_A_STEP = {"cpu": 50, "cuda": 500}

Slot = tuple[int, int]
"""A prompt's number, and which of its replies."""


def reply_entry(prompts: Sequence[Prompt], slot: Slot, text: str, cut_off: bool) -> Entry:
    return {"id": id_of(slot), **prompts[slot[0]].columns, "completion": text, "cut_off": cut_off}


def id_of(slot: Slot) -> str:
    return f"{slot[0]}-{slot[1]}"


@dataclass(frozen=True)
class LocalSampler:
    settings: SamplingSettings
    preprocessor: Preprocessor
    prompts: Sequence[Prompt]
    fitted: list[tuple[Tokens, bool]] = field(default_factory=list, init=False)
    """Each prompt's tokens, and whether it was cut."""

    def __post_init__(self) -> None:
        """Needs no weights, so a bad row is found before they load."""
        if self.preprocessor.source.head == "reward":
            raise UsageError(f"{self.preprocessor.source.base} is a reward model, so it cannot generate replies.")
        n_templated = sum(self.preprocessor.encoder.looks_templated(prompt.example) for prompt in self.prompts)
        check_not_templated("datasets", n_templated, len(self.prompts))
        self.fitted.extend(map(self._fit, self.prompts))

    def fill(self, backend: Backend, path: Path, should_stop: Callable[[], bool]) -> Journal | None:
        """Generates what `path` lacks. Every process must enter, and the first gets the journal."""
        world = backend.world
        journal = Journal(path) if world.is_first else None
        done = world.gather(set(journal or ()))[0]
        n_apart = 1 if backend.n_shards > 1 else world.size  # Shards of one model must all work on the same batch.
        # The batches are cut whatever is done, so that a resumed run does the same arithmetic.
        batches = [[slot for slot in batch if id_of(slot) not in done] for batch in self._batches(backend, n_apart)]
        batches = list(filter(None, batches))
        total = len(self.prompts) * self.settings.n_samples
        with Progress("Generating", total, "replies", len(done)) as progress:
            for start in range(0, len(batches), n_apart):
                if should_stop():
                    break
                mine = batches[start : start + n_apart][world.rank % n_apart :][:1]
                found = world.gather([entry for batch in mine for entry in self._generate(backend, batch)])
                entries = [entry for part in found[:n_apart] for entry in part]
                if journal is not None:
                    journal.add(entries)
                progress.advance(len(entries))
        return journal

    def _fit(self, prompt: Prompt) -> tuple[Tokens, bool]:
        try:
            tokens, was_cut = fit_prompt(
                prompt.example,
                self.preprocessor.encoder.encode_prompt,
                self.preprocessor.limits,
                self.settings.max_new_tokens,
            )
            if not len(tokens) or tokens.max() >= self.preprocessor.source.n_token_rows:
                raise BadRow("the prompt has no tokens, or one that the model lacks. Use the model's own tokenizer.")
        except BadRow as problem:
            raise UsageError(problem.at(prompt.place)) from None
        return tokens, was_cut

    def _room(self, number: int) -> int:
        return min(self.settings.max_new_tokens, self.preprocessor.limits.max_length - len(self.fitted[number][0]))

    def _batches(self, backend: Backend, n_apart: int) -> list[list[Slot]]:
        """Longest first, so that neighbours need little padding, and too little memory shows at once."""
        n_samples, budget, device = self.settings.n_samples, self._tokens_held(backend), backend.world.device.type
        most = min(MOST_ROWS[device], -(-len(self.prompts) * n_samples // n_apart))
        batches: list[list[Slot]] = []
        size = room = width = padding = 0
        for number in sorted(range(len(self.prompts)), key=lambda number: -len(self.fitted[number][0])):
            length = len(self.fitted[number][0])
            padding += width - length
            for sample in range(n_samples):
                # A batch also ends once its padding costs more than the steps of another would.
                is_wasteful = padding > room * TOKENS_WORTH_A_STEP[device]
                if not batches or len(batches[-1]) >= size or self._room(number) != room or is_wasteful:
                    batches.append([])
                    room, width, padding = self._room(number), length, 0
                    size = min(most, budget // (length + room))
                batches[-1].append((number, sample))
        return batches

    def _tokens_held(self, backend: Backend) -> int:
        if self.settings.model.tokens_per_microbatch != "auto":
            return self.settings.model.tokens_per_microbatch
        config, world = self.preprocessor.source.text_config, backend.world
        n_heads = getattr(config, "num_attention_heads", 1)
        width = getattr(config, "hidden_size", 1024)
        key_width = width * (getattr(config, "num_key_value_heads", None) or n_heads) / n_heads
        # Keys and values in every block, and one block's activations while the prompts are read.
        per_token = (2 * key_width * len(backend.policy.blocks) + 16 * width) * backend.policy.scorer.dtype.itemsize
        return int(MEMORY_SHARE[world.device.type] * total_memory(world.device) / world.sharing / per_token)

    def _generate(self, backend: Backend, batch: list[Slot]) -> list[Entry]:
        settings, world = self.settings, backend.world
        tokenizer, encoder = self.preprocessor.source.tokenizer, self.preprocessor.encoder
        ends = (*stop_tokens(backend.policy.scorer.base), tokenizer.eos_token_id, encoder.end_of_turn_id())
        decoding = Decoding(settings.sampling_temperature, settings.top_p, {end for end in ends if end is not None})
        requests = [
            Request(self.fitted[number][0], (settings.seed, self.prompts[number].key, sample))
            for number, sample in batch
        ]
        in_step = world if backend.n_shards > 1 else world.alone()
        try:
            replies = backend.with_model(
                Generation(requests, self._room(batch[0][0]), decoding, world.device, in_step.from_first)
            )
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1 or in_step.size > 1:
                raise out_of_memory("a lower max_new_tokens or model.tokens_per_microbatch", True) from None
            replies = None
        if replies is None:  # Outside of the handler, whose traceback keeps the failed batch's tensors alive.
            torch.cuda.empty_cache()
            return self._generate(backend, batch[: len(batch) // 2]) + self._generate(backend, batch[len(batch) // 2 :])
        entries = []
        for slot, request, reply in zip(batch, requests, replies, strict=True):
            cut_off = reply[-1] not in decoding.stops
            text = encoder.decode_reply(request.prompt, reply if cut_off else reply[:-1])
            entries.append(reply_entry(self.prompts, slot, text, cut_off))
        return entries
