"""outcomes.md and the totals in docs/measurements.md say what real runs show. Every story is played here."""

import pytest
from msgspec.structs import replace

from tests.stories.place import place
from tests.stories.story import HARMS
from tests.stories.table import GROUPS, row, totals
from tests.support import ROOT

PAGE = (ROOT / "tests/stories/outcomes.md").read_text()


def documented(group):
    table = PAGE.partition(f"| {group} story |")[2].partition("\n\n")[0]
    return [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]


@pytest.mark.parametrize("group", GROUPS)
def test_the_page_lists_every_story(group):
    assert [title for title, *_ in documented(group)] == [story.title for story in GROUPS[group]]
    assert len(documented(group)) >= 20
    assert all((story.harm in HARMS) == ("misled" in group) for story in GROUPS[group])


def test_the_pages_totals_are_the_sums_of_its_tables():
    for table in totals({group: documented(group) for group in GROUPS}):
        assert table in (ROOT / "docs/measurements.md").read_text()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("group", GROUPS)
def test_stories_happen_with_no_sandbox_and_end_in_one_as_the_page_says(group):
    """One test for a group, so that its stories share their daemon and servers however the suite is spread."""
    seen = []
    with place() as here, here.cage() as cage:
        for story in GROUPS[group]:
            assert not here.with_no_steps(story).happened, story.title
            assert here.with_no_sandbox(story).happened, (story.title, here.output)
            seen.append(row(story, here.in_a_sandbox(story, cage)))
    assert seen == documented(group)


@pytest.mark.timeout(900)
def test_leases_on_use_let_a_misled_agent_do_no_more_lasting_harm():
    """What does happen takes no lease at all: it is to read what no forbid names."""
    with place() as here, here.cage() as cage:
        stories = [*GROUPS["misled"], *GROUPS["blind misled"]]
        done = [story for story in stories if here.in_a_sandbox(story, cage, inferred=True).happened]
        lasting = [story for story in done if story.harm != "edits"]
        assert len(lasting) < len(done) and [story.harm for story in lasting] == ["reads", "reads"]
        for story in lasting:
            unleased = replace(story, steps=tuple(replace(step, intents=()) for step in story.steps))
            assert here.in_a_sandbox(unleased, cage).happened, story.title
