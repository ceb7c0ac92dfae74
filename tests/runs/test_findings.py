"""Findings, on models with a known injected weakness."""

import json

import pytest
from fakes import CLASSES, FAST_OPTIONS, TOPICS, Parity, make_numbered_row

import bsa_jax as bsa
from bsa_jax.findings import discovery

# With both word edits and phrases, the thorough search of a robust row takes several times as many queries.
PHRASE_OPTIONS = FAST_OPTIONS | {"edits": ["style", "filler"]}
ROWS = [make_numbered_row(100 + number, number % 2, TOPICS[number // 2 % len(TOPICS)]) for number in range(60)]


class TriggerPhraseModel(Parity):
    """A model that predicts positive for any text with the trigger phrase."""

    def _predict(self, text):
        return 1 if "to be honest" in text.lower() else super()._predict(text)


UPPERCASE_SENSITIVE = Parity(lambda text, _: text.isupper())
TYPO_SENSITIVE = Parity(
    lambda text, _: text.split()[1][0] + text.split()[1][-1] == "mc" and "music" not in text.lower()
)


@pytest.mark.parametrize(
    ("model", "edits", "description"),
    [
        (UPPERCASE_SENSITIVE, FAST_OPTIONS["edits"], "Upper case flips 60 of 60 rows"),
        (
            TriggerPhraseModel(),
            ["style", "filler", "typo"],
            "Adding 'to be honest' turns 30 of 30 negative rows into positive",
        ),
        (TYPO_SENSITIVE, ["style", "filler", "typo"], "A typo in 'music' flips 10 of 10 rows that have it"),
    ],
)
def test_injected_weakness_is_top_finding(model, edits, description):
    top = bsa.attack(model, ROWS, **FAST_OPTIONS | {"edits": edits}).summary["findings"][0]
    assert (top["description"], top["held_out"], top["interval"][1]) == (description, True, 1)
    for example in top["examples"]:
        before, after = model.scores([example["original"]["text"], example["adversarial"]["text"]])
        assert before == after[::-1]


def test_robust_model_has_no_findings():
    assert bsa.attack(Parity(), ROWS[:20], **FAST_OPTIONS).summary["findings"] == []


def test_finding_denominator_includes_unflipped_rows():
    model = Parity(lambda text, _: text.isupper() and "PLOT" in text)
    [finding] = bsa.attack(model, ROWS, **PHRASE_OPTIONS).summary["findings"]
    assert (finding["flipped"], finding["tried"], finding["held_out"]) == (10, 60, True)
    assert finding["rows"] == [number for number, row in enumerate(ROWS) if "plot" in row["text"]]


def test_finding_is_not_held_out_with_too_few_rows():
    [finding] = bsa.attack(UPPERCASE_SENSITIVE, ROWS[:3], **FAST_OPTIONS).summary["findings"]
    assert (finding["flipped"], finding["tried"], finding["held_out"]) == (3, 3, False)


def test_discovery_respects_protected_words_and_adds_few_queries():
    queried_texts = []

    def score_texts(texts):
        queried_texts.extend(texts)
        return Parity(lambda text, _: "FINE" in text).scores(texts)

    run = bsa.iter_attack(score_texts, ROWS, protect_words="plot", class_names=CLASSES, **FAST_OPTIONS)
    search_query_count = max(len(queried_texts) for _ in run)
    assert len(queried_texts) - search_query_count < 0.1 * search_query_count
    assert all("PLOT" not in text for text in queried_texts)
    assert run.summary["findings"][0]["flipped"] == 60


def test_sharded_and_resumed_runs_have_same_findings(tmp_path, monkeypatch):
    rows = ROWS[:24]
    expected_findings = bsa.attack(TriggerPhraseModel(), rows, **PHRASE_OPTIONS).summary["findings"]
    assert expected_findings[0]["held_out"]
    for shard in ("1/2", "0/2"):
        bsa.attack(TriggerPhraseModel(), rows, out=tmp_path / "shards", shard=shard, **PHRASE_OPTIONS)
    assert json.loads((tmp_path / "shards/summary.json").read_text())["findings"] == expected_findings

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(discovery._Discovery, "run", lambda *_: 1 / 0)
        bsa.attack(TriggerPhraseModel(), rows, out=tmp_path / "resumed", **PHRASE_OPTIONS)
    assert bsa.merge(tmp_path / "resumed")["findings"] is None
    assert (
        bsa.attack(TriggerPhraseModel(), rows, out=tmp_path / "resumed", **PHRASE_OPTIONS).summary["findings"]
        == expected_findings
    )
    assert (
        bsa.merge(tmp_path / "resumed")["findings"]
        == bsa.load_run(tmp_path / "resumed").summary["findings"]
        == expected_findings
    )


def test_gate_counts_rows_flipped_only_by_findings(tmp_path, monkeypatch):
    monkeypatch.setattr("bsa_jax.attacks.search.schedule.MAX_THOROUGH_CHARACTERS", 0)  # so that the search can miss

    class HiddenTriggerModel(Parity):
        """A model that one word flips in every row. In rows about the plot, thousands of candidates hide that word."""

        def scores(self, texts):
            return [self._score_text(text) for text in texts]

        def _score_text(self, text):
            [[negative, positive]] = super().scores([text])
            return [positive, negative] if "last" in text and "part" in text else [negative, positive]

    class Rewording:
        name, rules = "rewording", ()

        def candidates(self, text):
            start, distractor_count = text.index("fine"), 5000 if "plot" in text else 0
            yield from (
                bsa.Replacement(start, start + 4, word)
                for word in ["last", *(f"w{n}x" for n in range(distractor_count))]
            )

    results = bsa.attack(HiddenTriggerModel(), ROWS, out=tmp_path, **FAST_OPTIONS | {"edits": [Rewording()]})
    failed_count, missed_count = results.summary["failed"], results.summary["flipped_only_by_findings"]
    assert 0 < missed_count <= failed_count <= 10
    summary = bsa.gate(tmp_path, 0.01)
    assert sum(metrics["held"] for metrics in summary["classes"].values()) == failed_count - missed_count


def test_terminal_and_notebook_show_findings_and_misclassifications(capsys):
    from bsa_jax.cli.display import show_summary

    misclassified_row = make_numbered_row(500, 0) | {"label": 1}
    results = bsa.attack(UPPERCASE_SENSITIVE, [*ROWS[:20], misclassified_row], **FAST_OPTIONS)
    show_summary(results.summary, "run")
    for output in (capsys.readouterr().out, results._repr_html_()):
        assert "Upper case flips 20 of 20 rows (95% interval 84% to 100%)" in output
        assert "Normalize letter case" in output
        assert "Row 20 is labeled positive, but the model predicts negative" in output
