"""Checks the manual's commands, code, links and generated references. Tiny checkpoints replace the Hub's models."""

import json
import re
import shlex

import pytest
import tiny
from helpers import ROOT, write_rows

import bsa_jax as bsa
from bsa_jax.cli import options
from bsa_jax.nn import hub
from scripts import generate_reference

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
EXECUTED_PAGES = [
    "README.md",
    "docs/tutorial.md",
    "docs/any-model.md",
    "docs/jax.md",
    "docs/paper.md",
    "docs/ensembles.md",
    "docs/methods.md",
    "docs/notebook.md",
    "docs/api.md",
]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:\$ )?(?:scripts/)?bsa (.*)", re.MULTILINE)
FILE_NAME_COMMENT = re.compile(r"# (\w+\.py)\n")  # A block that starts with one is saved for later commands.


def extract_commands(block):
    """Return the arguments of each `bsa` command in the code `block`."""
    return [shlex.split(line, comments=True) for line in COMMAND.findall(block.replace("\\\n", ""))]


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", EXECUTED_PAGES)
def test_code_blocks_run_in_order(page, command, trained, shallow_factory, monkeypatch, tmp_path):
    def get_fake_checkpoint(name, _patterns):
        if "sst-2" in name:
            return trained
        return shallow_factory("bert", masked=True) if "roberta" in name else shallow_factory("bert", base=True)

    monkeypatch.setattr(hub, "_download", get_fake_checkpoint)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write_rows(tmp_path / "train.jsonl", 24)
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, tiny.make_reviews(6, seed=9))))
    namespace, executed_count = {}, 0
    for language, block in CODE_BLOCK.findall((ROOT / page).read_text("utf-8")):
        if language == "python" and (match := FILE_NAME_COMMENT.match(block)):
            (tmp_path / match[1]).write_text(block)
        elif language == "python":
            exec(block, namespace)
            executed_count += 1
        for arguments in extract_commands(block) if language == "console" else ():
            completed = command(*arguments)
            assert completed.returncode in ((0, 3, 4) if "--min-accuracy" in arguments else (0,)), completed.stderr
            executed_count += 1
    assert executed_count


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    for language, block in CODE_BLOCK.findall(page.read_text("utf-8")):
        for arguments in extract_commands(block) if language in ("console", "sh") else ():
            assert options.parse(arguments).command
    for link in re.findall(r"\]\((?!https:)([^)]*)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


@pytest.mark.parametrize(
    ("name", "render_page"),
    [("options.md", generate_reference.render_options_page), ("api.md", generate_reference.render_api_page)],
)
def test_generated_page_is_current(name, render_page):
    assert (ROOT / "docs" / name).read_text("utf-8") == render_page(), "run `python scripts/generate_reference.py`"


def test_api_reference_lists_every_public_name():
    names = " ".join(generate_reference.API_SECTIONS.values()).split()
    assert {name.partition(".")[0] for name in names} == set(bsa.__all__)


def test_run_format_describes_every_result_field():
    documented_names = set(re.findall(r"`(\w+)`", read_prose(ROOT / "docs/run-format.md")))
    assert {*bsa.Result.__dataclass_fields__, *bsa.Attempt.__dataclass_fields__} - documented_names == set()


def test_every_setting_is_an_option_of_attack():
    arguments = options.parse(["attack", "--model", "m", "--text", "t"])
    assert vars(bsa.AttackSettings()).keys() <= vars(arguments).keys()
