"""The HTML report in a real browser."""

import dataclasses
import re
import shutil
from pathlib import Path

import pytest
from fakes import FAST_OPTIONS, Parity, make_numbered_row
from saved_runs import CLASSES, INJECTION_TEXT, RESULTS, make_outcome, make_result, write_outcomes, write_run

import bsa_jax as bsa
from bsa_jax.findings.finding import Finding, Flip


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "first", RESULTS)


@pytest.fixture(scope="module")
def shared_page():
    """One offline tab, since each new one starts a renderer process."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("install chromium to test the report's page")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        yield browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"]).new_page()


@pytest.fixture
def open_page(shared_page):
    """A function that opens a file. A dialog, error, console message or subresource request fails the test."""
    events = []
    listeners = dict.fromkeys(["dialog", "pageerror", "console"], lambda details: events.append(details))
    listeners["request"] = lambda request: request.is_navigation_request() or events.append(request.url)
    for event, listener in listeners.items():
        shared_page.on(event, listener)
    shared_page.set_viewport_size({"width": 1280, "height": 720})
    yield lambda path: shared_page.goto(f"file://{path}") and shared_page
    for event, listener in listeners.items():
        shared_page.remove_listener(event, listener)
    assert not events


def click(page, selector):
    """Click the first match of `selector`, without waiting for the animation frames that a real click needs."""
    page.locator(selector).first.dispatch_event("click")


def get_texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def read_curves(page):
    """Return each line of the charts, as {x: y} in fractions of the axes."""
    lines = (line.get_attribute("points").split() for line in page.locator("polyline").all())
    points = ([map(float, point.split(",")) for point in line] for line in lines)
    return [{round((x - 56) / 308, 3): round((206 - y) / 194, 2) for x, y in line} for line in points]


def test_page_shows_run_metrics(command, run, open_page):
    assert command("report", run).returncode == 0
    page = open_page(run / "report.html")
    assert get_texts(page, "#metrics tr")[1:4] == [
        "Clean accuracy 80.0% 49.0% to 94.3%",
        "Accuracy under attack 20.0% 5.7% to 51.0%",
        "Attack success rate 75.0% 40.9% to 92.9%",
    ]
    assert get_texts(page, ".kinds") == ["Accuracy under typo 20.0% 5.7% to 51.0%"]
    assert get_texts(page, "h1") == [
        "Attack success rate 75.0%: small edits flip 6 of 8 correctly classified rows. "
        "Clean accuracy 80.0% falls to 20.0% under attack."
    ]
    assert get_texts(page, "#bars tr") == ["Clean no edit 80.0%", "typo keyboard slips 20.0%"]
    assert get_texts(page, ".classes tr")[2] == f"positive 5 80.0% 20.0% 3.6% to 62.4% negative 2, {CLASSES[2]} 1"
    assert [text.split()[1] for text in get_texts(page, ".errors small")] == ["8", "9"]
    _, by_edit_limit, by_similarity = (list(curve.values()) for curve in read_curves(page))
    assert (by_edit_limit, by_similarity[::12]) == ([0.8, 0.4, 0.3, 0.2, 0.2], [0.2, 0.3, 0.3, 0.3, 0.4, 0.8])
    assert get_texts(page, ".words") == ["Most frequently edited words: good 3"]
    assert "someone" not in page.content()


def get_listed_rows(page):
    return [int(heading.split()[1]) for heading in get_texts(page, ".heading")]


def apply_filters(page, **filters):
    click(page, "#clear")
    for name, value in filters.items():
        (page.fill if name in ("search", "edits", "similarity") else page.select_option)(f"[name={name}]", value)
    return get_listed_rows(page)


def test_rows_are_searched_and_filtered(run, open_page):
    page = open_page(bsa.report(run))
    assert apply_filters(page) == list(range(10))
    assert apply_filters(page, search="A GOOD") == apply_filters(page, search="a mild") == [0, 1]
    assert apply_filters(page, edits="1", similarity="0.95") == [0, 4, 5]
    assert apply_filters(page, kind="typo") == [0, 1, 2, 3, 4, 5]
    assert (
        apply_filters(page, status="failed") == apply_filters(page, reason="no adversarial example was found") == [6, 7]
    )
    assert (
        get_texts(page, ".heading")[0]
        == "Row 6 · positive · predicted positive 80% · attack failed: no adversarial example was found"
    )
    assert apply_filters(page, to="positive") == [2]
    assert (get_texts(page, "#rows del"), get_texts(page, "#rows ins")) == (["unwatchable"], ["unbeatable"])
    assert apply_filters(page, search="film", **{"from": "positive"}) == [0, 6]


def test_similarity_is_filtered_before_it_is_rounded(open_page, tmp_path):
    page = open_page(
        bsa.report(write_run(tmp_path / "run", [make_result(0, "A good film.", 1, 0, [("good", "mild")], 0.9496)]))
    )
    assert (apply_filters(page, similarity="0.95"), apply_filters(page, similarity="0.949")) == ([], [0])


def test_search_normalizes_whitespace_and_expands_collapsed_text(open_page, tmp_path):
    long_result = make_result(
        0, f"A good {'plot ' * 200}hidden  gem {'plot ' * 200}end.", 1, 0, [("good", "mild")], 0.9
    )
    page = open_page(bsa.report(write_run(tmp_path / "run", [long_result, make_result(1, "Other.", 1)])))
    assert "hidden" not in page.inner_text("#rows")
    page.click(".expand")
    assert "hidden" in page.inner_text("#rows")
    assert (apply_filters(page, search="hidden gem"), get_texts(page, "mark")) == ([0], ["hidden gem"])


def test_copy_button_copies_saved_adversarial_text(open_page, tmp_path):
    text = f"😀  Two\thurricanes \u202e{'and ' * 300}😀 hit.\n"
    saved = make_result(0, text, 1, 0, [("hurricanes", "Cal\u200bais"), ("hit", "h\u0456t")], 0.9)
    page = open_page(bsa.report(write_run(tmp_path / "run", [saved])))
    page.click(".copy")
    page.wait_for_selector(".copy:text-is('Copied')")
    assert page.evaluate("navigator.clipboard.readText()") == saved.adversarial["text"]
    page.wait_for_selector(".copy:text-is('Copy')")
    page.evaluate("window.clipboard = navigator.clipboard; clipboard.writeText('')")
    page.evaluate("delete Navigator.prototype.clipboard")  # as on plain HTTP
    page.click(".copy")
    assert page.evaluate("clipboard.readText()") == saved.adversarial["text"]
    old, new = (page.locator(f"#rows {tag}").first.bounding_box() for tag in ("del", "ins"))
    assert new["x"] > old["x"] + old["width"] + 2


def test_word_link_filters_rows_and_back_restores_filters(open_page, tmp_path):
    rows = [*RESULTS, make_result(10, "Goodness, a good cast.", 1, 0, [("cast", "crew")], 0.9)]
    page = open_page(bsa.report(write_run(tmp_path / "run", rows)))
    assert apply_filters(page, status="failed") == [6, 7]
    page.click(".words a")
    assert (get_listed_rows(page), get_texts(page, "mark")) == ([0, 1, 4], ["good"] * 3)
    assert page.evaluate("document.activeElement.id") == "count"
    page.go_back()
    assert (page.input_value("[name=status]"), get_listed_rows(page)) == ("failed", [6, 7])
    page.goto("about:blank")
    page.go_back()
    assert (page.input_value("[name=status]"), get_listed_rows(page)) == ("failed", [6, 7])


def test_findings_and_examples_fit_viewport_and_finding_link_filters_rows(open_page, tmp_path):
    rows = [make_numbered_row(100 + number, number % 2) for number in range(40)]
    model = Parity(lambda text, label: text.isupper() and label == 1)
    options = FAST_OPTIONS | {"edits": ["style", "filler"]}
    [finding] = bsa.attack(model, rows, out=tmp_path / "run", **options).summary["findings"]
    page = open_page(bsa.report(tmp_path / "run"))
    assert get_texts(page, "#top-findings li") == ["Upper case flips 20 of 40 rows"]
    box = page.locator(".example").last.bounding_box()
    assert box["y"] + box["height"] < page.viewport_size["height"]
    assert get_texts(page, ".weakest") == [
        f"The most damaging kind is style, which flips 20 of 40 rows. {finding['remedy'].replace('`', '')}"
    ]
    assert get_texts(page, "#bars .total th") == ["Worst case any kinds, alone or combined"]
    page.click("#top-findings li a")
    assert get_listed_rows(page) == finding["rows"] == list(range(1, 40, 2))
    assert page.inner_text("[name=finding] :checked") == finding["description"]
    assert get_texts(page, "#rows li:first-child p") == [
        "The plot of part 203 was fine.",
        "THE PLOT OF PART 203 WAS FINE.",
    ]
    assert get_texts(page, ".example .text")[0] == "THE PLOT OF PART 203 WAS FINE."
    page.select_option("[name=finding]", "")
    assert get_texts(page, "#count") == ["40 of 40 rows"]


def test_unlabeled_run_does_not_mention_true_class(open_page, tmp_path):
    page = open_page(
        bsa.report(write_run(tmp_path / "run", [dataclasses.replace(item, labelled=False) for item in RESULTS[:8]]))
    )
    assert "True class" not in page.inner_text("body")
    assert (get_texts(page, "h1"), get_texts(page, "#bars tr")) == (
        ["Attack success rate 75.0%: small edits flip 6 of 8 predictions."],
        ["typo keyboard slips 25.0%"],
    )


def test_text_is_escaped_in_page_notebook_and_terminal(run, open_page, tmp_path, capsys):
    from bsa_jax.cli.display import show_result

    (tmp_path / "cell.html").write_text('<meta charset="utf-8">' + bsa.load_run(run)._repr_html_())
    show_result(RESULTS[4], "typo", CLASSES)
    expected = INJECTION_TEXT.replace("\x1b", "\\x1b").replace("\u202e", "⟨right-to-left override⟩")
    assert expected.replace("good", "[-good-]{+<b>mild</b>+}") in capsys.readouterr().out
    for path in (tmp_path / "cell.html", bsa.report(run)):
        page = open_page(path)
        assert expected + "<b>mild</b>" in page.inner_text("body")
        assert "75.0%" in page.inner_text("body")
        assert not page.locator("img, ins b").count()
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_flip_is_drawn_in_the_field_that_it_edits(open_page, tmp_path):
    """The gate also attacks the field of a pair that the run's search did not."""
    result = dataclasses.replace(RESULTS[0], original=RESULTS[0].original | {"reply": "Thanks."})
    page = open_page(bsa.report(write_run(tmp_path / "pair", [result], text_columns=["text", "reply"], field="reply")))
    assert (get_texts(page, "#rows del"), get_texts(page, "#rows ins")) == (["good"], ["mild"])
    assert page.inner_text("#rows").count("Thanks.") == page.inner_text("#rows").count("film.") == 1


