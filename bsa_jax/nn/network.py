"""A pretrained network as pure functions of its parameters, which are keyed by Hugging Face tensor name.

A "lane" is one row of a packed batch, and a "slot" is the index of a sentence within its lane.
"""

import functools
import json
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from bsa_jax.nn.architectures import ARCHITECTURES
from bsa_jax.nn.architectures.base import Architecture, Config, require
from bsa_jax.nn.layers import Head, Key, split_key
from bsa_jax.nn.layout import Layout
from bsa_jax.nn.transformer import Transformer
from bsa_jax.nn.weights import Params, Weights

_METADATA_KEYS = (  # configuration keys that no layer reads
    *("transformers_version", "architectures", "dtype", "initializer_range", "problem_type", "label2id"),
    *("given_class_names", "text_fields", "hardened_on"),
)


@dataclass(frozen=True)
class Network:
    """An architecture and its configuration, without parameters.

    It is hashable and compares by value, so it can be a static `jax.jit` argument. See `intern_network`.
    """

    config_json: str

    @functools.cached_property
    def config(self) -> Config:
        return Config(**json.loads(self.config_json))

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.config.model_type]

    @property
    def causal(self) -> bool:
        return self.architecture.causal

    @property
    def table_name(self) -> str:
        """The tensor name of the word embedding table."""
        return f"{self.architecture.prefix}.{self.architecture.table_name}"

    def build_body(self, weights: Weights) -> Transformer:
        require(self.config, is_causal=self.causal, quantization_config=None)
        return self.architecture.build_body(self.config, weights / self.architecture.prefix)

    def build_classifier(self, weights: Weights) -> Head:
        return self.architecture.build_classifier(self.config, weights, len(self.config.id2label))

    def embedding_table(self, params: Params) -> jax.Array:
        """Return the word embedding table, [vocabulary_size, hidden_size]."""
        return params[self.table_name]

    def packed_logits(self, params: Params, embeddings: jax.Array, layout: Layout, key: Key = None) -> jax.Array:
        """Map word `embeddings` [lanes, length, hidden_size] to classifier logits [lanes, slots, outputs]."""
        weights, keys = Weights.from_params(params), split_key(key, 2)
        return self.build_classifier(weights)(self.build_body(weights).pool(embeddings, layout, keys[0]), keys[1])

    def compute_states(self, params: Params, ids: jax.Array, layout: Layout, pooled_only: bool = False) -> jax.Array:
        """Return the final hidden states of the token `ids` [lanes, length].

        Their shape is [lanes, length, hidden_size], or [lanes, slots, hidden_size] if `pooled_only`.
        """
        embeddings = self.embedding_table(params)[ids].astype(jnp.float32)
        return self.build_body(Weights.from_params(params))(embeddings, layout, pooled_only=pooled_only)

    def cast(self, params: Params, precision: str) -> Params:
        """Cast the transformer blocks' matrices, which dominate the run time, to `precision`.

        Embeddings, norms, biases and heads stay in float32. No matrix is widened: at full precision, each block
        converts its own bfloat16 weights while it runs.
        """
        if precision == "float32":
            return params
        return {
            name: value.astype(precision) if is_block_matrix(name, value) else value for name, value in params.items()
        }


@functools.cache
def intern_network(network: Network) -> Network:
    """Return one instance for all networks that compute the same function, so that they share compiled code.

    Its configuration has no metadata and no class names. Bound methods are equal only if their instance is the same.
    """
    config = {name: value for name, value in json.loads(network.config_json).items() if name not in _METADATA_KEYS}
    config["id2label"] = dict.fromkeys(range(len(config["id2label"])), "")
    return _get_network(json.dumps(config, sort_keys=True))


_get_network = functools.cache(Network)


def is_block_matrix(name: str, value: jax.Array | np.ndarray) -> bool:
    """Return whether the tensor is a matrix of a transformer block, whose `name` contains a layer index."""
    return value.ndim == 2 and any(part.isdigit() for part in name.split("."))
