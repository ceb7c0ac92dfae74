"""GBDA, compared with a PyTorch reference."""

import json
import math

import jax
import numpy as np
import optax
import pytest
import tiny
import torch
import transformers
from fakes import make_editable_state
from helpers import train_on_reviews

import bsa_jax as bsa
from bsa_jax.attacks.config import GbdaConfig
from bsa_jax.attacks.extensions import Extensions
from bsa_jax.attacks.gbda import relaxation
from bsa_jax.attacks.gbda.method import GbdaMethod
from bsa_jax.attacks.goals import make_goal
from bsa_jax.attacks.method import MethodContext
from bsa_jax.data.sources import load_table
from bsa_jax.victims.differentiable import DifferentiableVictim

KAPPA, BERTSCORE_WEIGHT = 4, 7
TEXTS = ["I saw it in Rome and the plot is dull today.", "The music was great.", "The film was fine today."]


@pytest.fixture(scope="module")
def gbda_options(paper_options, shallow_factory):
    """Options with a language model that is trained on the reviews. With a random one, GBDA picks invalid UTF-8."""
    checkpoint = shallow_factory("gpt2", causal=True, initializer_range=0.05)
    language_model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    optimizer = torch.optim.Adam(language_model.parameters(), 1e-2)
    for row in tiny.make_reviews(200):
        ids = torch.tensor([tiny.build_tokenizer("bpe").encode(row["text"]).ids])
        language_model(ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    language_model.save_pretrained(checkpoint)
    return paper_options | {
        "method": "gbda",
        "causal_model": str(checkpoint),
        "min_similarity": -1,
        "bertscore_weight": 1,
    }


def compute_torch_loss_terms(checkpoint, language_checkpoint, ids, idf, logits, noise, label, target):
    """Return each loss term's mean over the samples, and the gradient of the total loss with respect to `logits`."""
    classifier, language_model = (
        tiny.load_torch_model(checkpoint)[0],
        transformers.AutoModelForCausalLM.from_pretrained(language_checkpoint),
    )
    logits, vocabulary_size = torch.tensor(logits, requires_grad=True), logits.shape[1]
    samples = torch.softmax(logits + torch.tensor(noise), -1)
    one_hot_ids = torch.nn.functional.one_hot(ids, vocabulary_size).float().expand_as(samples)
    samples = torch.cat([one_hot_ids[:, :1], samples[:, 1:-1], one_hot_ids[:, -1:]], 1)
    class_logits = torch.cat(
        [
            classifier(inputs_embeds=(sample @ classifier.get_input_embeddings().weight[:vocabulary_size])[None]).logits
            for sample in samples
        ]
    )
    selected_class = label if target < 0 else target
    lead = (
        class_logits[:, selected_class]
        - class_logits[:, [index for index in range(4) if index != selected_class]].max(1).values
    )
    margin = ((lead if target < 0 else -lead) + KAPPA).clamp(min=0).mean()
    outputs = language_model(
        inputs_embeds=samples @ language_model.get_input_embeddings().weight[:vocabulary_size],
        output_hidden_states=True,
    )
    perplexity = -(samples[:, 1:] * outputs.logits[:, :-1].log_softmax(-1)[..., :vocabulary_size]).sum(-1).mean()
    original_states = language_model(ids[None], output_hidden_states=True).hidden_states[-1].detach()
    cosines = torch.cosine_similarity(original_states[:, 1:-1, None], outputs.hidden_states[-1][:, None, 1:-1], dim=-1)
    recall = (cosines.max(-1).values * (idf / idf.sum())[1:-1]).sum(-1).mean()
    (margin + perplexity - BERTSCORE_WEIGHT * recall).backward()
    return [margin.item(), perplexity.item(), recall.item()], logits.grad.numpy()


def make_gradient_recorder(_):
    """Return an optimizer that updates nothing, and whose state is the latest gradient."""
    return optax.GradientTransformation(lambda params: params * 0, lambda gradient, *_: (gradient * 0, gradient))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])  # Llama has untied input and output embeddings.
