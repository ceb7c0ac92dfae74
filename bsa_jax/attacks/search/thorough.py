"""The parts of the thorough search that need no slope: editing every slot at once, and scoring every single edit."""

import functools
import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from bsa_jax.attacks.scheduler import Coroutine
from bsa_jax.attacks.search.flips import verify_flips
from bsa_jax.attacks.search.greedy import GreedySearch
from bsa_jax.attacks.search.rules import has_whole_text_conflict
from bsa_jax.attacks.search.slots import SlotTable
from bsa_jax.attacks.verifier import Verifier
from bsa_jax.edits.candidates import Form, extract_phrase, has_conflict
from bsa_jax.ragged import get_starts, select_best

RANDOM_DRAW_COUNT = 8
MAX_DRAW_COUNT = 128  # random ones and those of a transformation
DRAWS_PER_WHOLE_TEXT_EDIT, DRAWS_PER_PHRASE = 4, 2
MAX_PAIRED_DRAW_COUNT = 1024
FIRST_DRAWS_PER_STEP = 8  # Each later step scores as many draws as all before it.
MAX_PRUNED_FLIPS = 8  # of one search, before it gives up on reaching the cap
FIRST_WIDTH, MAX_WIDTH = 32, 2048  # of the steps that score single edits
_TRANSFORMATION_CACHE_SIZE = 50_000


def saturate_slots(greedy: GreedySearch, verifier: Verifier, searches: np.ndarray) -> Coroutine[None]:
    """Edit all slots of `searches` at once, and prune each flip down to the cap.

    This finds flips that need several edits of which none moves the score alone, as with a word list. Besides random
    draws, there is one draw for each transformation, since a defense that misses it in one word misses it in all.
    With several kinds, each phrase and each whole-text edit is also drawn together with an edit of every word.
    """
    state, slots = greedy.state, greedy.state.slots
    searches = state.scorer.start_step(searches)
    draws = {
        search: itertools.chain(
            draw_saturations(slots, state.is_excluded, search),
            itertools.islice(_draw_pairings(slots, state.is_excluded, search), MAX_PAIRED_DRAW_COUNT),
        )
        for search in searches.tolist()
    }
    pruned_counts = np.zeros(len(state.edits), int)
    for step in itertools.count():
        draw_count = FIRST_DRAWS_PER_STEP << max(0, step - 1)
        searches = searches[state.is_active[searches] & (pruned_counts[searches] < MAX_PRUNED_FLIPS)]
        step_draws = [list(itertools.islice(draws[search], draw_count)) for search in searches.tolist()]
        if not (options := [draw for search_draws in step_draws for draw in search_draws]):
            return
        owners = searches.repeat([len(search_draws) for search_draws in step_draws])
        rows = np.arange(len(options)).repeat([len(draw) for draw in options])
        edits = slots.build_edits(rows, np.concatenate(options), len(options))
        margins = (yield from state.score(owners, edits))[:, 0]
        while len(flips := np.flatnonzero((margins > 0) & state.is_active[owners])):
            best = flips[select_best(owners[flips], margins[flips])]
            margins[best] = yield from verify_flips(state, verifier, owners[best], edits[best], margins[best])
            pruned_counts[owners[best]] += 1
            margins[pruned_counts[owners] >= MAX_PRUNED_FLIPS] = 0


def score_single_edits(greedy: GreedySearch, searches: np.ndarray) -> Coroutine[None]:
    """Score every option of `searches` alone, most promising first, until one is a verified flip."""
    greedy.state.restart(searches)
    width = FIRST_WIDTH
    while len(searches):
        searches = yield from greedy.take_step(searches, np.full(len(greedy.state.edits), width), moves=False)
        width = min(2 * width, MAX_WIDTH)


def draw_saturations(slots: SlotTable, is_excluded: np.ndarray, search: int) -> Iterator[np.ndarray]:
    """Yield sets of options of `search` that edit as many of its slots as possible."""
    random, options = np.random.default_rng(0), slots.get_options(np.array([search]))
    options = options[~is_excluded[options]]
    is_local = ~slots.is_whole_text[slots.option_slots[options]]
    options = options[is_local] if (has_local_options := is_local.any()) else options
    words, first_option = slots.slot_words[slots.option_slots[options]], slots.first_options[search]
    for preferred in itertools.islice(_iter_preferred_options(slots, search), MAX_DRAW_COUNT if len(options) else 0):
        is_preferred = np.zeros(slots.option_counts[search], bool)
        is_preferred[np.array(preferred, int) - first_option] = True
        priorities = random.random(len(options)) + is_preferred[options - first_option]
        if has_local_options:
            yield options[select_best(words - words[0], priorities)]
        else:
            yield _drop_conflicts(slots, options[np.argsort(priorities)])


