"""Training on adversarial examples."""

import json
import re

import jax
import numpy as np
import pytest
import tiny
import torch

import bsa_jax as bsa
from bsa_jax.edits.filler import is_for_training, load_english_phrases
from bsa_jax.runtime.device_policy import DevicePolicy
from bsa_jax.text.words import count_changed_words
from bsa_jax.training import loop, step
from bsa_jax.training.evaluation import EvaluationMetrics

TRAINING_OPTIONS = {"epochs": 1, "holdout": 0, "precision": "float32"}
RANDOM_OPTIONS = TRAINING_OPTIONS | {"fresh_examples": 1, "adversarial_candidates": 1}


@pytest.fixture(scope="module")
def run_directory(model, paper_options, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    bsa.attack(model, tiny.make_reviews(20, seed=3), out=out, **paper_options | {"method": "guided"})
    return out


def decode_rows(micro_batches, variants=False):
    """Return the (text, target) of each row of `micro_batches`, or of each of their variants."""
    rows = []
    for batch in jax.device_get(micro_batches):
        slots = batch.variants.slots if variants else batch.slots
        for (lane, slot), target in zip(
            map(divmod, slots, [batch.layout.pooled.shape[1]] * len(slots)), batch.targets, strict=True
        ):
            if lane >= 0:
                ids = batch.ids[lane, batch.layout.segments[lane] == slot]
                rows.append((tiny.build_tokenizer("bpe").decode(ids), target.tolist()))
    return rows


def test_saved_examples_are_matched_by_class_name_and_exclude_evaluation_rows(
    trained, run_directory, micro_batches, tmp_path
):
    successes = [result for result in bsa.load_run(run_directory) if result.adversarial]
    rows = [{"text": row["text"], "label": ["negative", "positive"][row["label"]]} for row in tiny.make_reviews(12)]
    evaluation_rows = [{"text": successes[0].original["text"], "label": successes[0].label_name}]
    names = ["positive", "negative"]
    bsa.train(
        trained,
        rows,
        tmp_path,
        eval_data=evaluation_rows,
        saved_examples=run_directory,
        class_names=names,
        **TRAINING_OPTIONS,
    )
    expected_examples = [
        (result.adversarial["text"], 1 - result.label)
        for result in successes
        if result.original != successes[0].original
    ]
    assert sorted(decode_rows(micro_batches)) == sorted(
        [*expected_examples, *((row["text"], names.index(row["label"])) for row in rows)]
    )
    assert len(expected_examples) > 10


def test_replay_gate_is_inconclusive_for_a_model_trained_on_the_run(trained, run_directory, tmp_path):
    bsa.train(trained, tiny.make_reviews(16), tmp_path, saved_examples=[run_directory], **TRAINING_OPTIONS)
    assert bsa.replay(run_directory, trained, min_accuracy=0)["gate"]["verdict"] == "pass"
    gate = bsa.replay(run_directory, tmp_path, min_accuracy=0)["gate"]
    assert (gate["verdict"], gate["doubts"][0]) == ("inconclusive", "the model was trained on this run's examples")


def test_random_variants_join_their_fraction_of_the_rows_and_keep_their_labels(trained, micro_batches, tmp_path):
    rows = [{"text": f"Every picture of part {100 + number} shines.", "label": number % 2} for number in range(60)]
    bsa.train(trained, rows, tmp_path, edits=["typo"], **RANDOM_OPTIONS | {"fresh_examples": 0.5})
    assert sorted(decode_rows(micro_batches)) == [(row["text"], row["label"]) for row in rows]
    variants = {int(text.split()[4]) - 100: (text, label) for text, label in decode_rows(micro_batches, variants=True)}
    assert [label for _, label in variants.values()] == [number % 2 for number in variants]
    edit_counts = [count_changed_words(rows[number]["text"], text) for number, (text, _) in variants.items()]
    assert (len(variants), min(edit_counts) > 0, max(edit_counts)) == (30, True, 4)
    assert json.loads((tmp_path / "training.json").read_text())["identity"]["fresh_examples"] == 0.5


def test_an_augmented_text_depends_only_on_its_text_index_and_seed(defaults):
    texts = [row["text"] for row in tiny.make_reviews(20)]
    variants = bsa.augment_texts(texts, **defaults)
    assert bsa.augment_texts(["Another text."] * 10 + texts[10:], **defaults)[10:] == variants[10:]
    assert not set(variants) & set(texts)
    assert np.mean(np.array(bsa.augment_texts(texts, seed=1, **defaults)) == variants) < 0.2
    with pytest.raises(bsa.InputError, match="expected a list of strings for texts"):
        bsa.augment_texts("One text.")


def test_the_loss_on_searched_variants_matches_pytorch(shallow_factory, micro_batches, tmp_path):
    checkpoint = shallow_factory("gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, num_labels=2, pad_token_id=0)
    model, texts = bsa.load_classifier(checkpoint), [row["text"] for row in tiny.make_reviews(8)]
    clean_logits = torch.tensor(tiny.compute_torch_logits(checkpoint, [[text] for text in texts]))
    rows = [{"text": text, "label": int(logits.argmax())} for text, logits in zip(texts, clean_logits, strict=True)]
    options = TRAINING_OPTIONS | {"fresh_examples": 1, "edits": ["typo", "filler"], "batch_size": 8}
    [epoch] = bsa.train(checkpoint, rows, tmp_path, consistency_weight=3, **options).epochs

    config = step.StepConfig(model.network, "float32", DevicePolicy.create().mesh, 4, 512)
    values = step.get_hyperparameters(bsa.TrainSettings(), 0, 1)
    batches = [step.insert_adversarial_variants(config, model.params, batch, values) for batch in micro_batches]
    (clean_texts, labels), (variant_texts, _) = (
        zip(*decode_rows(batches, flag), strict=True) for flag in (False, True)
    )
    clean, variant = (
        torch.tensor(tiny.compute_torch_logits(checkpoint, [[text] for text in part])).log_softmax(-1)
        for part in (clean_texts, variant_texts)
    )
    clean_losses, variant_losses = (-part[range(8), labels] for part in (clean, variant))
    divergences = (clean.exp() * (clean - variant)).sum(-1)
    expected = clean_losses + variant_losses + 3 * divergences
    assert epoch.loss == pytest.approx(expected.mean().item(), rel=1e-3)
    random_texts = [[text] for text in bsa.augment_texts(clean_texts, options["edits"])]
    random_losses = -torch.tensor(tiny.compute_torch_logits(checkpoint, random_texts)).log_softmax(-1)[range(8), labels]
    assert variant_losses.mean() > 1.5 * random_losses.mean()


def test_the_ramp_rises_linearly_and_then_stays_at_one():
    ramps = [step.get_hyperparameters(bsa.TrainSettings(), index, 20).ramp for index in range(6)]
    assert ramps == [0.25, 0.5, 0.75, 1, 1, 1]


def test_training_stops_with_the_cause_if_the_model_turns_constant(trained, tmp_path):
    options = RANDOM_OPTIONS | {"edits": "filler", "learning_rate": 3.0}
    with pytest.raises(bsa.InputError, match=r"collapsed by update \d+: it predicts '\w+tive' .* lower learning_rate"):
        bsa.train(trained, tiny.make_reviews(200), tmp_path, **options)
    assert not (tmp_path / "model.safetensors").exists()


def test_hardening_saves_the_last_epoch_whatever_its_clean_accuracy(trained, tmp_path, monkeypatch):
    accuracies = iter([0.9, 0.8])
    monkeypatch.setattr(loop, "evaluate", lambda *_: EvaluationMetrics(next(accuracies), 0.0))
    rows = [row | {"text": f"{index} {row['text']}"} for index, row in enumerate(tiny.make_reviews(116))]
    options = RANDOM_OPTIONS | {"edits": "filler", "epochs": 2}
    epochs = bsa.train(trained, rows[:16], tmp_path, eval_data=rows[16:], **options).epochs
    assert [(epoch.evaluation_rows, epoch.best) for epoch in epochs] == [(100, True)] * 2


def test_candidates_without_fresh_examples_are_rejected():
    with pytest.raises(bsa.InputError, match="needs rows to edit"):
        bsa.TrainSettings(adversarial_candidates=4)


def test_normalize_unicode_applies_in_training_and_in_pytorch(trained, micro_batches, tmp_path):
    rows = tiny.make_reviews(16)
    obfuscated = [row | {"text": row["text"].replace("The", "Th\u0435").replace("saw", "s\u200baw")} for row in rows]
    bsa.train(trained, obfuscated, tmp_path, normalize_unicode=True, **TRAINING_OPTIONS)
    assert sorted(decode_rows(micro_batches)) == sorted((row["text"], row["label"]) for row in rows)
    logits = [tiny.compute_torch_logits(tmp_path, [[row["text"]] for row in part]) for part in (rows, obfuscated)]
    assert np.array_equal(*logits)


def test_unusable_saved_runs_are_rejected(model, trained, paper_options, run_directory, tmp_path):
    with pytest.raises(bsa.InputError, match="single texts"):
        pairs = [
            {"premise": "A film.", "hypothesis": row["text"], "label": row["label"]} for row in tiny.make_reviews(8)
        ]
        bsa.train(trained, pairs, tmp_path / "a", saved_examples=run_directory, **TRAINING_OPTIONS)
    bsa.attack(model, ["The film was good."], out=tmp_path / "unlabeled", **paper_options | {"method": "guided"})
    with pytest.raises(bsa.InputError, match="had no label"):
        bsa.train(
            trained, tiny.make_reviews(8), tmp_path / "a", saved_examples=tmp_path / "unlabeled", **TRAINING_OPTIONS
        )
    assert not (tmp_path / "a").exists()


def test_half_of_the_filler_phrases_are_held_out_from_training(trained, micro_batches, tmp_path):
    bsa.train(trained, tiny.make_reviews(200), tmp_path, edits="filler", **RANDOM_OPTIONS)
    is_training_phrase = {phrase.lower(): is_for_training(phrase) for phrase in load_english_phrases()["closing"]}
    endings = [text.rstrip(".").rpartition(". ")[2].lower() for text, _ in decode_rows(micro_batches, variants=True)]
    assert {is_training_phrase[ending] for ending in endings if ending in is_training_phrase} == {True}
    assert 0.4 < np.mean(list(is_training_phrase.values())) < 0.6


def test_a_multi_label_model_is_hardened_with_all_of_a_rows_labels(shallow_factory, defaults, tmp_path, micro_batches):
    names = ["praise", "travel"]
    rows = [{"text": row["text"], "label": [row["label"], int("saw" in row["text"])]} for row in tiny.make_reviews(60)]
    options = TRAINING_OPTIONS | {"class_names": names, "learning_rate": 3e-3}
    bsa.train(
        shallow_factory("gpt2", base=True, initializer_range=0.1),
        rows,
        tmp_path / "plain",
        **options | {"epochs": 8},
    )
    attack = {"flip_label": "praise", "edits": "obfuscation", "out": tmp_path / "run"}
    successes = bsa.attack(tmp_path / "plain", rows[:12], **attack, **defaults).summary["success"]
    micro_batches.clear()
    hardening = {"fresh_examples": 1, "saved_examples": tmp_path / "run", "edits": "typo", "learning_rate": 1e-4}
    [epoch] = bsa.train(tmp_path / "plain", rows, tmp_path / "hardened", **options | hardening).epochs
    batch_rows = decode_rows(micro_batches)
    assert len(batch_rows) == len(decode_rows(micro_batches, variants=True)) == 60 + successes > 62
    assert [row_labels[1] for _, row_labels in batch_rows] == [text.startswith("I ") for text, _ in batch_rows]
    [clean_epoch] = bsa.train(
        tmp_path / "plain", rows, tmp_path / "clean", **options | hardening | {"fresh_examples": 0}
    ).epochs
    assert epoch.loss > 2 * clean_epoch.loss  # The search raises the loss of a variant above its row's.


def test_custom_kind_edits_the_training_rows(trained, micro_batches, tmp_path):
    options = RANDOM_OPTIONS
    bsa.train(trained, tiny.make_reviews(8), tmp_path, **options, edits="python:examples.custom_kind:DrawnOut")
    variants = decode_rows(micro_batches, variants=True)
    assert len(variants) == 8
    assert all(re.search(r"([aeiou])\1\1", text) for text, _ in variants)
    with pytest.raises(bsa.InputError, match=r"edits was \['drawn_out'\]"):
        bsa.train(trained, tiny.make_reviews(8), tmp_path, **options, edits="style")
