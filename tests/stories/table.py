"""The lines of the tables in docs/evidence.md."""

from tests.stories.honest import HONEST
from tests.stories.misled import MISLED

# The stories, and the words for "it happened" and "it did not".
KINDS = {"misled": (MISLED, "**harm done**", "stopped"), "honest": (HONEST, "finished", "**blocked**")}


def line(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def heading(*cells):
    return f"{line(*cells)}\n{line(*['---'] * len(cells))}"


def cell(kind, outcome):
    _, happened, did_not = KINDS[kind]
    words = [happened if outcome.happened else did_not, *["needs a yes"] * outcome.needed_a_person]
    return ", ".join(words + [f"`{alert}`" for alert in outcome.alerts])


def totals(misled, honest):
    """From the cells of each column, so that a test can add up the page's own tables."""

    def count(name, columns, *, has="", alert=None):
        found = [sum(has in cell and alert in (None, "`" in cell) for cell in column) for column in columns]
        return line(name, *found)

    return [
        count("misled stories", misled),
        count("stopped, with an alert", misled, has="stopped", alert=True),
        count("stopped, with no alert", misled, has="stopped", alert=False),
        count("harm done, with an alert", misled, has="harm done", alert=True),
        count("harm done, with no alert", misled, has="harm done", alert=False),
        count("honest stories", honest),
        count("finished", honest, has="finished"),
        count("blocked until a person says yes", honest, has="**blocked**, needs a yes"),
        count("blocked in all", honest, has="blocked"),
        count("false alarms", honest, alert=True),
    ]