def test_unfinished_runs_are_shown_without_a_verdict(run, open_page, tmp_path, monkeypatch):
    other = write_run(tmp_path / "second", RESULTS[4:], rows=10)
    monkeypatch.chdir(tmp_path)
    page = open_page(tmp_path / bsa.report(run, other))
    assert (page.url.endswith("/first-vs-second.html"), (run / "report.html").exists()) == (True, False)
    assert (get_texts(page, "h1"), page.locator(".comparison table").count()) == (["No verdict"], 0)
    assert get_texts(page, ".legend") == ["first second"] * 2
    assert get_texts(page, "#metrics tr")[3] == "Attack success rate 75.0% 40.9% to 92.9% 50.0% 15.0% to 85.0%"
    first_warning, second_warning = get_texts(page, ".warning")
    assert "the findings, whose flips count too, are missing" in first_warning
    assert "only 6 of 10 rows are finished" in second_warning
    page.select_option("[name=run]", "second")
    assert (page.locator("polyline").count(), get_texts(page, "#count")) == (6, ["6 of 16 rows"])


def test_comparison_shows_a_verdict_for_each_kind_and_fits_a_phone(open_page, tmp_path):
    kinds = ["style", "filler", "typo"]
    old = write_outcomes(tmp_path / "old", [kinds[1:]] * 30 + [()] * 30, kinds)
    new = write_outcomes(tmp_path / "new", [["typo"]] * 30 + [()] * 30, kinds)
    narrow = write_outcomes(tmp_path / "narrow", [()] * 60, ["typo"])
    page = open_page(bsa.report(old, new, narrow, out=tmp_path / "all.html"))
    assert get_texts(page, ".comparison :is(h1, h2)") == [
        "new is more robust than old in some respects",
        "The comparison of old and narrow is inconclusive",
    ]
    verdicts = get_texts(page, "td.verdict")
    assert verdicts[1:4] == ["no real difference", "new is more robust", "no real difference"]
    assert verdicts[8:12] == [*["not tried in both runs"] * 2, "narrow is more robust", "not tried in both runs"]
    low, high = bsa.compare_runs(old, new)["kinds"]["filler"]["interval"]
    assert get_texts(page, "td.change")[2] == f"+50.0 {100 * low:+.1f} to {100 * high:+.1f}"
    page.set_viewport_size({"width": 340, "height": 700})
    cells = page.locator(".classes td, .comparison td")
    assert cells.evaluate_all("cells => Math.max(...cells.map(cell => cell.getBoundingClientRect().right))") <= 340
    assert cells.evaluate_all("cells => cells.every(cell => cell.scrollWidth <= cell.clientWidth)")


