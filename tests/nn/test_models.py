"""Parity of every architecture with PyTorch, and errors on loading a model."""

import json
import shutil

import jax
import numpy as np
import pytest
import tiny
import torch

import bsa_jax as bsa
from bsa_jax.nn.checkpoint import Checkpoint
from bsa_jax.settings.model import ModelSettings
from bsa_jax.victims.differentiable import DifferentiableVictim
from bsa_jax.victims.pretrained import initialize_classifier

ROWS = [
    ["The film was good."],
    ["I saw it in Paris and the plot is dull today.", "The music was awful."],
    ["Ça coûte très cher"],
    [" ".join(row["text"] for row in tiny.make_reviews(14))],
]


def assert_close(actual, expected, tolerance=2e-4):
    assert np.linalg.norm(np.asarray(actual) - expected) <= tolerance * np.linalg.norm(expected) > 0


def assert_matches_pytorch(directory):
    """Compare with PyTorch: logits of packed text, then logits and input gradients of padded embeddings."""
    model = bsa.load_classifier(directory)
    flip_label = model.class_names[0] if model.head == "multi-label" else None
    victim = DifferentiableVictim(model, ModelSettings(precision="float32", flip_label=flip_label))
    sentences = victim.codec.encode(ROWS)
    expected = tiny.compute_torch_logits(directory, ROWS)
    assert_close(victim.compute_raw_outputs(sentences), expected)

    length = max(len(sentence.ids) for sentence in sentences) + 3
    ids, types = (
        np.stack([np.pad(getattr(sentence, name), (0, length - len(sentence.ids))) for sentence in sentences])
        for name in ("ids", "types")
    )
    mask = np.arange(length)[None] < np.array([len(sentence.ids) for sentence in sentences])[:, None]
    embeddings = np.asarray(model.embedding_table(model.params))[ids]

    def sum_first_logits(embeddings, params):
        logits = model.logits(params, embeddings, mask, types)
        return logits[:, 0].sum(), logits

    with jax.default_matmul_precision("highest"):
        gradients, logits = jax.jit(jax.grad(sum_first_logits, has_aux=True))(embeddings, model.params)
    assert_close(logits, expected)
    assert not np.asarray(gradients)[~mask].any()

    reference, _ = tiny.load_torch_model(directory)
    embedding_scale = getattr(reference.get_input_embeddings(), "scalar_embed_scale", 1)  # Gemma scales in the lookup.
    for row, sentence in enumerate(sentences):
        input_embeddings = torch.tensor(embeddings[row, mask[row]][None], requires_grad=True)
        extra_inputs = {"token_type_ids": torch.tensor(sentence.types[None]).long()} if sentence.types.any() else {}
        output = reference(
            inputs_embeds=input_embeddings * embedding_scale,
            attention_mask=torch.ones(input_embeddings.shape[:2], dtype=torch.long),
            **extra_inputs,
        )
        assert_close(
            gradients[row, mask[row]], torch.autograd.grad(output.logits[0, 0], input_embeddings)[0][0].numpy(), 1e-3
        )


@pytest.mark.parametrize("model_type", tiny.KINDS)
def test_tiny_model_matches_pytorch(checkpoint_factory, model_type):
    assert_matches_pytorch(checkpoint_factory(model_type))


