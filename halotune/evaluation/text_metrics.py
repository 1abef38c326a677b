"""Compares replies with reference replies: BLEU, ROUGE, METEOR and token F1, each from 0 to 1."""

import re
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from itertools import zip_longest
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from halotune.core.console import log
from halotune.core.errors import UsageError

_ROUGES = ["rouge1", "rouge2", "rougeL"]


class TextMetrics:
    def __init__(self) -> None:
        if not all(map(find_spec, ("sacrebleu", "rouge_score", "nltk"))):
            raise UsageError("text_metrics=true needs the `metrics` extra: pip install sacrebleu rouge-score nltk")

    @property
    def names(self) -> list[str]:
        return ["bleu", *_ROUGES, "meteor" if self._wordnet else "meteor_no_synonyms", "token_f1"]

    def of(self, replies: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
        """BLEU is corpus-level. The others are averaged over replies, each scored against its best reference."""
        import sacrebleu
        from nltk.translate.meteor_score import meteor_score
        from rouge_score.rouge_scorer import RougeScorer

        # rouge-score's own tokenizer drops every letter outside ASCII.
        rouge = RougeScorer(_ROUGES, tokenizer=SimpleNamespace(tokenize=_words))
        unigrams = RougeScorer(["rouge1"], tokenizer=SimpleNamespace(tokenize=_squad_words))
        wordnet = self._wordnet or SimpleNamespace(synsets=lambda _: [])

        def row(reply: str, targets: Sequence[str]) -> list[float]:
            rouges = rouge.score_multi(targets, reply)
            meteor = meteor_score(map(_words, targets), _words(reply), wordnet=wordnet)
            token_f1 = unigrams.score_multi(targets, reply)["rouge1"].fmeasure
            return [*(rouges[name].fmeasure for name in _ROUGES), meteor, token_f1]

        bleu = sacrebleu.corpus_bleu(replies, list(zip_longest(*references))).score / 100
        means = map(fmean, zip(*map(row, replies, references), strict=True))
        return dict(zip(self.names, [bleu, *means], strict=True))

    @cached_property
    def _wordnet(self) -> Any:
        from nltk.corpus import wordnet

        try:
            wordnet.ensure_loaded()
        except LookupError:
            log("WordNet is missing, so METEOR matches words and stems only. Get it: python -m nltk.downloader wordnet")
            return None
        return wordnet


def _words(text: str) -> list[str]:
    """Chinese and Japanese are written without spaces, so each of their characters counts as a word."""
    return re.findall(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+", text.lower())


def _squad_words(text: str) -> list[str]:
    """Normalizes as SQuAD's F1 does: without case, punctuation or articles."""
    return [word for word in _words(re.sub(r"[^\w\s]|_", "", text)) if word not in ("a", "an", "the")]
