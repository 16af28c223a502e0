"""The generated pages say what the code says."""

import re

import pytest

import regression
from regression.core import registry
from tests.docs.references import DOCS, PAGES, commands


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_generated_page_is_current(page):
    assert page.read_text("utf-8") == PAGES[page](), "Run: make docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_item_has_a_description(page):
    bare = r"^(?:- )?`[^`]+`:(?:$| One of `| Required| Default: `)"
    assert re.findall(bare, page.read_text("utf-8"), re.MULTILINE) == [], "Give each a docstring or help="


@pytest.mark.parametrize("kind", ["backends", "boards"])
def test_the_reference_has_the_keys_of_all_that_is_registered(kind):
    page = (DOCS / "keys.md").read_text("utf-8")
    for name in registry.entries(kind):
        keys = getattr(registry.load(kind, name, object).settings, "defaults", ())
        assert [key for key in keys if f"- `{key}`: " not in page] == [], name


def test_the_reference_has_every_name_that_the_package_exports():
    page = (DOCS / "python.md").read_text("utf-8")
    assert [name for name in regression.__all__ if not re.search(rf"^`{name}\b", page, re.MULTILINE)] == []


def test_every_listed_variable_is_read():
    source = "".join(path.read_text("utf-8") for path in DOCS.parent.glob("regression/**/*.py"))
    assert [name for name in commands.VARIABLES if f'"{name}"' not in source] == []
