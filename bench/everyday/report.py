"""The results as Markdown tables."""

from collections import defaultdict

from bench.everyday.play import Mode

_TITLES = {Mode.INTENT: "obvious intent", Mode.INFER: "`--infer`", Mode.CONTROL: "second run with no sandbox"}


def _table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def _code(text):
    return f"`{' '.join(text.replace('`', chr(39)).split())}`" if text else ""


def _counts(label, groups, modes):
    head = [label, "cases"]
    for mode in modes:
        head.append(f"pass: {_TITLES[mode]}")
        if mode != Mode.CONTROL:
            head += ["mended by the hint", "wrong with status 0"]
    rows = []
    for name, results in groups.items():
        rows.append(row := [name, len(results)])
        for mode in modes:
            verdicts = [result.verdicts[mode] for result in results]
            passed = sum(verdict.passed for verdict in verdicts)
            row.append(f"{passed} ({passed / len(verdicts):.0%})")
            if mode != Mode.CONTROL:
                row += [sum(verdict.mended for verdict in verdicts), sum(verdict.silent for verdict in verdicts)]
    return _table(head, rows)


def _failure(result, mode):
    verdict = result.verdicts[mode]
    more = len(verdict.differences) - 2
    difference = "; ".join(map(_code, verdict.differences[:2])) + (f"; and {more} more" if more > 0 else "")
    intents = " ⏎ ".join(" + ".join(command.intents) or "none" for command in result.case.commands)
    return [
        result.name,
        _code(result.case.text),
        _code(intents) if mode == Mode.INTENT else "",
        difference,
        _code(verdict.hint.options) if verdict.hint else "none",
        "yes" if verdict.mended else "no",
        "yes" if verdict.silent else "no",
    ]


def tables(by_set, modes):
    everything = [result for results in by_set.values() for result in results]
    by_ecosystem = defaultdict(list)
    for result in everything:
        by_ecosystem[result.project.ecosystem].append(result)
    parts = [
        "## By ecosystem\n",
        _counts("ecosystem", by_ecosystem, modes),
        "## By set\n",
        _counts("set", {**by_set, "all": everything} if len(by_set) > 1 else by_set, modes),
    ]
    head = ["case", "command", "intents", "difference", "first hint", "mended", "wrong with status 0"]
    for mode in modes:
        if rows := [_failure(result, mode) for result in everything if not result.verdicts[mode].passed]:
            parts += [f"## Failures: {_TITLES[mode]}\n", _table(head, rows)]
    return "\n".join(parts)
