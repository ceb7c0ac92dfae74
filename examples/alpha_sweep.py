"""Draw the paper's Figure 2 from one compiled program: `run_block_sparse`, vmapped over α.

Usage: python examples/alpha_sweep.py MODEL DATA.jsonl figure2.svg

DATA.jsonl has the keys "text" and "label". All its rows are attacked at once, for every α, so give a small file.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np

import bsa_jax as bsa

# These modules draw the charts and measure similarity. Unlike the names in `bsa`, they may change between releases.
from bsa_jax.report.charts import Axis, Chart, Line, render_svg
from bsa_jax.runtime.device_policy import DevicePolicy
from bsa_jax.text_metrics.similarity import compute_cosine, load_encoder

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def pad_texts(tokenizer, texts):
    """Return the token ids [rows, length] of `texts`, padded on the right, and their mask."""
    rows = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    length = max(map(len, rows))
    ids = np.array([row + [0] * (length - len(row)) for row in rows])
    return ids, np.array([[index < len(row) for index in range(length)] for row in rows])


def compute_metrics(model, encoder, texts, labels, ids, result):
    """Return the accuracy under one α's attack, and the mean similarity and token error rate of its verified flips."""
    flips = bsa.verify_flips(model, model.params, texts, labels, result, encoder=encoder)
    rows = [row for row, flip in enumerate(flips) if flip]
    similarities = [compute_cosine(*encoder.embed([texts[row], flips[row]])) for row in rows]
    error_rates = [np.mean((ids[row] != result.ids[row])[result.mask[row]]) for row in rows]
    accuracy = 1 - (len(rows) + result.skipped.sum()) / len(texts)
    return accuracy, *(np.mean(values) if values else None for values in (similarities, error_rates))


def main(model_name, texts, labels, output_path, alphas=(1, 2, 5, 10, 20), stage_steps=501, encoder_name=ENCODER):
    model, encoder = bsa.load_classifier(model_name), load_encoder(encoder_name, DevicePolicy.create())
    ids, mask = pad_texts(model.tokenizer, texts)

    def attack(params, alpha):
        return bsa.run_block_sparse(model, params, ids, mask, labels, 0.15, alpha, stage_steps)

    # Every array of `results` is [alphas, rows, ...].
    results = jax.device_get(jax.jit(jax.vmap(attack, (None, 0)))(model.params, np.array(alphas, np.float32)))
    metrics = {}
    for index, alpha in enumerate(alphas):
        result = jax.tree.map(lambda array, index=index: array[index], results)
        metrics[alpha] = compute_metrics(model, encoder, texts, labels, ids, result)
    charts = []
    for column, title in enumerate(["Accuracy under attack", "Similarity", "Token error rate"]):
        points = [(alpha, values[column]) for alpha, values in metrics.items() if values[column] is not None]
        charts.append(Chart(Axis("α", 0, max(alphas)), Axis(title, 0, 1), [Line("", points)]))
    Path(output_path).write_text(render_svg(charts), "utf-8")
    return metrics


if __name__ == "__main__":
    model_name, data_path, output_path = sys.argv[1:]
    records = [json.loads(line) for line in Path(data_path).read_text("utf-8").splitlines()]
    main(model_name, [record["text"] for record in records], [record["label"] for record in records], output_path)
