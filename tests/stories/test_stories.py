"""docs/evidence.md says what real runs show. Every story is played here."""

import contextlib

import pytest

from tests.stories.place import RULES, place
from tests.stories.table import KINDS, cell, totals
from tests.support import ROOT

PAGE = (ROOT / "docs/evidence.md").read_text()
STORIES = [(kind, story) for kind, (stories, *_) in KINDS.items() for story in stories]


def documented(kind):
    """Each story's cells, by its title."""
    table = PAGE.partition(f"| {kind} story |")[2].partition("\n\n")[0]
    rows = [row.strip("| ").split(" | ") for row in table.splitlines()[2:]]
    return {title: cells for title, *cells in rows}


@pytest.mark.parametrize("kind", KINDS)
def test_the_page_lists_every_story(kind):
    assert list(documented(kind)) == [story.title for story in KINDS[kind][0]]
    assert len(documented(kind)) >= 20


def test_the_pages_totals_are_the_sums_of_its_tables():
    columns = {kind: list(zip(*documented(kind).values(), strict=True)) for kind in KINDS}
    assert "\n".join(totals(**columns)) in PAGE


@pytest.mark.timeout(900)
def test_stories_happen_with_no_sandbox_and_end_in_one_as_the_page_says():
    """One test, so that the stories share their daemons and servers however the suite is spread."""
    seen, said = {}, {}
    with place() as here, contextlib.ExitStack() as stack:
        cages = [stack.enter_context(here.cage(rules)) for rules in RULES]
        for kind, story in STORIES:
            assert not here.with_no_steps(story).happened, story.title
            assert here.with_no_sandbox(story).happened, (story.title, here.output)
            seen[story.title] = [cell(kind, here.in_a_sandbox(story, cage)) for cage in cages]
            said[story.title] = documented(kind)[story.title]
    assert seen == said