def _iter_preferred_options(slots: SlotTable, search: int) -> Iterator[list[int]]:
    """Yield no option for each random draw, and then the options of each transformation, the most common first."""
    yield from itertools.repeat([], RANDOM_DRAW_COUNT)
    options_by_transformation: dict[tuple, list[int]] = defaultdict(list)
    first_slot = int(get_starts(slots.slot_counts)[search])
    for slot in range(first_slot, first_slot + slots.slot_counts[search]):
        if (group := slots.groups[slot]).first.form is Form.WORD and not slots.has_dynamic_options:
            start, end, _ = group.first.replacements[0]
            indexes_by_transformation = _group_transformations(slots.inputs[search].text[start:end], group.options)
            first, size = slots.slot_first_options[slot], slots.slot_sizes[slot]
            option_by_index = dict(
                zip(slots.option_indexes[first : first + size].tolist(), range(first, first + size), strict=True)
            )
            for transformation, indexes in indexes_by_transformation.items():
                options_by_transformation[transformation] += filter(None, map(option_by_index.get, indexes))
    yield from sorted(options_by_transformation.values(), key=len, reverse=True)


def _draw_pairings(slots: SlotTable, is_excluded: np.ndarray, search: int) -> Iterator[np.ndarray]:
    """Yield each whole-text edit and distinct phrase of `search`, with a random option of each word that it leaves."""
    random, options = np.random.default_rng(0), slots.get_options(np.array([search]))
    options = options[~is_excluded[options]]
    is_word = slots.slot_forms[slots.option_slots[options]] == Form.WORD
    if not len(word_options := options[is_word]):
        return
    word_slots, word_slot_indexes = np.unique(slots.option_slots[word_options], return_inverse=True)
    claim_starts, claim_ends = slots.slot_claims[word_slots].T
    seen_phrases = set()
    # A phrase at the end of the text conflicts with the fewest words, so later slots come first.
    for option in sorted(options[~is_word].tolist(), key=lambda option: (not _is_whole_text(slots, option), -option)):
        slot = slots.option_slots[option]
        candidate = slots.groups[slot].get_candidate(slots.option_indexes[option])
        if candidate.form.is_whole_text:
            is_free = np.array([not has_conflict(candidate, slots.groups[other].first) for other in word_slots])
            draw_count = DRAWS_PER_WHOLE_TEXT_EDIT
        else:
            is_free = (claim_ends <= slots.slot_claims[slot, 0]) | (claim_starts >= slots.slot_claims[slot, 1])
            phrase = extract_phrase(candidate.replacements[0]).casefold()
            draw_count = 0 if phrase in seen_phrases else DRAWS_PER_PHRASE
            seen_phrases.add(phrase)
        for _ in range(draw_count if is_free.any() else 0):
            free_options = word_options[is_free[word_slot_indexes]]
            words = slots.slot_words[slots.option_slots[free_options]]
            yield np.append(free_options[select_best(words - words[0], random.random(len(words)))], option)


def _is_whole_text(slots: SlotTable, option: int) -> bool:
    return bool(slots.is_whole_text[slots.option_slots[option]])


def _drop_conflicts(slots: SlotTable, options: np.ndarray) -> np.ndarray:
    """Keep each of the whole-text `options` that does not conflict with an earlier one."""
    kept: list[int] = []
    for option in options.tolist():
        if not has_whole_text_conflict(tuple(slots.groups[slot].first for slot in slots.option_slots[[*kept, option]])):
            kept.append(option)
    return np.array(kept)


@functools.lru_cache(_TRANSFORMATION_CACHE_SIZE)
def _group_transformations(word: str, options: tuple[str, ...]) -> dict[tuple, list[int]]:
    """Group the indexes of `options` by how they differ from `word`, both exactly and by class of character."""
    groups: dict[tuple, list[int]] = defaultdict(list)
    character_counts = Counter(word)
    for index, option in enumerate(options):
        added = sorted(set(option) - set(word))
        classes = tuple((unicodedata.category(c), unicodedata.name(c, "?").split()[0]) for c in added)
        removed_count = (character_counts - Counter(option)).total()  # separates transposition from substitution
        has_new_repeat = _count_repeats(option) > _count_repeats(word) and not removed_count
        groups[len(option) - len(word), classes, removed_count, has_new_repeat].append(index)
        if special_characters := tuple(character for character in added if not "a" <= character.lower() <= "z"):
            groups[len(option) - len(word), special_characters].append(index)
    return groups


def _count_repeats(word: str) -> int:
    return sum(first == second for first, second in itertools.pairwise(word))
