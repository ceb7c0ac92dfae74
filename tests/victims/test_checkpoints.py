"""A checkpoint is run as transformers would run it, or is rejected."""

import json
import shutil

import huggingface_hub
import numpy as np
import peft
import pytest
import scipy.special
import tiny
import torch
import transformers
from fakes import FAST_OPTIONS
from flax import serialization, traverse_util
from forking import run_script
from helpers import TEXTS, get_successes

import bsa_jax as bsa
from bsa_jax.nn import hub
from bsa_jax.settings.model import ModelSettings
from bsa_jax.victims.differentiable import DifferentiableVictim
from bsa_jax.victims.pytorch import TransformersVictim

OPTIONS = FAST_OPTIONS | {"edits": "obfuscation"}
ROWS = [[TEXTS[0]], [TEXTS[1], TEXTS[2]]]


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def compute_outputs(victim, rows):
    return np.array(victim.compute_raw_outputs(victim.encode(rows)))


def load_pytorch_victim(name):
    return TransformersVictim(str(name), ModelSettings(), [TEXTS[:1]])


@pytest.fixture
def copy_checkpoint(checkpoint_factory, tmp_path):
    return lambda kind, **overrides: shutil.copytree(checkpoint_factory(kind, **overrides), tmp_path / "model")


@pytest.mark.parametrize("load", [bsa.load_classifier, load_pytorch_victim])
@pytest.mark.parametrize(
    ("file_name", "changes"),
    [
        ("config.json", {"auto_map": {"AutoModelForSequenceClassification": "custom.Model"}}),
        ("config.json", {"auto_map": {"AutoConfig": "custom.Model"}}),
        ("config.json", {"architectures": ["MeanPooledBertForSequenceClassification"]}),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["custom.Model", None]}}),
    ],
)
def test_model_with_custom_code_is_rejected_and_not_executed(copy_checkpoint, tmp_path, load, file_name, changes):
    directory = copy_checkpoint("bert")
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Model: pass")
    update_json(directory / file_name, **changes)
    with pytest.raises(bsa.InputError, match=r"custom code.*python:MODULE:NAME"):
        load(directory)
    assert not (tmp_path / "ran").exists()


def save_adapter(base_directory, directory, **options):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base_directory, num_labels=3)
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, **options)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(directory)
    with torch.no_grad():
        inputs = transformers.AutoTokenizer.from_pretrained(base_directory)(TEXTS[0], return_tensors="pt")
        return adapted(**inputs).logits.numpy()


def test_adapter_needs_every_layer_that_its_base_lacks(checkpoint_factory, tmp_path):
    base_directory = checkpoint_factory("deberta-v2", base=True)
    save_adapter(base_directory, tmp_path / "without")
    with pytest.raises(bsa.InputError, match=r"lacks pooler.dense.bias.*modules_to_save"):
        load_pytorch_victim(tmp_path / "without")
    expected = save_adapter(base_directory, tmp_path / "with", modules_to_save=["pooler"])
    assert np.allclose(compute_outputs(load_pytorch_victim(tmp_path / "with"), ROWS[:1]), expected, atol=1e-4)


def test_base_revision_of_adapter_is_loaded_and_downloaded(checkpoint_factory, defaults, tmp_path, monkeypatch):
    base_directory, requests = checkpoint_factory("bert", base=True), []
    expected = save_adapter(base_directory, tmp_path)
    update_json(tmp_path / hub.ADAPTER_CONFIG, base_model_name_or_path="owner/base", revision="v2")

    def download_snapshot(repository, revision, **_):
        requests.append((repository, revision))
        return tmp_path if repository == "owner/adapter" else base_directory

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    bsa.download("transformers:owner/adapter", edits="typo", encoder=defaults["encoder"])
    assert np.allclose(compute_outputs(load_pytorch_victim("owner/adapter"), ROWS[:1]), expected, atol=1e-4)
    assert requests == [("owner/adapter", None), ("owner/base", "v2")] * 2


