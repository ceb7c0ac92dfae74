"""The forms of data and options that the Python functions accept."""

import errno
import json
import logging
import os
from pathlib import Path

import datasets
import fsspec
import numpy as np
import optax
import pandas
import pytest
import tiny
from fakes import FAST_OPTIONS, Parity, WordWeights, make_numbered_row
from helpers import TEXTS, read_results

import bsa_jax as bsa
from bsa_jax import api
from bsa_jax.data.examples import Examples
from bsa_jax.data.sources import load_table
from bsa_jax.runs import result_io
from bsa_jax.runtime.storage import Store

OPTIONS = FAST_OPTIONS | {"edits": "style"}
RECORDS = [
    {"id": index, "email": "a@example.org", "remark": row["text"], "mood": ["sad", "glad"][row["label"]]}
    for index, row in enumerate(tiny.make_reviews(8))
]
READING_OPTIONS = {
    "text_columns": "remark",
    "label_column": "mood",
    "label_map": {"sad": "negative", "glad": "positive"},
    "sample": 4,
}


def load_rows(source, classes=("negative", "positive"), **options):
    examples = Examples(load_table(source, **options), classes)
    return [(*example.texts.values(), example.problem or example.label) for example in examples]


def write_csv(directory):
    pandas.DataFrame(RECORDS).to_csv(directory / "rows.csv", index=False)
    return directory / "rows.csv"


@pytest.mark.parametrize(
    "make_source",
    [
        write_csv,
        lambda directory: bsa.Data(write_csv(directory), sample=2),
        lambda _: pandas.DataFrame(RECORDS),
        lambda _: datasets.Dataset.from_list(RECORDS),
        lambda _: RECORDS,
    ],
)
def test_reading_options_are_keywords_for_every_source(tmp_path, make_source):
    results = bsa.attack(WordWeights(), make_source(tmp_path), **OPTIONS, **READING_OPTIONS)
    assert len(results) == 4
    for result in results:
        assert (result.original, result.label) == ({"remark": RECORDS[result.row]["remark"]}, result.row % 2)
    other_results = bsa.Attacker(WordWeights(), **OPTIONS).attack(make_source(tmp_path), **READING_OPTIONS)
    assert [result.row for result in other_results] == [result.row for result in results]


def test_reading_options_are_keywords_of_train(shallow_factory, tmp_path):
    frame, output_directory = pandas.DataFrame(RECORDS), tmp_path / "model"
    evaluation = frame.assign(remark=[f"Part {index}." for index in range(8)])
    options = READING_OPTIONS | {"sample": 6, "epochs": 1, "eval_data": evaluation}
    bsa.train(shallow_factory("gpt2", base=True), str(write_csv(tmp_path)), output_directory, **options)
    record = json.loads((output_directory / "training.json").read_text())
    assert (record["training_rows"], record["evaluation_rows"]) == (6, 8)
    assert record["identity"]["class_names"] == ["negative", "positive"]


def test_data_frame_columns_may_be_numbers():
    frame = pandas.DataFrame([[1, "Fine."], [0, "Dull."]])
    assert load_rows(frame, text_columns=1, label_column=0) == [("Fine.", 1), ("Dull.", 0)]


@pytest.mark.parametrize(("keep_columns", "expected"), [((), ["id", "email"]), ("ID", ["id"]), ("none", []), ([], [])])
def test_keep_columns_selects_the_saved_columns(tmp_path, keep_columns, expected):
    options = OPTIONS | READING_OPTIONS | {"out": tmp_path}
    bsa.attack(WordWeights(), RECORDS, **options, keep_columns=keep_columns)
    assert [list(line["extra"]) for line in read_results(tmp_path)] == [expected] * 4
    with pytest.raises(bsa.InputError, match="keep_columns was"):
        bsa.attack(WordWeights(), RECORDS, **options, keep_columns="email")


def test_fasttext_labels_are_read_and_removed_from_the_text(tmp_path):
    path = tmp_path / "rows.txt"
    path.write_text("__label__positive a fine film\n\n__label__negative\tdull\ntoo long __label__negative\nno label\n")
    assert load_rows(path) == [("a fine film", 1), ("dull", 0), ("too long", 0), ("no label", "no_label")]
    path.write_text("__label__spam __label__rude buy it\n__label__rude go away\n")
    examples = Examples(load_table(path), ["rude", "spam"], multi_label=True)
    assert [(example.texts["text"], example.flags) for example in examples] == [("buy it", (1, 1)), ("go away", (1, 0))]


@pytest.mark.parametrize("other_row_count", [1, 2])
def test_split_selects_one_of_several_lists(tmp_path, other_row_count):
    splits = {"a": [{"text": "Fine.", "label": 1}], "b": [{"text": "Dull.", "label": 0}] * other_row_count}
    (tmp_path / "rows.json").write_text(json.dumps(splits | {"version": 2, "authors": ["x"]}))
    dataset = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    for source in (tmp_path / "rows.json", dataset):
        assert load_rows(source, split="a") == [("Fine.", 1)]
        for split in (None, "c"):
            with pytest.raises(bsa.InputError, match="has the splits 'a', 'b'; choose one with split"):
                load_table(source, split=split)


def test_json_column_of_objects_is_not_a_split(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps({"text": ["Fine."], "label": [1], "source": [{"page": 1}]}))
    assert load_rows(tmp_path / "rows.json") == [("Fine.", 1)]


