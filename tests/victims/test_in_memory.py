"""A transformers pipeline or a `(model, tokenizer)` pair is attacked as it runs, and is left unchanged."""

import functools

import numpy as np
import peft
import pytest
import scipy.special
import tiny
import torch
import transformers
from fakes import FAST_OPTIONS
from helpers import TEXTS, get_successes

import bsa_jax as bsa
from bsa_jax.runtime.device_policy import DevicePolicy
from bsa_jax.settings.model import ModelSettings
from bsa_jax.victims.loading import VictimFactory

OPTIONS = FAST_OPTIONS | {"edits": "obfuscation", "precision": "float32"}
ROWS = [[text] for text in TEXTS[:3]]


@pytest.fixture
def pair(shallow_factory):
    return tiny.load_torch_model(shallow_factory("bert"))


def create_victim(model, **options):
    return VictimFactory(model, ModelSettings(**options)).create(DevicePolicy.create(), ROWS)


def assert_matches(model, tokenizer, has_gradients):
    victim = create_victim((model, tokenizer))
    outputs = np.array(victim.compute_raw_outputs(victim.encode(ROWS)))
    with torch.no_grad():
        expected = [model.eval()(**tokenizer(row, return_tensors="pt"))[0].reshape(-1).float() for row in ROWS]
    assert bool(victim.differentiable) == has_gradients
    assert np.allclose(outputs, torch.stack(expected).numpy(), atol=2e-4)


def test_pipeline_confirms_flips_by_its_own_label_names(pair, shallow_factory, tmp_path):
    model, tokenizer = pair
    model.config.id2label = dict(enumerate(["d", "c", "b", "a"]))
    pipeline = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer)
    successes = get_successes(bsa.attack(pipeline, TEXTS[:3], **OPTIONS, out=tmp_path), 1)
    for result, answer in zip(successes, pipeline([row.adversarial["text"] for row in successes]), strict=True):
        assert answer["label"] == result.adversarial_prediction_name != result.label_name
        assert answer["score"] == pytest.approx(max(result.adversarial_probabilities), abs=1e-4)
    assert bsa.replay(tmp_path, shallow_factory("bert"))["same_weights"]


def test_pipeline_sets_the_head_and_length(pair):
    options = {"function_to_apply": "sigmoid", "truncation": True, "max_length": 6}
    pipeline = transformers.pipeline("text-classification", model=pair[0], tokenizer=pair[1], **options)
    victim = create_victim(pipeline, flip_label="LABEL_2")
    assert (victim.head, victim.max_length, bool(victim.differentiable)) == ("multi-label", 6, True)
    expected = {answer["label"]: answer["score"] for answer in pipeline(TEXTS[0], top_k=None)}["LABEL_2"]
    [logits] = victim.classify([{"text": TEXTS[0]}])
    assert scipy.special.softmax(logits)[1] == pytest.approx(expected, abs=1e-4)


def test_weights_are_copied_and_training_mode_is_kept(pair):
    model, tokenizer = pair
    model.train().bert.embeddings.eval()
    modes = [layer.training for layer in model.modules()]
    victim = create_victim(pair)
    assert [layer.training for layer in model.modules()] == modes
    bias = np.array(victim.params["classifier.bias"])
    model.classifier.bias.data += 1
    assert np.array_equal(victim.params["classifier.bias"], bias)
    assert_matches(model, tokenizer, has_gradients=True)


class Renamed(transformers.BertForSequenceClassification):
    pass


class Negated(transformers.BertForSequenceClassification):
    def forward(self, **inputs):
        logits = super().forward(**inputs).logits
        return (logits if inputs["input_ids"].shape[1] > 14 else -logits,)  # A longer probe text cannot reveal it.


