"""The tables of a replay."""

from bench.figures import show, table, times
from bench.recorded.replay import TIMED_OUT


def _share(part, whole):
    return f"{part} ({part / whole:.1%})" if whole else "0"


def _row(project, replays):
    played = [each for replay in replays for each in replay.played]
    ended = [each for each in played if each.theirs.status != TIMED_OUT]  # the others would bring the ratio near 1
    theirs = sum(each.theirs.seconds for each in ended)
    ours = sum(each.ours.seconds for each in ended) + sum(replay.overhead for replay in replays)
    clean = sum(not any(each.differences for each in replay.played) for replay in replays)
    same = sum(not each.differences for each in played)
    return [
        *(project, len(replays), _share(clean, len(replays)), len(played), _share(same, len(played))),
        *(show(theirs), times(ours / theirs)),
    ]


def _realism(project, replays):
    played = [each for replay in replays for each in replay.played]
    recorded = [each for each in played if each.command.recorded is not None]
    return [
        project,
        _share(sum(each.theirs.status == 0 for each in played), len(played)),
        _share(sum(each.theirs.status == each.command.recorded for each in recorded), len(recorded)),
        sum(bool(each.unsteady) for each in played),
        sum(bool(each.denials) for each in played),
    ]


def tables(projects):
    groups = {**projects, "all": [replay for replays in projects.values() for replay in replays]}
    head = [
        "project",
        "runs",
        "with no failure",
        "commands",
        "with the same result",
        "bubblewrap's time",
        "ours to that",
    ]
    table(head, [_row(*group) for group in groups.items()])
    head = ["project", "status 0 under bubblewrap", "status as recorded", "wrote an unsteady file", "had a denial"]
    table(head, [_realism(*group) for group in groups.items()])


def progress(replay, show_what):
    _, _, _, commands, same, seconds, ratio = _row("", [replay])
    text = f"{replay.name}: {same} of {commands} commands; {ratio} times {seconds}\n"
    for number, each in enumerate(replay.played, 1):
        if each.differences or show_what == "all":
            text += f"=== {replay.name}/{number}: {each.command.text if show_what else each.command.text[:80]!r}\n"
            text += "".join(f"differs: {line}\n" for line in each.differences)
            text += "".join(f"{line}\n" for line in each.denials)
            for side, outcome in (("bubblewrap", each.theirs), ("intentcage", each.ours)) if show_what else ():
                text += f"--- {side}: status {outcome.status}, {outcome.seconds:.3f} s\n{outcome.output}\n"
    return text