@pytest.mark.parametrize(
    ("overrides", "is_shared"),
    [
        ({"id2label": dict(enumerate("abcd")), "initializer_range": 0.5}, True),
        ({"num_labels": 2}, False),
        ({"layer_norm_eps": 0.1}, False),
    ],
)
def test_models_share_compiled_code_if_only_their_metadata_differs(checkpoint_factory, overrides, is_shared):
    model, other = (bsa.load_classifier(checkpoint_factory("bert", **options)) for options in ({}, overrides))
    assert (bsa.Program.of(model) == bsa.Program.of(other)) == is_shared
    assert (model.class_names[0], other.class_names[0]) == ("LABEL_0", "a" if is_shared else "LABEL_0")


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40}),
        ("modernbert", {"classifier_pooling": "cls", "norm_bias": True}),
        ("llama", {"dtype": torch.bfloat16, "shard": "20KB"}),
        ("bert", {"dtype": torch.float16, "shard": "20KB"}),
    ],
)
def test_variants_and_sharded_half_precision_match_pytorch(checkpoint_factory, model_type, overrides):
    assert_matches_pytorch(checkpoint_factory(model_type, **overrides))


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "unitary/toxic-bert",
        "cross-encoder/nli-MiniLM2-L6-H768",
        "cross-encoder/nli-deberta-v3-xsmall",
    ],
)
def test_real_classifier_matches_pytorch(downloads, name):
    assert_matches_pytorch(name)


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "FacebookAI/xlm-roberta-base",
        "answerdotai/ModernBERT-base",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_real_body_with_a_new_head_matches_pytorch(downloads, name, tmp_path):
    initialize_classifier(Checkpoint(name), ["a", "b", "c"], [], 512, seed=0).save(tmp_path)
    assert_matches_pytorch(tmp_path)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("model_type", ["gpt2", "deberta-v2"])
def test_bfloat16_gradients_approximate_float32(checkpoint_factory, model_type):
    model = bsa.load_classifier(checkpoint_factory(model_type, initializer_range=0.1))
    sentence = bsa.Sentences.single(model, np.arange(5, 21), np.ones(16), label=0)
    input_embeddings = model.embedding_table(model.params)[sentence.ids]
    compute_gradient = jax.jit(jax.grad(bsa.objective, 2, has_aux=True), static_argnums=0)
    victims = DifferentiableVictim(model), DifferentiableVictim(model, ModelSettings(precision="bfloat16"))
    float32_gradient, bfloat16_gradient = (
        compute_gradient(victim.search, victim.search_params, input_embeddings, sentence, 0.0)[0] for victim in victims
    )
    assert bfloat16_gradient.dtype == np.float32
    assert not np.array_equal(bfloat16_gradient, float32_gradient)
    assert_close(bfloat16_gradient, np.asarray(float32_gradient), 0.05)


@pytest.mark.parametrize("model_type", ["gpt2", "bert"])
def test_base_model_is_rejected(checkpoint_factory, model_type):
    with pytest.raises(bsa.InputError, match="no trained classification head"):
        bsa.load_classifier(checkpoint_factory(model_type, base=True))


def make_config_editor(**overrides):
    """Return a function that applies `overrides` to the config.json in a directory."""

    def edit(directory):
        (directory / "config.json").write_text(
            json.dumps(json.loads((directory / "config.json").read_text()) | overrides)
        )

    return edit


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda directory: (directory / "model.safetensors").rename(directory / "pytorch_model.bin"),
            "pickled.*model='transformers:",
        ),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"cut"), "cannot read the weights"),
        (lambda directory: (directory / "config.json").unlink(), "no config.json"),
        (lambda directory: (directory / "config.json").write_text("{"), "not a model configuration"),
        (lambda directory: [path.unlink() for path in directory.glob("tokenizer*")], "tokenizer"),
        (shutil.rmtree, "does not exist"),
        (make_config_editor(model_type="t5"), "'t5' is not built in.*model='transformers:"),
        (make_config_editor(architectures=["BertForTokenClassification"]), "no trained classification head"),
        (make_config_editor(position_embedding_type="relative_key"), "not supported"),
        (make_config_editor(problem_type="regression"), "regression model"),
        (make_config_editor(intermediate_size=7), "config.json implies"),
        (make_config_editor(num_hidden_layers=3), "lacks the tensor"),
    ],
)
def test_invalid_model_directory_raises_with_cause(checkpoint_factory, tmp_path, corrupt, message):
    directory = shutil.copytree(checkpoint_factory("bert"), tmp_path / "model")
    corrupt(directory)
    with pytest.raises(bsa.InputError, match=message):
        bsa.load_classifier(directory)
