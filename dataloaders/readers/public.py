"""The built-in datasets, and the column layouts that are specific to some of them.

A layout is recognized by its columns, wherever it was read from, and is rewritten into a standard row format.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from halotune.dataloaders.example import Dropped, Record, Records, turn

Rewritten = Iterator[tuple[int, Record | Dropped]]

SHP_MIN_RATIO = 2
SHP_PAIRS_PER_POST = 5


@dataclass(frozen=True)
class BuiltIn:
    hub_id: str
    train: str = "train"
    test: str = "test"
    data_dir: str | None = None
    config: str | None = None
    test_file: str | None = None
    """For a repository that has only a loading script and this JSON file."""


BUILT_IN = {
    "hh": BuiltIn("Anthropic/hh-rlhf"),
    "hh_helpful": BuiltIn("Anthropic/hh-rlhf", data_dir="helpful-base"),
    "hh_harmless": BuiltIn("Anthropic/hh-rlhf", data_dir="harmless-base"),
    "shp": BuiltIn("stanfordnlp/SHP"),
    "oasst": BuiltIn("OpenAssistant/oasst1", test="validation"),
    "ultrabin": BuiltIn("HuggingFaceH4/ultrafeedback_binarized", "train_prefs", "test_prefs"),
    "ultrafeedback_armorm": BuiltIn("princeton-nlp/llama3-ultrafeedback-armorm"),
    "ultrafeedback_armorm_gemma": BuiltIn("princeton-nlp/gemma2-ultrafeedback-armorm"),
    "ultrachat": BuiltIn("HuggingFaceH4/ultrachat_200k", "train_sft", "test_sft"),
    "s1k_11": BuiltIn("simplescaling/s1K-1.1"),
    "safe_rlhf": BuiltIn("PKU-Alignment/PKU-SafeRLHF-single-dimension"),
    "kto_mix": BuiltIn("trl-lib/kto-mix-14k"),
    "alpacaeval": BuiltIn("tatsu-lab/alpaca_eval", test_file="alpaca_eval.json"),
    "wildbench": BuiltIn("allenai/WildBench", config="v2"),
}


def _comparison(prompt: object, output_a: object, output_b: object, prefers_a: object) -> Record:
    return {"prompt": prompt, "output_a": output_a, "output_b": output_b, "label": prefers_a}


def _shp(records: Records) -> Rewritten:
    taken: Counter[str] = Counter()
    for number, row in records:
        low, high = sorted(float(row[column]) for column in ("score_A", "score_B"))
        if high < SHP_MIN_RATIO * low or high == low:
            yield number, Dropped("score_ratio_below_2")
        elif taken[row["post_id"]] == SHP_PAIRS_PER_POST:
            yield number, Dropped("over_5_pairs_a_post")
        else:
            taken[row["post_id"]] += 1
            yield number, _comparison(row["history"], row["human_ref_A"], row["human_ref_B"], row["labels"])


def _oasst(records: Records) -> Rewritten:
    """Messages form trees. As in HALOs, each English reply is paired with the next worse one to the same message."""
    rows = list(records)
    by_id = {row["message_id"]: row for _, row in rows}
    siblings: dict[str, list[tuple[int, Record]]] = defaultdict(list)

    def thread(row: Record) -> list[Record]:
        messages = [row]
        while messages[-1]["parent_id"] in by_id and len(messages) <= len(by_id):
            messages.append(by_id[messages[-1]["parent_id"]])
        return messages[::-1]

    for number, row in rows:
        if row["role"] != "assistant":
            continue
        messages = thread(row)
        if any(message["deleted"] for message in messages):
            yield number, Dropped("deleted")
        elif messages[0]["parent_id"]:
            yield number, Dropped("missing_parent")
        elif row["lang"] != "en":
            yield number, Dropped("not_english")
        elif row["rank"] is None:
            yield number, Dropped("unranked")
        else:
            siblings[row["parent_id"]].append((number, row))
    for parent, replies in siblings.items():
        prompt = [turn(message["role"], message["text"]) for message in thread(by_id[parent])]
        if len(replies) == 1:
            yield replies[0][0], Dropped("nothing_to_compare")
        for (_, better), (number, worse) in pairwise(sorted(replies, key=lambda reply: reply[1]["rank"])):
            ranks = {"score_chosen": better["rank"], "score_rejected": worse["rank"]}  # Equal ones are a tie.
            yield number, {"prompt": prompt, "chosen": better["text"], "rejected": worse["text"], **ranks}


def _safe_rlhf(records: Records) -> Rewritten:
    for number, row in records:
        yield number, _comparison(row["prompt"], row["response_1"], row["response_0"], row["better_response_id"])


def _s1k(records: Records) -> Rewritten:
    for number, row in records:
        reply = turn("assistant", row["deepseek_attempt"]) | {"reasoning_content": row["deepseek_thinking_trajectory"]}
        yield number, {"prompt": row["question"], "completion": [reply]}


LAYOUTS: dict[frozenset[str], Callable[[Records], Rewritten]] = {
    frozenset({"post_id", "history", "human_ref_A", "human_ref_B", "score_A", "score_B", "labels"}): _shp,
    frozenset({"message_id", "parent_id", "text", "role", "lang", "deleted", "rank"}): _oasst,
    frozenset({"prompt", "response_0", "response_1", "better_response_id"}): _safe_rlhf,
    frozenset({"question", "deepseek_thinking_trajectory", "deepseek_attempt"}): _s1k,
}
