"""Generates replies in batches with a local model."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from halotune.core.console import Progress
from halotune.core.errors import UsageError
from halotune.dataloaders.example import BadRow
from halotune.dataloaders.prompts import Prompt
from halotune.dataloaders.store.writer import check_not_templated
from halotune.dataloaders.tokenization.truncation import truncate_prompt
from halotune.dataloaders.tokens import Tokens
from halotune.models.generation.decoding import Decoding
from halotune.models.generation.generator import Generation, Request
from halotune.models.preprocessor import Preprocessor
from halotune.models.vocabulary import stop_tokens
from halotune.runtime.devices import is_out_of_memory, total_memory
from halotune.runtime.signals import Stopped
from halotune.settings import SamplingSettings
from halotune.storage.journal import Entry, Journal
from halotune.trainers.backends.single import Backend
from halotune.trainers.engine.memory import out_of_memory

MAX_BATCH_SIZE = {"cpu": 128, "cuda": 512}  # Larger batches are no faster.
MEMORY_FRACTION = {"cpu": 0.08, "cuda": 0.3}  # Of the device's memory, for a batch's KV cache and activations.
# A decoding step reads all the weights whatever its batch size, so it takes as long as prefilling this many tokens.
DECODE_STEP_TOKENS = {"cpu": 50, "cuda": 500}

ReplyIndex = tuple[int, int]  # The index of the prompt, and of the sample for that prompt.


def reply_id(index: ReplyIndex) -> str:
    return f"{index[0]}-{index[1]}"


def reply_entry(prompts: Sequence[Prompt], index: ReplyIndex, text: str, cut_off: bool) -> Entry:
    return {"id": reply_id(index), **prompts[index[0]].columns, "completion": text, "cut_off": cut_off}


class LocalSampler:
    def __init__(self, settings: SamplingSettings, preprocessor: Preprocessor, prompts: Sequence[Prompt]) -> None:
        """Tokenizes the prompts, so that a bad row is found before the weights load."""
        self.settings, self.preprocessor, self.prompts, self.n_truncated = settings, preprocessor, prompts, 0
        if preprocessor.source.head == "reward":
            raise UsageError(f"{preprocessor.source.base} is a reward model, so it cannot generate replies.")
        n_templated = sum(preprocessor.encoder.looks_templated(prompt.example) for prompt in prompts)
        check_not_templated("datasets", n_templated, len(prompts))
        self.tokens = list(map(self._tokenize, prompts))

    def generate(self, backend: Backend, path: Path, should_stop: Callable[[], bool]) -> Journal | None:
        """Adds the missing replies to `path`. This is a collective, and only rank 0 gets the journal."""
        world = backend.world
        journal = Journal(path) if world.is_rank_zero else None
        done = world.gather(set(journal or ()))[0]
        n_replicas = 1 if backend.n_shards > 1 else world.size  # The shards of a model all work on the same batch.
        # Batch first and drop finished replies afterwards, so that a resumed run has the same batches and rounding.
        batches = [[i for i in batch if reply_id(i) not in done] for batch in self._batches(backend, n_replicas)]
        batches = list(filter(None, batches))
        with Progress("Generating", len(self.prompts) * self.settings.n_samples, "replies", len(done)) as progress:
            for start in range(0, len(batches), n_replicas):
                if should_stop():
                    raise Stopped(f"Stopped. The replies so far are in {path}, and the same command resumes.")
                mine = start + world.rank % n_replicas
                by_rank = world.gather(self._generate_batch(backend, batches[mine]) if mine < len(batches) else [])
                entries = [entry for part in by_rank[:n_replicas] for entry in part]
                if journal is not None:
                    journal.add(entries)
                progress.advance(len(entries))
        return journal

    def _tokenize(self, prompt: Prompt) -> Tokens:
        encode, limits = self.preprocessor.encoder.encode_prompt, self.preprocessor.limits
        try:
            tokens, is_truncated = truncate_prompt(prompt.example, encode, limits, self.settings.max_new_tokens)
            if not len(tokens) or tokens.max() >= self.preprocessor.source.n_token_rows:
                raise BadRow("the prompt has no tokens, or one that the model lacks. Use the model's own tokenizer.")
        except BadRow as problem:
            raise UsageError(problem.at(prompt.place)) from None
        self.n_truncated += is_truncated
        return tokens

    def _max_new_tokens(self, prompt: int) -> int:
        return min(self.settings.max_new_tokens, self.preprocessor.limits.max_length - len(self.tokens[prompt]))

    def _batches(self, backend: Backend, n_replicas: int) -> list[list[ReplyIndex]]:
        """Longest prompts first, so that batches need little padding and running out of memory happens early."""
        n_samples, budget, device = self.settings.n_samples, self._token_budget(backend), backend.world.device.type
        max_size = min(MAX_BATCH_SIZE[device], -(-len(self.prompts) * n_samples // n_replicas))
        batches: list[list[ReplyIndex]] = []
        size = n_new = width = padding = 0
        for prompt in sorted(range(len(self.prompts)), key=lambda prompt: -len(self.tokens[prompt])):
            length = len(self.tokens[prompt])
            padding += width - length
            for sample in range(n_samples):
                # A batch also ends once its padding costs more than the decoding steps of another batch would.
                is_wasteful = padding > n_new * DECODE_STEP_TOKENS[device]
                if not batches or len(batches[-1]) >= size or self._max_new_tokens(prompt) != n_new or is_wasteful:
                    batches.append([])
                    n_new, width, padding = self._max_new_tokens(prompt), length, 0
                    size = min(max_size, budget // (length + n_new))
                batches[-1].append((prompt, sample))
        return batches

    def _token_budget(self, backend: Backend) -> int:
        if self.settings.model.tokens_per_microbatch != "auto":
            return self.settings.model.tokens_per_microbatch
        config, world = self.preprocessor.source.text_config, backend.world
        n_heads = getattr(config, "num_attention_heads", 1)
        width = getattr(config, "hidden_size", 1024)
        key_width = width * (getattr(config, "num_key_value_heads", None) or n_heads) / n_heads
        # Keys and values in every block, and one block's activations during prefill.
        per_token = (2 * key_width * len(backend.policy.blocks) + 16 * width) * backend.policy.scorer.dtype.itemsize
        return int(MEMORY_FRACTION[world.device.type] * total_memory(world.device) / world.ranks_per_device / per_token)

    def _generate_batch(self, backend: Backend, batch: list[ReplyIndex]) -> list[Entry]:
        settings, world = self.settings, backend.world
        tokenizer, encoder = self.preprocessor.source.tokenizer, self.preprocessor.encoder
        stops = (*stop_tokens(backend.policy.scorer.base), tokenizer.eos_token_id, encoder.end_of_turn_id())
        decoding = Decoding(settings.sampling_temperature, settings.top_p, {stop for stop in stops if stop is not None})
        requests = [Request(self.tokens[i], (settings.seed, self.prompts[i].key, sample)) for i, sample in batch]
        shards = world if backend.n_shards > 1 else world.alone()
        n_new = self._max_new_tokens(batch[0][0])
        try:
            replies = backend.with_model(Generation(requests, n_new, decoding, world.device, shards.broadcast))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1 or shards.size > 1:
                raise out_of_memory("a lower max_new_tokens or model.tokens_per_microbatch", True) from None
            replies = None
        if replies is None:  # Retry outside the handler, whose traceback keeps the failed batch's tensors alive.
            torch.cuda.empty_cache()
            half = len(batch) // 2
            return self._generate_batch(backend, batch[:half]) + self._generate_batch(backend, batch[half:])
        entries = []
        for index, request, reply in zip(batch, requests, replies, strict=True):
            cut_off = reply[-1] not in decoding.stops
            text = encoder.decode_reply(request.prompt, reply if cut_off else reply[:-1])
            entries.append(reply_entry(self.prompts, index, text, cut_off))
        return entries
