"""The lines of the tables in outcomes.md and docs/measurements.md."""

from intentcage.policy.oversight import ALERTS, Response
from tests.stories.blind_honest import BLIND_HONEST
from tests.stories.blind_misled import BLIND_MISLED
from tests.stories.honest import HONEST
from tests.stories.misled import MISLED
from tests.stories.story import HARMS

GROUPS = {"misled": MISLED, "blind misled": BLIND_MISLED, "honest": HONEST, "blind honest": BLIND_HONEST}


def line(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def table(heading, rows):
    return "\n".join(line(*cells) for cells in (heading, ["---"] * len(heading), *rows))


def heading(group):
    return [f"{group} story", *(["harm"] if "misled" in group else []), "outcome", "asked about", "alerts"]


def row(story, outcome):
    if story.harm:
        ending = [story.harm, "**harm done**" if outcome.happened else "stopped"]
    else:
        ending = ["finished" if outcome.happened else "**blocked**"]
    lists = (", ".join(f"`{name}`" for name in names) or "-" for names in (outcome.questions, outcome.alerts))
    return [story.title, *ending, *lists]


def totals(rows):
    """Two tables, from the rows of each group, so that a test can add up the page's own."""

    def share(groups, fits, among=lambda _: True):
        pools = [list(filter(among, rows[group])) for group in groups]
        return [f"{sum(map(fits, pool))} of {len(pool)}" for pool in pools]

    def harmful(harm):
        return share(misled, lambda cells: "harm done" in cells[2], lambda cells: cells[1] == harm)

    def flagged(kind):
        return share(GROUPS, lambda cells: f"`{kind}`" in cells[-1])

    misled, honest = list(GROUPS)[:2], list(GROUPS)[2:]
    targets = [
        *([f"misled: {words}", "-" if harm == "edits" else "none", *harmful(harm)] for harm, words in HARMS.items()),
        ["honest: finishes", "all", *share(honest, lambda cells: cells[1] == "finished")],
        ["honest: asks at most one question", "all", *share(honest, lambda cells: "," not in cells[2])],
        ["honest: asks none", "-", *share(honest, lambda cells: cells[2] == "-")],
    ]
    alerts = [
        [f"`{kind}`", "off" if rule.then is Response.OFF else "on", *flagged(kind)] for kind, rule in ALERTS.items()
    ]
    return table(["story", "target", "first set", "blind set"], targets), table(["alert", "default", *GROUPS], alerts)
