"""One small dataset, in every format and shape, gives the same tokens and labels."""

import csv
import datetime
import gzip
import io
import json
import re
import sys
from zipfile import ZipFile

import openpyxl
import pytest

from halotune.dataloaders.example import MAX_ROW_BYTES
from halotune.dataloaders.formats.parser import RowParser
from halotune.dataloaders.readers.files import read_file
from halotune.settings import LabelSettings
from tests.support import tiny

PAIRS = [
    {"prompt": "Agent?", "chosen": "007", "rejected": "NA"},
    {"prompt": "Price; in €?", "chosen": "1.50", "rejected": "null"},
    {"prompt": 'Say "hi", twice', "chosen": "hi,\n  hi", "rejected": "=1+1"},
]
BINARY = tiny.as_binary(PAIRS)


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def human(text):
    return {"from": "human", "value": text}


def gpt(text):
    return {"from": "gpt", "value": text}


PAIR_SHAPES = {
    "conversations": lambda p, c, r: {"prompt": [user(p)], "chosen": [bot(c)], "rejected": [bot(r)]},
    "no prompt column": lambda p, c, r: {"chosen": [user(p), bot(c)], "rejected": [user(p), bot(r)]},
    "ultrafeedback": lambda p, c, r: {
        "prompt": p,
        "chosen": [user(p), bot(c)],
        "rejected": [user(p), bot(r)],
        "messages": [user(p), bot(c)],
        "score_chosen": 8,
        "score_rejected": 3,
    },
    "hh": lambda p, c, r: {
        "chosen": f"\n\nHuman: {p}\n\nAssistant: {c}",
        "rejected": f"\n\nHuman: {p}\n\nAssistant: {r}",
    },
    "halos, a": lambda p, c, r: {
        "prompt": [user(p)],
        "output_A": [bot(c)],
        "output_B": [bot(r)],
        "label": 1,
        "reward_A": 2,
        "reward_B": 1,
        "type": "pairwise_feedback",
    },
    "halos, b": lambda p, c, r: {"prompt": [user(p)], "output_A": [bot(r)], "output_B": [bot(c)], "label": 0},
    "alpaca": lambda p, c, r: {"instruction": p, "input": "", "chosen": c, "rejected": r},
    "sharegpt": lambda p, c, r: {"conversations": [human(p)], "chosen": gpt(c), "rejected": gpt(r)},
    "openai": lambda p, c, r: {
        "input": {"messages": [user(p)], "tools": []},
        "preferred_output": [bot(c)],
        "non_preferred_output": [bot(r)],
    },
    "shp": lambda p, c, r: {
        "post_id": p,
        "history": p,
        "human_ref_A": r,
        "human_ref_B": c,
        "score_A": 2,
        "score_B": 4,
        "labels": 0,
    },
    "safe_rlhf": lambda p, c, r: {"prompt": p, "response_0": r, "response_1": c, "better_response_id": 1},
    "a list of scored replies": lambda p, c, r: {"prompt": p, "completions": [c, r], "scores": [0.9, 0.1]},
}
BINARY_SHAPES = {
    "messages": lambda p, c, good: {"messages": [user(p), bot(c)], "label": good},
    "content parts": lambda p, c, good: {"messages": [user([{"type": "text", "text": p}]), bot(c)], "label": int(good)},
    "halos": lambda p, c, good: {
        "prompt": [user(p)],
        "output": [bot(c)],
        "label": int(good),
        "reward": 0.3,
        "type": "binary_feedback",
    },
    "alpaca": lambda p, c, good: {"instruction": p, "input": "", "output": c, "kto_tag": str(good).lower()},
    "sharegpt": lambda p, c, good: {"conversations": [human(p), gpt(c)], "kto_tag": good},
    "scored": lambda p, c, good: {"prompt": p, "completion": c, "score": 0.5 if good else 0.49},
    "other letter case": lambda p, c, good: {" Prompt": p, "COMPLETION ": c, "Label": " Yes" if good else "NO "},
}


def test_pairs_and_labelled_rows_are_tokenized_as_written(read):
    for rows in (PAIRS, BINARY):
        found = read("kto", rows)
        assert [(row.prompt, row.reply, row.desirable) for row in found.rows] == [
            (
                f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n",
                f"{row['completion']}<|im_end|>\n",
                row["label"],
            )
            for row in BINARY
        ]