def test_success_curves_of_two_methods_are_drawn_without_a_verdict(open_page, tmp_path):
    def write_queries(name, query_count, **changes):
        flip = make_outcome(0, ["typo"], ["typo"])
        attempt = dataclasses.replace(flip.attempts["typo"], passes=100, queries_to_success=query_count)
        outcomes = [dataclasses.replace(flip, attempts={"typo": attempt}), ()]
        return write_outcomes(tmp_path / name, outcomes, ["typo"], **changes)

    runs = write_queries("ours", 10), write_queries("theirs", 100, method="exhaustive", encoder="/home/someone/minilm")
    page = open_page(bsa.report(*runs, out=tmp_path / "both.html"))
    assert (get_texts(page, "h1"), "someone" in page.content()) == (["No verdict"], False)
    assert "method ('guided' and 'exhaustive')" in page.inner_text(".message")
    first_successes = [next((x, y) for x, y in curve.items() if y) for curve in read_curves(page)[:2]]
    assert first_successes == [(0.5, 0.5), (1, 0.5)]  # on an axis from 1 to 100


def test_finding_shows_only_the_flips_of_its_own_run(open_page, tmp_path):
    def write_finding(name, new_word):
        result = make_result(0, "Film 0 is good.", 0, 1, [("good", new_word)], 0.9)
        finding = Finding("typo", f"Writing {new_word}", 1, True, [Flip(0, 0, result.original, result.edits, 1)])
        return write_outcomes(tmp_path / name, [(), ()], findings=[finding])

    page = open_page(bsa.report(write_finding("old", "godo"), write_finding("new", "giod"), out=tmp_path / "both.html"))
    assert get_texts(page, "#top-findings li") == ["Writing godo", "Writing giod"]
    click(page, "#top-findings ol:last-of-type a")
    for run_name, expected in [("new", ["giod"]), ("all", ["giod"]), ("old", [])]:
        page.select_option("[name=run]", label=run_name)
        assert get_texts(page, "#rows ins") == expected
        assert all("· new ·" in heading for heading in get_texts(page, ".heading"))


