import re

import pytest

from tests.harness import ROOT
from trisafed.common.codecs import CODECS
from trisafed.common.configuration import flatten, load_settings
from trisafed.common.settings import Settings
from trisafed.server.parts import OPTIMIZERS, SELECTORS, WEIGHERS

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")]


def test_the_reference_gives_every_setting_with_its_default():
    text = (ROOT / "docs/settings.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+\.\w+)` \| `?(.*?)`? \|", text, re.MULTILINE))
    defaults = flatten(Settings().model_dump())
    assert list(rows) == list(defaults)
    stated = load_settings(overrides={key: value for key, value in rows.items() if value})
    for key, value in flatten(stated.model_dump()).items():
        expected = defaults[key]
        assert value == (pytest.approx(expected, abs=1e-4) if type(value) is float else expected)
        assert rows[key] or not expected, key


@pytest.mark.parametrize(
    ("key", "names"),
    [
        ("selection.name", SELECTORS),
        ("weighting.name", WEIGHERS),
        ("optimizer.name", OPTIMIZERS),
        ("wire.upload", CODECS),
    ],
)
def test_the_reference_names_every_part(key, names):
    row = re.search(rf"^\| `{key}` .*", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)[0]
    assert [name for name in names if f"`{name}`" not in row] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