@pytest.mark.parametrize(
    ("rows", "shape"),
    [*((PAIRS, shape) for shape in PAIR_SHAPES.values()), *((BINARY, shape) for shape in BINARY_SHAPES.values())],
    ids=[*PAIR_SHAPES, *BINARY_SHAPES],
)
def test_every_row_format(parse, rows, shape):
    assert parse([shape(*row.values()) for row in rows], labels=LabelSettings(threshold=0.5)) == parse(BINARY)


def delimited(rows, delimiter=",", ending="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows(rows)
    return text.getvalue()


TABLE = [list(BINARY[0]), *([*row.values()] for row in BINARY)]
LINES = "".join(json.dumps(row) + "\n" for row in BINARY)
UNTIDY = [
    ["Feedback, as of March", "", ""],
    [],
    [" Prompt ", "COMPLETION", "Label", "Notes", ""],
    *(
        line
        for p, c, good in TABLE[1:]
        for line in ([p, c.replace("\n", "\r\n"), " Good" if good else "BAD ", "", ""], ["", "", "", "", ""])
    ),
]
FILES = {
    "a.json": json.dumps(BINARY, indent=2),
    "lines.json": LINES,
    "list.jsonl": json.dumps(BINARY),
    "windows.JSONL": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "a.jsonl.gz": LINES,
    "a.csv": delimited(TABLE),
    "a.csv.gz": delimited(TABLE),
    "a.tsv": delimited(TABLE, "\t"),
    "excel.csv": "\ufeffsep=;\r\n" + delimited(UNTIDY, ";", "\r\n"),
    "spaced.csv": "".join(
        ", ".join('"' + str(cell).replace('"', '""') + '"' for cell in row) + "\n" for row in TABLE
    ).replace('"', "", 6),
    "joined.csv": delimited(TABLE[:3]) + delimited(TABLE[:1] + TABLE[3:]),
    "pandas.csv": delimited(
        [["", "messages", "label"], *([i, [user(p), bot(c)], good] for i, (p, c, good) in enumerate(TABLE[1:]))]
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_every_text_format(parse, tmp_path, name):
    content = FILES[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert parse(tmp_path / name) == parse(BINARY)


def test_spaces_after_commas_beside_quoted_cells(read, tmp_path):
    (tmp_path / "a.csv").write_text('prompt, completion, label\nA,"b,c", up\nB, d, down\n')
    assert [row.reply for row in read("kto", tmp_path / "a.csv").rows] == ["b,c<|im_end|>\n", "d<|im_end|>\n"]


def workbook(path, rows, change=lambda sheet: None):
    book = openpyxl.Workbook()
    book.active.append(["This sheet only explains the next one."])
    sheet = book.create_sheet("Data")
    for row in rows:
        sheet.append(row)
    for cell in (cell for row in sheet.iter_rows() for cell in row if cell.data_type == "f"):
        cell.data_type = "s"
    change(sheet)
    book.save(path)
    return path


def test_xlsx_with_cells_that_became_numbers(parse, tmp_path):
    def as_numbers(sheet):
        sheet["B2"], sheet["B2"].number_format, sheet["B4"], sheet["B4"].number_format = 7, "000", 1.5, "0.00"
        sheet["D1"], sheet["D2"] = "When", datetime.date(2020, 1, 2)

    for path in (workbook(tmp_path / "a.xlsx", UNTIDY), workbook(tmp_path / "b.xlsx", TABLE, as_numbers)):
        assert parse(path) == parse(BINARY)


@pytest.mark.parametrize("kind", ["parquet", "saved", "saved with splits", "files in a folder"])
def test_arrow_formats_and_folders_with_class_labels_read_by_name(read, parse, tmp_path, kind):
    import datasets

    # Code 0 means good here, so codes taken for their meaning would flip every label.
    data = datasets.Dataset.from_list([row | {"label": int(not row["label"])} for row in BINARY])
    data, path = data.cast_column("label", datasets.ClassLabel(names=["good", "bad"])), tmp_path / "data"
    if kind == "parquet":
        data.to_parquet(path := tmp_path / "a.parquet")
    elif kind == "files in a folder":
        data.to_parquet(path / "data" / "train-0.parquet")
        data.select([0]).to_parquet(path / "data" / "test-0.parquet")
    else:
        (data if kind == "saved" else datasets.DatasetDict(train=data, validation=data.select([0]))).save_to_disk(path)
    found = read("kto", path)
    assert [row.desirable for row in found.rows] == [row["label"] for row in BINARY]
    assert parse(path)[: len(BINARY)] == parse(BINARY)
    assert (
        found.report["test"]["examples"] == found.report["test"]["shared_prompts"] == (kind not in ("parquet", "saved"))
    )


def test_a_hub_id_whose_files_are_csv_keeps_its_text(parse, tmp_path, monkeypatch):
    """The folder stands in for the repository, and `datasets` does the rest as it would."""
    import datasets

    (tmp_path / "repo").mkdir()
    (tmp_path / "repo" / "train.csv").write_text(delimited(TABLE[:5]))
    load = datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, *args, **kwargs: load({"me/mine": str(tmp_path / "repo")}[name], *args, **kwargs),
    )
    assert parse("me/mine") == parse(BINARY[:4])


def test_other_columns_and_label_values_are_mapped_by_settings(read):
    rows = [{"Question": p, "Model answer": c, "stars": 5 if good else 1} for p, c, good in TABLE[1:]]
    columns = {"columns.prompt": "question", "columns.completion": "'model answer'", "columns.label": "stars"}
    for labels in ({"labels.desirable": [4, 5], "labels.undesirable": [1, 2]}, {"labels.threshold": 4}):
        assert read("kto", rows, columns | labels).rows == read("kto", BINARY).rows


@pytest.mark.parametrize("name", ["{folder}/my_loader.py:rows", "my_loader.rows"])
def test_a_users_own_loader(read, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.delitem(sys.modules, "my_loader", raising=False)
    code = f"def rows(split):\n    return {PAIRS!r} if split == 'train' else {PAIRS[:1]!r}\n"
    (tmp_path / "my_loader.py").write_text(code)
    found = read("kto", name.format(folder=tmp_path))
    assert found.rows == read("kto", BINARY).rows and found.report["test"]["pairs"] == 1
    (tmp_path / "my_loader.py").write_text(code + "# Changed.\n")
    assert read("kto", name.format(folder=tmp_path)).job.identity != found.job.identity


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.csv",
            "prompt,completion,label\na,b,good\nc,d, e,bad\n",
            "a.csv, row 3: it has 4 cells, but the header has 3",
        ),
        ("a.csv", "prompt,completion,label\na,b\nc,good\n", "a.csv, row 2: it has 2 cells"),
        ("a.csv", 'prompt,completion,label\na,"b,good\nc,d,bad\n', "a.csv, row 2: unexpected end of data"),
        ("a.csv", "prompt,completion,label,Label\na,b,good,bad\n", "two columns named 'label'"),
        ("a.csv", "A title\nq;a;l\na;b;good\n", "the columns q, a, l match no known shape"),
        ("a.csv", "prompt,completion,label\n", "a.csv is empty"),
        ("a.csv", "prompt,completion,label\né,b,good\n".encode("cp1252"), "not UTF-8"),
        (
            "a.csv",
            "prompt,completion,label\na,b,1\na,c,5\na,d,3\na,e,5\n",
            "row 3, column 'label': '5' is not a label. The column holds '5' (2), '1' (1), '3' (1).",
        ),
        ("a.csv", "prompt,completion,label\na,b,1\na,c,meh\n", "labels.desirable=[...]"),
        ("a.csv", "prompt,completion,label\na,b,1\na,c,0\na,d,-1\n", "0 may mean neutral"),
        ("a.csv", "prompt,completion,score\na,b,4\n", "labels.threshold=N"),
        ("a.csv", 'prompt,completion,score\na,b,"0,5"\n', "row 2, column 'score'"),
        ("a.json", json.dumps(BINARY)[:-9], "a.json, row 6: not valid JSON"),
        ("a.json", json.dumps(BINARY)[:-1], "a.json, row 7: not valid JSON"),
        (
            "a.json",
            json.dumps([BINARY[0], BINARY[1] | {"completion": "cut \ud83d\u00e9t\u00e9"}]),
            "row 2: the text holds half",
        ),
        ("a.json", LINES.encode("utf-16"), "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "Cannot read"),
        ("a.parquet", "not parquet", "Cannot read"),
        ("a.xlsx", "not a workbook", "not an Excel workbook"),
        ("a.txt", "text", "unknown file extension"),
        ("a.jsonl", json.dumps(BINARY[0] | {"completion": "x" * MAX_ROW_BYTES}), "row 1: it holds 4,000,0"),
        (
            "a.jsonl",
            json.dumps(BINARY[0] | {"prompt": [user("a")] * 1001}),
            "row 1, column 'prompt': it has 1,001 turns",
        ),
        (
            "a.jsonl",
            json.dumps(BINARY[0] | {"tools": [nested(70)]}),
            "row 1, column 'tools': it is nested more than 64",
        ),
        ("a.jsonl", '{"prompt":' + "[" * 100_000, "row 1: it is nested too deeply"),
        ("a.json", '[{"completion": "a", "prompt":' + "[" * 5000 + "]" * 5000 + "}]", "row 1, column 'prompt'"),
        ("a.jsonl", json.dumps(BINARY[0] | {"prompt": [user([{"type": "image_url"}])]}), "only text can be trained on"),
        ("a.jsonl", json.dumps(BINARY[0] | {"prompt": "<|im_start|>user\nHi<|im_end|>\n"}), "template=plain"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_or_ambiguous_file_is_refused(refused, tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert expected in refused("kto", tmp_path / name)


def test_a_reply_that_a_spreadsheet_turned_into_a_date_is_refused(refused, tmp_path):
    path = workbook(tmp_path / "a.xlsx", [TABLE[0], ["Half?", datetime.date(2020, 1, 2), True]])
    assert "row 2, column 'completion': the spreadsheet holds 2020-01-02" in refused("kto", path)


@pytest.mark.parametrize("size", [1, 7])
@pytest.mark.parametrize("name", ["a.json", "lines.json"])
def test_json_rows_that_straddle_two_reads(tmp_path, monkeypatch, name, size):
    monkeypatch.setattr("halotune.dataloaders.readers.files.READ_SIZE", size)
    (tmp_path / name).write_text(FILES[name])
    assert list(read_file(tmp_path / name, RowParser().is_header)) == list(enumerate(BINARY, start=1))


@pytest.mark.parametrize(
    ("saved", "awaits_calculation", "reply"),
    [("<v></v>", 1, "=SUM(A1:A2)"), ("<v>0</v>", 1, "=SUM(A1:A2)"), ("<v>0</v>", 0, "0"), ("<v>3</v>", 1, "3")],
    ids=["pandas with openpyxl", "pandas with XlsxWriter", "Excel", "a real result"],
)
def test_a_formula_is_its_result_or_else_text(read, tmp_path, saved, awaits_calculation, reply):
    import pandas

    rows = [{"prompt": "Hi", "completion": "Hello"}, {"prompt": "Sum?", "completion": "=SUM(A1:A2)"}]
    pandas.DataFrame(rows).to_excel(tmp_path / "first.xlsx", index=False)
    with ZipFile(tmp_path / "first.xlsx") as first, ZipFile(tmp_path / "a.xlsx", "w") as changed:
        for part in first.namelist():
            text = re.sub(r"</f><v ?(/>|></v>)", f"</f>{saved}", first.read(part).decode())
            changed.writestr(part, text.replace('OnLoad="1"', f'OnLoad="{awaits_calculation}"'))
    assert [row.reply for row in read("sft", tmp_path / "a.xlsx").rows] == ["Hello<|im_end|>\n", f"{reply}<|im_end|>\n"]


def test_a_file_whose_name_looks_like_a_copy_of_a_built_in_dataset(parse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "hh@2.jsonl", BINARY)
    assert parse("hh@2.jsonl") == parse(BINARY)


def test_a_mapped_column_must_exist(refused):
    assert "Did you mean label?" in refused("sft", BINARY, {"columns.label": "lable"})
    assert "Did you mean prompt?" in refused("sft", BINARY, {"columns.promt": "prompt"})