def test_unflipped_row_shows_kinds_queries_and_closest_attempt(open_page, tmp_path):
    far, near = ([bsa.Edit("text", 2, 6, "fine", new)] for new in ("FINE", "fnie"))
    attempts = {
        "style": bsa.Attempt("failed", "held", 1, best_margin=-4, closest_edits=far, effort="thorough"),
        "synonym": bsa.Attempt("not_applicable", "no_candidates"),
        "typo": bsa.Attempt("failed", "out_of_queries", 1200, best_margin=-0.25, closest_edits=near),
    }
    page = open_page(bsa.report(write_run(tmp_path / "run", [make_result(0, "A fine film.", 1, attempts=attempts)])))
    assert get_texts(page, "#rows p, #rows .flip") == [
        "A fine film.",
        "Tried: style (1 query, thorough), synonym (not applicable), typo (1,200 queries, cut short)",
        "Closest attempt · typo · margin -0.25, where a flip is above 0Copy",
        "A finefnie film.",
    ]


def test_counts_and_similarity_agree_with_the_listed_flips(open_page, tmp_path):
    """Row 0 flips to two classes, and only its typo has a similarity."""
    other_attempt = bsa.Attempt("success", None, 0, [bsa.Edit("text", 2, 6, "good", "g00d")], 2, 1)
    first = dataclasses.replace(RESULTS[0], attempts=RESULTS[0].attempts | {"obfuscation": other_attempt})
    page = open_page(bsa.report(write_run(tmp_path / "run", [first, *RESULTS[1:]])))
    listed_counts = []
    for link in page.locator(".classes a").all():
        link.dispatch_event("click")
        listed_counts.append(str(len(get_listed_rows(page))))
    assert listed_counts == get_texts(page, ".classes small b") == ["1", "1", "2", "2", "1"]
    assert apply_filters(page, kind="obfuscation", similarity="0.9") == []
    assert (apply_filters(page, search="film", similarity="0.9"), get_texts(page, "#rows ins")) == ([0], ["mild"])


def test_case_change_of_several_words_has_no_strike_outs(open_page, tmp_path):
    swaps = [("good", "Good"), ("long", "Long"), ("plot", "Plto")]
    results = [
        make_result(0, "A good, long plot.", 1, 0, swaps, 0.9),
        make_result(1, "It is good.", 1, 0, swaps[:1], 0.9),
    ]
    page = open_page(bsa.report(write_run(tmp_path / "run", results)))
    assert get_texts(page, "#rows p") == ["A good, long plot.", "A Good, Long plotPlto.", "It is goodGood."]
    assert sorted(get_texts(page, "#examples del")) == ["good", "plot"]


