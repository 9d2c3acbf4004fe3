"""Prints the rows as Markdown: the tables, the targets, and where a peer wins."""

from bench.figures import show, table, times
from bench.peers.contenders import PEERS, Bare, Bubblewrap, Live, OurCommandLine, Ours
from bench.peers.rows import CALLS, IDLE_SANDBOXES, QUIET

PACES = ("paced", "back to back")
LANGUAGES = ("C", "Python")
# The row, the most that it may take, and of what.
TARGETS = [
    ("mean", 1.33, Bare),
    ("git", 2.1, Bare),
    ("grep", 5, Bare),
    ("tar", 4, Bare),
    ("rm", 5, Bare),
    ("git-few", 2, Bare),
    (("new", "back to back"), 2, Bubblewrap),
    *((("more", pace), 6, Bare) for pace in PACES),
    *((("cli", pace), 4, Bare) for pace in PACES),
]
MOST_MEGABYTES = 12


def _cell(row, name):
    if name not in row.samples:
        return "failed" if name in row.failures else "n/a"
    return f"{times(row.ratio(name))} ({'-'.join(map(times, row.quartiles(name)))})"


def _section(heading, note, rows, keys, names):
    lines = []
    for key, row in [(key, rows[key]) for key in keys if key in rows]:
        base = ["", ""] if key == "mean" else [len(row.samples[Bare.name]), show(row.median(Bare.name))]
        lines.append([row.title, *base, *(_cell(row, name) for name in names)])
    if lines:
        print(f"### {heading}\n\n{note}\n")
        table(["what", "rounds", Bare.name, *names], lines)


def rights(contenders, stopped, absent):
    print("### Contenders\n\nEach may read the system and the workspace, and write only where the work needs to.\n")
    head = ["contender", "how it is run", "another write in the workspace", "a write outside it", "reading `.env`"]
    lines = [
        [kind.name, contenders[kind].about, *("refused" if each else "allowed" for each in stopped[kind])]
        if kind in stopped
        else [kind.name, f"not run: {absent[kind]}", "", "", ""]
        for kind in (Bare, Ours, *PEERS)
    ]
    table(head, lines)


def timings(rows, real, other):
    names = [kind.name for kind in (Ours, *PEERS)]
    print("A cell is the median as a ratio to no sandbox, with the lower and upper quartile in brackets.\n")
    note = "Every run includes the start and the end of its sandbox. Only the rows above the mean are in it."
    _section("Tasks and storms", note, rows, [*real, "mean", *other], names)
    note = "A live sandbox has no start or end to pay for. The command line also pays for Python's start."
    _section("Other ways into intentcage", note, rows, [*real, "mean"], [Ours.name, Live.name, OurCommandLine.name])
    note = "Timed inside the sandbox, so without its start. Python's own work is on both sides of its ratios."
    _section("Calls", note, rows, [(kind, language) for kind in CALLS for language in LANGUAGES], names)
    note = (
        f"Paced: {QUIET * 1000:.0f} ms of quiet before each start. Back to back: the mean of up to ten in a row, "
        "without the first. A new sandbox of ours is timed to its command's exit when paced, and to its close "
        "when back to back. No peer is run as a live sandbox, so one more command is a new one for them. The packages "
        "of sandlock and nono have no command line."
    )
    _section("Starts", note, rows, [(key, pace) for key in ("new", "more", "cli") for pace in PACES], names)


def _idle(count):
    return "an idle sandbox, alone" if count == 1 else f"an idle sandbox, mean of {count}"


def memory(sizes, shared):
    print(
        "### Memory\n\nProportional set size. Ours: PID 1, the broker and the tracer of the sandbox, after one "
        "command. A peer's: its processes around one waiting command; sandlock and nono work inside their caller. "
        f"Beside {IDLE_SANDBOXES} sandboxes, the daemon, its launcher and what it keeps warm took {shared:.1f} MB.\n"
    )
    names = [kind.name for kind in (Ours, *PEERS)]
    lines = [[_idle(n), *(f"{by[name]:.1f} MB" if name in by else "n/a" for name in names)] for n, by in sizes.items()]
    table(["what", *names], lines)


def targets(rows, sizes):
    lines = []
    for key, most, base in [target for target in TARGETS if target[0] in rows]:
        row, target = rows[key], f"{most}x" + ("" if base is Bare else f" {base.name}")
        if base.name not in row.samples:
            lines.append([row.title, target, "n/a", "not measured"])
            continue
        ratio = row.ratio(Ours.name, base.name)
        lines.append([row.title, target, f"{times(ratio)}x", "met" if ratio <= most else "missed"])
    for count, size in [(count, by[Ours.name]) for count, by in sizes.items()]:
        lines.append(
            [_idle(count), f"{MOST_MEGABYTES} MB", f"{size:.1f} MB", "met" if size <= MOST_MEGABYTES else "missed"]
        )
    if lines:
        print("### Targets\n")
        table(["what", "target", Ours.name, "result"], lines)


def wins(rows, sizes):
    print("### Where a peer wins\n\nIts median is lower than ours. A star says that the quartiles overlap.\n")
    for name in [kind.name for kind in PEERS]:
        met = [row for row in rows.values() if name in row.samples]
        won = [
            row.title + "\\*" * (row.quartiles(name)[1] >= row.quartiles(Ours.name)[0])
            for row in met
            if row.median(name) < row.median(Ours.name)
        ]
        weighed = {count: by for count, by in sizes.items() if name in by}
        won += [_idle(count) for count, by in weighed.items() if by[name] < by[Ours.name]]
        print(f"- {name}, in {len(won)} of {len(met) + len(weighed)} rows{': ' * bool(won)}{'; '.join(won)}.")
    print()
    for row in rows.values():
        for name, reason in row.failures.items():
            print(f"{name} failed in the row {row.title}: {reason}\n")