class PlainModule(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return self.model(**inputs).logits


def test_subclass_is_converted_unless_it_has_its_own_forward(pair, caplog):
    model, tokenizer = pair
    model.__class__ = Renamed
    assert_matches(model, tokenizer, has_gradients=True)
    assert_matches(PlainModule(model).train(), tokenizer, has_gradients=False)
    model.__class__ = Negated
    assert_matches(model.train(), tokenizer, has_gradients=False)
    assert "runs in PyTorch, without gradients: its Negated has a custom forward method" in caplog.text


@pytest.mark.parametrize(
    "modify",
    [
        lambda model: model.classifier.register_forward_hook(lambda _, __, output: output * 1.0001),
        lambda model: setattr(model.bert.pooler, "activation", torch.nn.ReLU()),
        lambda model: setattr(model, "classifier", torch.nn.Sequential(model.classifier, torch.nn.Tanh())),
    ],
)
def test_modified_model_runs_in_pytorch(pair, modify):
    modify(pair[0])
    assert_matches(*pair, has_gradients=False)


@pytest.mark.parametrize(
    ("config", "has_gradients"),
    [
        (peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False), True),
        (peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2), False),
    ],
)
def test_peft_adapter_is_merged_in_a_copy(pair, config, has_gradients):
    model = peft.get_peft_model(pair[0], config)
    names = list(model.state_dict())
    assert_matches(model, pair[1], has_gradients)
    assert list(model.state_dict()) == names


def test_bfloat16_model_is_converted(pair):
    victim = create_victim((pair[0].bfloat16(), pair[1]))
    assert np.array_equal(victim.params["classifier.bias"], pair[0].classifier.bias.detach().float().numpy())


def test_text_generation_pipeline_takes_a_prompt(shallow_factory):
    directory, prompt = shallow_factory("llama", causal=True), {"label_words": [" bad", " good"]}
    prompt |= {"prompt_template": "I saw the film: {text}\nIt was"}
    pipeline = transformers.pipeline("text-generation", model=str(directory))
    assert (
        create_victim(pipeline, **prompt).fingerprints["model_fingerprint"]
        == (create_victim(directory, **prompt).fingerprints["model_fingerprint"])
    )
    with pytest.raises(bsa.InputError, match="is a causal language model"):
        create_victim(pipeline)


def test_incomplete_objects_are_rejected(pair):
    model, tokenizer = pair
    for value, message in [
        (model, r"needs its tokenizer; give the pair \(model, tokenizer\)"),
        ((model, "bert"), "expected a transformers tokenizer after the model, got a str"),
        ((model.bert, tokenizer), "no trained classification head for whole texts: it is a BertModel"),
    ]:
        with pytest.raises(bsa.InputError, match=message):
            create_victim(value)


class ReversedPipeline(transformers.TextClassificationPipeline):
    def preprocess(self, inputs, **options):
        return super().preprocess(inputs[::-1], **options)


@pytest.mark.parametrize(
    "make_pipeline",
    [ReversedPipeline, functools.partial(transformers.TextClassificationPipeline, add_special_tokens=False)],
)
def test_customized_pipeline_is_called_as_it_is(pair, make_pipeline):
    pair[0].config.id2label = dict(enumerate(["d", "c", "b", "a"]))
    pipeline = make_pipeline(model=pair[0], tokenizer=pair[1])
    expected = {answer["label"]: answer["score"] for answer in pipeline(TEXTS[0], top_k=None)}
    pipeline.model.train()
    [output] = (victim := create_victim(pipeline)).predict([{"text": TEXTS[0]}])
    assert victim.class_names == ["d", "c", "b", "a"] and not victim.differentiable
    assert output.probabilities == pytest.approx([expected[name] for name in victim.class_names], abs=1e-5)


def test_regression_pipeline_has_raw_scores(shallow_factory):
    directory = shallow_factory("bert", num_labels=1, problem_type="regression")
    pipeline = transformers.pipeline("text-classification", model=str(directory))
    [answer] = pipeline(TEXTS[0])
    [output] = create_victim(pipeline, threshold=0.7).predict([{"text": TEXTS[0]}])
    assert output.prediction == (answer["score"] >= 0.7)
    assert [*output.scores.values()] == pytest.approx([answer["score"]], abs=1e-4)
