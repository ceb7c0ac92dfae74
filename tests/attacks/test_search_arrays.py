"""The array steps of the batched search, against the tokenizer and NumPy."""

import numpy as np
import pytest
from built_in_kinds import get_kind
from helpers import TEXTS
from hypothesis import given
from hypothesis import strategies as st

import bsa_jax as bsa
from bsa_jax import ragged
from bsa_jax.attacks.goals import Goal, Query
from bsa_jax.attacks.gradients import compute_query_gradients, compute_soft_margin_loss
from bsa_jax.attacks.search.option_table import OptionTable
from bsa_jax.attacks.search.ranking import GradientRanker
from bsa_jax.attacks.search.scoring import build_visible_text, encode_variants
from bsa_jax.attacks.search.slots import SearchInput, SlotTable, find_visible_groups
from bsa_jax.attacks.search.splicing import TokenSplicer
from bsa_jax.attacks.search.state import SearchState
from bsa_jax.attacks.state import AttackState, SearchBudget
from bsa_jax.data.examples import Example
from bsa_jax.victims.differentiable import DifferentiableVictim


def build_state(victim, texts, kind_names):
    """Return the search state of pairs whose second text is each of `texts`."""
    inputs = []
    for index, text in enumerate(texts):
        example = Example(index, {"first": "The plot.", "second": text})
        [tokens] = victim.encode([list(example.texts.values())])
        row = AttackState(example, "second", tokens, Goal(0), np.zeros(4), max_edits=4)
        groups = [group for name in kind_names for group in find_visible_groups(row, get_kind(name))]
        inputs.append(SearchInput(row, groups, text))
    slots = SlotTable(inputs, OptionTable(victim.word_ids))
    splicer = TokenSplicer(slots, [search.state.tokens for search in inputs], victim.max_length)
    return SearchState(victim, slots, splicer, [SearchBudget(search.state, 1) for search in inputs])


@pytest.mark.parametrize("architecture", ["bert", "roberta", "xlm-roberta"])
def test_spliced_ids_and_types_are_the_tokenizers(shallow_factory, architecture):
    victim = DifferentiableVictim(bsa.load_classifier(shallow_factory(architecture)))
    texts = [*TEXTS[:4], "A well-made story, but the (lovely) music isn't great.", "an awful  ending today !"]
    state = build_state(victim, texts, ["typo", "obfuscation", "filler", "synonym"])
    assert state.splicer.is_exact[:5].all()
    searches, generator = np.flatnonzero(state.splicer.is_exact).repeat(40), np.random.default_rng(0)
    options = [generator.choice(state.slots.get_options(search), 3) for search in searches[:, None]]
    rows, options = np.arange(len(searches)).repeat(3), np.concatenate(options)
    is_edit = ~state.is_excluded[options]
    edits = state.slots.build_edits(rows[is_edit], options[is_edit], len(searches))
    states = [state.slots.inputs[search].state for search in searches]
    expected = encode_variants(
        victim, states, map(build_visible_text, states, state.slots.get_changes(searches, edits))
    )
    spliced = state.splicer.splice(searches, edits)
    assert spliced.sizes.tolist() == [len(tokens.ids) for tokens in expected]
    assert spliced.ids.tolist() == [token for tokens in expected for token in tokens.ids]
    assert spliced.types.tolist() == [value for tokens in expected for value in tokens.types]


def test_estimates_are_those_of_a_plain_loop(shallow_factory):
    victim = DifferentiableVictim(bsa.load_classifier(shallow_factory("bert")))
    state, table = build_state(victim, TEXTS[:3], ["obfuscation"]), np.asarray(victim.table)
    slots, splicer, estimates = state.slots, state.splicer, {}
    state.set_estimates = lambda options, values: estimates.update(zip(options, values, strict=True))
    list(GradientRanker(victim, compute_soft_margin_loss).update_estimates(state, np.arange(3)))

    def embed_option(option):
        ids = splicer.pool[splicer.option_starts[option] :][: splicer.option_sizes[option]]
        return (table[ids] - table.mean(axis=0)).sum(axis=0) / np.sqrt(len(ids))

    def standardize(values):
        return (values - values.mean(axis=0)) / values.std(axis=0)

    for search, (row, *_) in enumerate(slots.inputs):
        [gradient] = compute_query_gradients(victim, compute_soft_margin_loss, [Query(row.tokens, row.goal)])
        options, parts = slots.get_options(np.array([search])), []
        for option, slot in zip(options, slots.option_slots[options], strict=True):
            word_gradient = gradient[slice(*splicer.slot_ranges[slot])]
            local = word_gradient.sum(axis=0) / np.sqrt(len(word_gradient))
            difference = embed_option(option) - embed_option(slots.slot_first_options[slot])
            parts.append([local @ difference, gradient.sum(axis=0) @ difference, np.linalg.norm(local)])
        expected = standardize(standardize(np.array(parts)).sum(axis=1))
        assert [estimates[option] for option in options] == pytest.approx(expected, abs=1e-3)


@given(
    st.lists(st.tuples(st.integers(0, 5), st.sampled_from([-np.inf, -1, 0, 0.5, 2, np.inf, np.nan])), max_size=20),
    st.integers(1, 3),
)
def test_select_best_is_a_stable_sort_of_each_segment(pairs, count):
    segments, values = np.reshape(pairs, (-1, 2)).T
    order = sorted(range(len(pairs)), key=lambda index: (1, 0) if np.isnan(values[index]) else (0, -values[index]))
    expected = [[index for index in order if segments[index] == segment][:count] for segment in range(6)]
    assert ragged.select_best(segments.astype(int), values, count).tolist() == np.concatenate(expected).tolist()