def test_row_mapped_to_none_is_left_out_of_accuracy_and_gate(tmp_path):
    rows = [make_numbered_row(100 + index, index % 2) for index in range(12)]
    rows[0]["label"], rows[1]["label"] = -1, 0
    options = FAST_OPTIONS | {"edits": "obfuscation", "label_map": "-1=none"}
    summary = bsa.attack(Parity(), rows, **options, out=tmp_path).summary
    assert summary["clean_accuracy"] == summary["accuracy_under_attack"] == 10 / 11
    assert bsa.gate(tmp_path, 0.3)["gate"]["doubts"] == []
    # With no label at all, the model's predictions are attacked.
    assert bsa.attack(Parity(), rows[:1], **options).summary["failed"] == 1


@pytest.mark.parametrize("name", ["rows.csv", "missing.jsonl", "notes"])
def test_file_name_is_not_attacked_as_text(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("notes").touch()
    write_csv(tmp_path)
    with pytest.raises(bsa.InputError, match=rf"bsa.Data\('{name}'\) to read the file, or \['{name}'\] to attack"):
        bsa.attack(WordWeights(), name, **OPTIONS)
    assert load_rows([name]) == [(name, None)]


@pytest.mark.parametrize("text", ["word " * 2000, "null\0byte", "Open the file rows.csv"])
def test_text_that_is_no_path_is_a_text(text):
    assert load_rows(text) == [(text, None)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": [{"text": " ", "label": 0}, {"text": "Fine."}]}, "no usable row .*text is empty; .*no label"),
        ({"texts": 7}, "expected texts"),
        ({"labels": "label"}, "use label_column"),
        ({"labels": [0, 1], "label_column": "text"}, "labels or label_column"),
        ({"separator": ";"}, "separator only applies to a file"),
        ({"keep_columns": "id"}, "no columns named 'id'"),
        ({"text_column": "a"}, "the nearest is 'text_columns'"),
        ({"verbose": True}, "no option 'verbose'$"),
        ({"optimizer": optax.adam(0.1), "method": "paper"}, "such as optax.adam"),
        ({"encoder": 3}, "expected a similarity model"),
        ({"trace": True}, "expected one directory for trace, got True"),
        ({"fillers": ["a phrase"]}, r"expected one file for fillers, got \['a phrase'\]"),
        ({"max_words": True}, "max_words must be a number"),
        ({"out": True}, "expected the path or URL"),
    ],
)
def test_invalid_argument_raises_input_error(arguments, message):
    with pytest.raises(bsa.InputError, match=message):
        bsa.attack(WordWeights(), **{"texts": TEXTS[:2]} | OPTIONS | arguments)


def test_job_option_is_rejected_by_attacker_constructor():
    with pytest.raises(bsa.InputError, match=r"sample is an option of one job; pass it to Attacker\.attack"):
        bsa.Attacker(WordWeights(), sample=3)


def test_none_selects_an_options_default(monkeypatch):
    requested_names = []
    monkeypatch.setattr(api, "load_encoder", lambda name, _: requested_names.append(name))
    bsa.download(encoder=None, method=None, language=None, edits="typo")
    assert requested_names == [bsa.AttackSettings().encoder]


@pytest.mark.parametrize("label", [np.int64(1), np.str_("positive"), 1.0])
def test_single_label_may_be_a_numpy_scalar(label):
    assert load_rows("Fine.", labels=label) == [("Fine.", 1)]


def test_functions_on_saved_runs_check_their_arguments(tmp_path):
    results = bsa.attack(WordWeights(), tiny.make_reviews(4), **OPTIONS, out=tmp_path)
    assert bsa.replay(tmp_path, WordWeights(), 0.5)["gate"]["min_accuracy"] == 0.5
    with pytest.raises(bsa.InputError, match="expected the path or URL of a directory, got a Results"):
        bsa.gate(results, 0.5)
    (tmp_path / "results.jsonl").write_text(json.dumps(read_results(tmp_path)[0] | {"row": None}) + "\n")
    with pytest.raises(bsa.InputError, match="line 1 is corrupt"):
        bsa.load_run(tmp_path)


def test_url_with_glob_characters_is_literal(tmp_path):
    url, filesystem = f"memory://{tmp_path.name}/run", fsspec.filesystem("memory")
    filesystem.pipe(f"{url}1/state/file", b"other")
    assert bsa.attack(WordWeights(), TEXTS[:2], **OPTIONS, out=f"{url}[1]") == bsa.load_run(f"{url}[1]")
    store = Store(f"{url}[1]")
    store.write("state/file", [b"own"])
    store.remove_directory("state")
    assert (store.read("state/file"), filesystem.cat_file(f"{url}1/state/file")) == (None, b"other")


def test_full_disk_error_names_the_path(tmp_path, monkeypatch):
    def raise_full_disk(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(result_io, "encode", raise_full_disk)
    with pytest.raises(OSError, match=f"No space left on device: '{tmp_path / 'results.jsonl'}'"):
        bsa.attack(WordWeights(), TEXTS[0], **OPTIONS, out=tmp_path)
    monkeypatch.setattr(os, "fsync", raise_full_disk)
    with pytest.raises(OSError, match=f"No space left on device: '{tmp_path}'"):
        Store(tmp_path).write_json("summary.json", {})


def test_command_prints_a_notice_once_beside_a_root_handler(command, monkeypatch):
    def train(*_, **__):
        monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])  # as Orbax's first log call does
        logging.getLogger("bsa_jax").warning("a notice")
        raise bsa.InputError("stop")

    monkeypatch.setattr(api, "train", train)
    assert command("train", "--model", "m", "--data", "d", "--out", "o").stderr.count("a notice") == 1