def test_gpt2_adds_token_types_from_its_tokenizer(copy_checkpoint):
    directory = copy_checkpoint("gpt2")
    without_types = tiny.compute_torch_logits(directory, ROWS)
    update_json(directory / "tokenizer_config.json", model_input_names=["input_ids", "token_type_ids"])
    expected = tiny.compute_torch_logits(directory, ROWS)
    assert not np.allclose(expected, without_types, atol=0.01)
    victim = DifferentiableVictim(bsa.load_classifier(directory))
    assert np.allclose(compute_outputs(victim, ROWS), expected, atol=2e-4)
    assert np.allclose(victim.estimate_logits(victim.encode(ROWS)), expected, atol=2e-4)


def test_token_classifier_is_rejected_by_pytorch_loader(copy_checkpoint):
    directory = copy_checkpoint("modernbert")
    transformers.AutoModelForTokenClassification.from_pretrained(directory).save_pretrained(directory)
    with pytest.raises(bsa.InputError, match="it is a ModernBertForTokenClassification"):
        load_pytorch_victim(directory)


def test_model_without_length_limit_is_attacked_on_whole_text(copy_checkpoint):
    directory = copy_checkpoint("bert")
    config = transformers.XLNetConfig(
        vocab_size=200, d_model=16, n_layer=1, n_head=2, d_inner=16, initializer_range=0.5
    )
    transformers.XLNetForSequenceClassification(config).save_pretrained(directory)
    rows = [["film " * 1100 + "good"]]
    assert np.allclose(
        compute_outputs(load_pytorch_victim(directory), rows), tiny.compute_torch_logits(directory, rows), atol=1e-4
    )
    [result] = bsa.attack(f"transformers:{directory}", TEXTS[0], **OPTIONS, head="single-label", max_queries=20)
    assert result.passes > 0