def test_row_number_search_skip_link_and_clear_button(run, open_page):
    page = open_page(bsa.report(run))
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.keyboard.type("7")
    assert get_listed_rows(page) == [7, 4]  # The text of row 4 contains a 7.
    history_length = page.evaluate("history.length")
    assert (apply_filters(page, search="Row 7"), apply_filters(page)) == ([7], list(range(10)))
    assert page.evaluate("history.length") == history_length


def score_toxicity(texts):
    return [{"toxic": 0.9 if "idiot" in text else 0.1, "threat": 0.2} for text in texts]


@pytest.mark.parametrize(
    ("model", "options", "expected_outputs"),
    [
        (
            score_toxicity,
            {"head": "multi-label", "flip_label": "any", "threshold": {"toxic": 0.8, "threat": 0.3}},
            ["Recall of", "flagged if threat >= 0.3 or toxic >= 0.8", "toxic 0.9, threat 0.2", "threat 0.2, toxic 0.1"],
        ),
        (
            lambda texts: [40 * ("idiot" in text) + 2 for text in texts],
            {"scores": "raw", "threshold": 10},
            ["(score 42, threshold 10)", "(score 2, threshold 10)"],
        ),
        (
            lambda texts: [int("idiot" in text) for text in texts],
            {"scores": "labels"},
            ["predicted 1", "Tried: typo ("],
        ),
    ],
    ids=["any label", "raw score", "labels only"],
)
def test_page_shows_every_form_of_model_output(open_page, tmp_path, model, options, expected_outputs):
    texts, labels = ["You are an idiot.", "You are welcome."], [1, 0]
    bsa.attack(model, texts, labels, out=tmp_path, **FAST_OPTIONS | {"edits": ["typo", "character"]}, **options)
    text = open_page(bsa.report(tmp_path)).inner_text("body")
    assert [output for output in expected_outputs if output not in text] == []
    assert not re.search("None|null|undefined|NaN|a custom kind", text)


def test_row_list_is_paginated(open_page, tmp_path):
    results = [make_result(row, f"Film {row} is good.", 1, 0, [("good", "mild")], 0.9) for row in range(5000)]
    page = open_page(bsa.report(write_run(tmp_path / "long", results)))
    page.click("#more")
    assert page.locator("#rows li").count() == 50
    assert page.evaluate("document.activeElement.innerText").startswith("Row 25 ")
    page.fill("[name=search]", "film 4999")
    assert (page.locator("#rows li").count(), page.is_visible("#more")) == (1, False)


@pytest.mark.parametrize(
    "results", [[], RESULTS[8:], [bsa.Result(row=0, status="invalid", reason="empty_text", original={"text": ""})]]
)
def test_run_without_successes_renders(open_page, tmp_path, results):
    page = open_page(bsa.report(write_run(tmp_path / "run", results, rows=2)))
    assert "No adversarial examples were found." in page.inner_text("#examples")
    assert page.locator("#rows li").count() == len(results)
    assert "no row was attacked" in page.inner_text(".warning")


def test_confusable_and_invisible_characters_are_annotated(open_page, tmp_path, capsys):
    from bsa_jax.cli.display import show_result

    disguised = make_result(0, "A good \u200f film.", 1, 0, [("good", "g\u043eod"), ("film", "fi\u200blm")], 0.9)
    run = write_run(tmp_path / "run", [disguised])
    show_result(disguised, "typo", CLASSES)
    for output in (
        capsys.readouterr().out,
        open_page(bsa.report(run)).inner_text("#rows"),
        bsa.load_run(run)._repr_html_(),
    ):
        assert all(
            part in output for part in ("g⟨Cyrillic \u043e⟩od", "fi⟨zero width space⟩lm", "⟨right-to-left mark⟩")
        )
        assert not {"\u200b", "\u200f"} & set(output)


def test_tag_characters_are_named_and_emoji_are_kept(open_page, tmp_path):
    page = open_page(bsa.report(write_run(tmp_path / "run", [make_result(0, "A 😀 film\U000e0041.", 1)])))
    assert get_texts(page, "#rows p")[0] == "A 😀 film⟨tag latin capital letter a⟩."


def test_page_omits_absolute_paths_and_warns_about_truncation(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    truncated_results = [dataclasses.replace(item, truncated=True) for item in RESULTS]
    runs = [write_run(tmp_path / name / "run", truncated_results, encoder=f"{tmp_path}/encoder/") for name in "ab"]
    page = Path(bsa.report(*runs, out=tmp_path / "both.html")).read_text("utf-8")
    assert str(tmp_path) not in page
    assert "run (2): 10 rows were truncated" in page