def test_losses_and_gradients_of_packed_rows_match_pytorch(checkpoint_factory, kind):
    checkpoint, language_checkpoint = (
        checkpoint_factory(kind),
        checkpoint_factory(kind, causal=True, num_hidden_layers=1),
    )
    victim = DifferentiableVictim(bsa.load_classifier(checkpoint))
    config = GbdaConfig(
        None, None, str(language_checkpoint), None, bertscore_weight=BERTSCORE_WEIGHT, kappa=KAPPA, seed=0
    )
    method = GbdaMethod(
        config,
        MethodContext(
            victim, None, [], load_table(TEXTS), Extensions(optimizer=make_gradient_recorder), {}, victim.policy
        ),
    )
    sentences = victim.codec.encode([[text] for text in TEXTS])
    rows = [
        make_editable_state(tokens, make_goal(index, [None, 3, None][index]), index)
        for index, tokens in enumerate(sentences)
    ]
    locations, arrays = method.build_batch(rows, [[0, 1], [2]], 2, 32)
    inputs, initial_logits, optimizer_state = relaxation.init(method.program, method.params, *arrays)
    assert (initial_logits.max(), initial_logits[0, 1].argmax(), np.count_nonzero(initial_logits[0, 1])) == (
        15,
        sentences[0].ids[1],
        1,
    )
    logits = np.asarray(0.3 * initial_logits) + np.random.default_rng(0).normal(size=initial_logits.shape).astype(
        np.float32
    )
    exp_noise = relaxation.sample_exp_gumbel(inputs.keys, np.arange(10), logits.shape[-1])
    noise = np.log(relaxation.sample_exp_gumbel(inputs.keys, np.arange(200), logits.shape[-1]))[
        :, arrays[0].layout.segments >= 0
    ]
    assert (noise.mean(), noise.std()) == pytest.approx((np.euler_gamma, math.pi / 6**0.5), abs=0.01)
    actual_terms = jax.jit(relaxation.compute_loss_terms, static_argnums=0)(
        method.program, method.params, inputs, logits, exp_noise
    )
    _, gradient = relaxation.step(method.program, 5, method.params, inputs, logits.copy(), optimizer_state, 0)
    for item, lane, slot, span in locations:
        ids = rows[item].tokens.ids
        idf = torch.tensor([math.log(4 / (1 + sum(token in other.ids for other in sentences))) for token in ids])
        arguments = torch.tensor(ids).long(), idf, logits[lane, span], np.log(exp_noise[:, lane, span])
        expected_terms, expected_gradient = compute_torch_loss_terms(
            checkpoint, language_checkpoint, *arguments, rows[item].goal.label, rows[item].goal.target
        )
        assert [term[lane, slot] / 10 for term in actual_terms] == pytest.approx(expected_terms, rel=1e-3)
        assert np.abs(gradient[lane, span] - expected_gradient).max() < 2e-3 * np.abs(expected_gradient).max()


def test_successes_flip_in_pytorch_and_depend_only_on_row_and_seed(checkpoint_factory, gbda_options, tmp_path):
    trained = train_on_reviews(checkpoint_factory, tmp_path / "model")  # With one layer, GBDA flips only 4 of the rows.
    model = bsa.load_classifier(trained)
    rows, options = tiny.make_reviews(6), gbda_options | {"precision": "float32", "protect_words": ["saw"]}
    options |= {"bertscore_weight": 100}  # The default, which suits GPT-2 small, holds this model at the original.
    results = bsa.attack(model, rows, out=tmp_path / "run", **options)
    successes = [result for result in results if result.adversarial]
    assert len(successes) >= 5
    logits = tiny.compute_torch_logits(trained, [[result.adversarial["text"]] for result in successes])
    assert logits.argmax(-1).tolist() == [1 - result.label for result in successes]
    for result in successes:
        before, after = result.original["text"], result.adversarial["text"]
        assert (result.steps, after[0], after[-1], "saw" in after) == (100, before[0], ".", "saw" in before)
    assert json.loads((tmp_path / "run/run.json").read_text())["identity"]["idf_data"] == "the attacked data"

    def run_attack(**overrides):
        return {
            result.row: result.adversarial for result in bsa.attack(model, rows, **options, max_steps=40, **overrides)
        }

    unsharded = run_attack()
    assert any(unsharded.values())
    assert run_attack(shard="0/2") | run_attack(shard="1/2") == unsharded != run_attack(seed=1)


def test_errors_name_the_invalid_option(shallow_factory, model, gbda_options):
    with pytest.raises(bsa.InputError, match=r"causal_model.*vocabulary.*use method='guided'"):
        bsa.attack(shallow_factory("bert"), TEXTS, **gbda_options)
    with pytest.raises(bsa.InputError, match=r"causal_model.*expected a causal language model.*model_type='bert'"):
        bsa.attack(model, TEXTS, **gbda_options | {"causal_model": str(shallow_factory("bert", masked=True))})
    with pytest.raises(bsa.InputError, match=r"idf_data.*does not exist"):
        bsa.attack(model, TEXTS, **gbda_options, idf_data="missing.csv")