@pytest.mark.parametrize("tokenizer_class", ["BertweetTokenizer", "PhobertTokenizer"])
def test_python_tokenizer_is_downloaded_and_runs_through_pytorch(
    copy_checkpoint, tmp_path, monkeypatch, tokenizer_class
):
    repository = copy_checkpoint("roberta")
    (repository / "tokenizer.json").unlink()
    (repository / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    (repository / "vocab.txt").write_text("".join(f"{letter}@@ 1\n{letter} 1\n" for letter in "abcdefghilmnorstw"))
    (repository / "bpe.codes").write_text("t h 1\n")

    def download_snapshot(_, allow_patterns, **__):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        for path in huggingface_hub.utils.filter_repo_objects(
            repository.iterdir(), allow_patterns=allow_patterns, key=lambda path: path.name
        ):
            shutil.copy(path, tmp_path / "snapshot")
        return tmp_path / "snapshot"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    with pytest.raises(bsa.InputError, match=f"{tokenizer_class}.*model='transformers:owner/name'"):
        bsa.load_classifier("owner/name")
    [result] = bsa.attack("transformers:owner/name", TEXTS[0], **OPTIONS, head="single-label", max_queries=20)
    expected = scipy.special.softmax(tiny.compute_torch_logits(repository, ROWS[:1])[0])
    assert result.original_probabilities == pytest.approx(expected, abs=1e-4)


def convert_to_flax(directory, is_sharded):
    """Replace the weights in `directory` with the files that the Flax classes of transformers 4 save."""
    model, tensors = tiny.load_torch_model(directory)[0], {}
    for name, value in model.named_parameters():
        module_name, _, suffix = name.rpartition(".")
        if suffix == "weight":
            module_type = type(model.get_submodule(module_name)).__name__
            suffix = {"Embedding": "embedding", "LayerNorm": "scale"}.get(module_type, "kernel")
        tensors[(*module_name.split("."), suffix)] = value.detach().numpy().T if suffix == "kernel" else value.detach()
    tensors = {key: np.asarray(value) for key, value in tensors.items()}
    (directory / "model.safetensors").unlink()
    if not is_sharded:
        (directory / "flax_model.msgpack").write_bytes(serialization.to_bytes(traverse_util.unflatten_dict(tensors)))
        return
    weight_map = {"/".join(key): f"flax_model-{index % 2}.msgpack" for index, key in enumerate(tensors)}
    (directory / "flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for file_name in set(weight_map.values()):
        shard = {key: value for key, value in tensors.items() if weight_map["/".join(key)] == file_name}
        (directory / file_name).write_bytes(serialization.to_bytes(traverse_util.unflatten_dict(shard)))


@pytest.mark.parametrize(("kind", "is_sharded"), [("gpt2", False), ("bert", True), ("roberta", False)])
def test_flax_weights_equal_their_safetensors_source(checkpoint_factory, copy_checkpoint, kind, is_sharded):
    convert_to_flax(directory := copy_checkpoint(kind), is_sharded)
    np.testing.assert_equal(
        *(
            {name: np.asarray(value) for name, value in bsa.load_classifier(path).params.items()}
            for path in (directory, checkpoint_factory(kind))
        )
    )
    with pytest.raises(bsa.InputError, match="only Flax weights"):
        load_pytorch_victim(directory)
    next(directory.glob("*.msgpack")).write_bytes(b"corrupt")
    with pytest.raises(bsa.InputError, match="cannot read the weights"):
        bsa.load_classifier(directory)


def test_flax_weights_are_downloaded_unless_there_are_pytorch_weights(copy_checkpoint, tmp_path, monkeypatch):
    convert_to_flax(repository := copy_checkpoint("bert"), is_sharded=False)

    def download_snapshot(_, allow_patterns, **__):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        for path in (path for pattern in allow_patterns for path in repository.glob(pattern)):
            shutil.copy(path, tmp_path / "snapshot")
        return tmp_path / "snapshot"

    file_names = ["config.json", "flax_model.msgpack", "pytorch_model.bin"]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: file_names)
    with pytest.raises(bsa.InputError, match="model='transformers:owner/name'"):
        bsa.load_classifier("owner/name")
    file_names.pop()
    assert len(bsa.load_classifier("owner/name").class_names) == 4


LONG_MODEL = {"max_position_embeddings": 8192, "num_hidden_layers": 1, "num_labels": 2}
LONG_TEXT = "The plot was fine. " * 230 + "The ending was awful."


@pytest.mark.parametrize("prefix", ["", "transformers:"])
def test_long_text_is_read_to_the_models_own_limit(shallow_factory, tmp_path, prefix):
    directory = shallow_factory("bert", **LONG_MODEL)
    whole, truncated = (
        scipy.special.softmax(tiny.compute_torch_logits(directory, [[LONG_TEXT]], **options)[0])
        for options in ({}, {"truncation": True, "max_length": 1024})
    )
    assert not np.allclose(whole, truncated, atol=1e-3)
    options = OPTIONS | {"max_queries": 3, "head": "single-label", "precision": "float32"}
    [result] = bsa.attack(f"{prefix}{directory}", LONG_TEXT, **options)
    assert (result.truncated, result.original_probabilities) == (False, pytest.approx(whole, abs=1e-4))
    # Earlier releases saved 1,024 as the default length. Such a run resumes with it.
    bsa.attack(f"{prefix}{directory}", [LONG_TEXT] * 2, **options, max_length=1024, out=tmp_path, shard="0/2")
    for result in bsa.attack(f"{prefix}{directory}", [LONG_TEXT] * 2, **options, out=tmp_path):
        assert (result.truncated, result.original_probabilities) == (True, pytest.approx(truncated, abs=1e-4))


def test_very_long_row_needs_an_explicit_length(shallow_factory):
    with pytest.raises(bsa.InputError, match=r"row 1 is over 4096 tokens.*set max_length.*up to 8192"):
        bsa.iter_attack(shallow_factory("bert", **LONG_MODEL), [TEXTS[0], LONG_TEXT * 4], **OPTIONS)


def test_training_keeps_the_models_length_limit(shallow_factory, tmp_path):
    bsa.train(shallow_factory("bert", **LONG_MODEL), tiny.make_reviews(8), tmp_path, epochs=1, holdout=0)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).model_max_length == 8192


def test_replay_with_sharded_weights_reproduces_the_run(trained, tmp_path):
    success_count = len(get_successes(bsa.attack(trained, TEXTS[:4], **OPTIONS, out=tmp_path), 1))
    script = (
        f"import bsa_jax; summary = bsa_jax.replay({str(tmp_path)!r}, {str(trained)!r}, shard_weights=2); "
        "print(summary['same_weights'], summary['still_flipping'])"
    )
    assert run_script(script, device_count=2).split() == ["True", str(success_count)]
