"""A causal language model as a classifier: the softmax of its next-token logits over the label words."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from bsa_jax.errors import InputError, format_option
from bsa_jax.nn.checkpoint import Checkpoint
from bsa_jax.nn.network import intern_network
from bsa_jax.nn.next_token import OUTPUT_ROWS, NextTokenLogits
from bsa_jax.nn.weights import Params
from bsa_jax.settings.prompt import PromptSettings
from bsa_jax.text.prompt_codec import PromptCodec
from bsa_jax.text.prompts import Prompt, parse_prompt, render_template
from bsa_jax.victims.built_in import BuiltInClassifier
from bsa_jax.victims.protocol import HeadKind
from bsa_jax.victims.scores import resolve_class_names

LANGUAGE_MODEL_SUFFIXES = ("ForCausalLM", "LMHeadModel")  # of transformers' class names


class UnusedPromptError(InputError):
    """A prompt was given for a model that takes none."""

    def __init__(self, name: object, description: str):
        options = f"{format_option('prompt_template')} and {format_option('chat')}"
        super().__init__(f"{options} are for a causal language model, and {name} is {description}")


def check_prompt_applies(name: object, class_names: Sequence[str], settings: PromptSettings) -> None:
    """Raise `InputError` unless `settings` has a prompt exactly if the transformers `class_names` need one."""
    is_language_model = any(class_name.endswith(LANGUAGE_MODEL_SUFFIXES) for class_name in class_names)
    if is_language_model and not settings.has_prompt:
        raise InputError(
            f"{name} is a causal language model; to classify with it, give {format_option('prompt_template')} "
            f"or {format_option('chat')}, and an answer for each class as {format_option('label_words')}"
        )
    if settings.has_prompt and class_names and not is_language_model:
        raise UnusedPromptError(name, f"a {class_names[0]}")


def resolve_label_names(settings: PromptSettings, head: str | None, class_names: Sequence[str]) -> list[str]:
    """Return `class_names`, or else the stripped label words of `settings`. `head` must be single-label or None."""
    if head not in (None, "single-label"):
        raise InputError(f"a prompted model chooses one label word, so it cannot have {format_option('head', head)}")
    label_names = [word.strip() for word in settings.label_words]
    return resolve_class_names(class_names or label_names, "single-label", len(label_names))


@dataclass(frozen=True, eq=False, repr=False)
class PromptedClassifier(BuiltInClassifier):
    """A `Classifier` from a causal language model. Its inputs come from `tokenize`, and not from `tokenizer` alone."""

    settings: PromptSettings
    prompt: Prompt
    prefix_ids: tuple[int, ...]
    class_names: Sequence[str]
    head: HeadKind = "single-label"

    @property
    def packed_logits(self) -> NextTokenLogits:
        return NextTokenLogits(intern_network(self.network), self.prefix_ids)

    @property
    def prompt_options(self) -> dict[str, Any]:
        return self.settings.prompt_options

    @property
    def config_fingerprint(self) -> str | None:
        """The hash of the checkpoint's configuration and of the rendered prompt."""
        parts = [self.checkpoint.config_fingerprint, self.prompt]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest() if parts[0] else None

    def with_output_labels(self, head: str | None, class_names: Sequence[str]) -> "PromptedClassifier":
        """Return a copy with `class_names`, if they are given."""
        names = resolve_label_names(self.settings, head, class_names or self.class_names)
        return dataclasses.replace(self, class_names=names)

    def prepare_params(self, params: Params) -> Params:
        """Return `params` with the keys and values of the prompt's start, which calls then do not compute."""
        return self.packed_logits.add_prefix_cache(params)

    def make_codec(self, max_length: int) -> PromptCodec:
        """Return the tokenizer that puts texts in the prompt, and cuts them to a total of `max_length` tokens."""
        return PromptCodec(self.tokenizer, self.prompt, max_length)

    def tokenize(self, texts: Sequence[str | Sequence[str]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return right-padded arrays [texts, length]: ids, a mask, and True where a token is not the prompt's."""
        encoded = self._encode(texts)
        sizes = np.array([len(tokens.ids) for tokens in encoded])
        mask = np.arange(sizes.max()) < sizes[:, None]
        ids, editable = np.zeros(mask.shape, np.int32), np.zeros_like(mask)
        ids[mask] = np.concatenate([tokens.ids for tokens in encoded])
        editable[mask] = np.concatenate([tokens.fields >= 0 for tokens in encoded])
        return ids, mask, editable


def load_prompted_classifier(
    checkpoint: Checkpoint, settings: PromptSettings, read_params: Callable[[None], Params]
) -> PromptedClassifier:
    """Load the language model `checkpoint` with the prompt of `settings`. `read_params(None)` reads its body."""
    network = checkpoint.network
    if not network.causal:
        raise UnusedPromptError(checkpoint.name, f"a {network.config.model_type} model")
    tokenizer = checkpoint.load_tokenizer() if settings.chat else None
    prompt = parse_prompt(settings, render_template(settings, tokenizer))
    codec = PromptCodec(checkpoint.tokenizer, prompt, checkpoint.max_length)
    label_ids = np.array(codec.find_label_ids(settings.label_words))
    params = read_params(None)
    if read_output_table := checkpoint.open_tensors().get("lm_head.weight"):
        params[OUTPUT_ROWS] = jax.device_put(np.asarray(read_output_table()[label_ids], np.float32))
    elif network.config.tie_word_embeddings:
        params[OUTPUT_ROWS] = network.embedding_table(params)[label_ids]
    else:
        raise InputError(f"{checkpoint.name} lacks the tensor lm_head.weight")
    class_names = resolve_label_names(settings, None, ())
    return PromptedClassifier(
        checkpoint, network, params, checkpoint.max_length, settings, prompt, codec.prefix_ids, class_names
    )
