"""Those functions of make that compute names of files."""

import re

from intentcage.adapters.infer import marks
from intentcage.adapters.infer.call import ProgramCall
from intentcage.adapters.infer.marks import UNKNOWN


def stem(pattern: str, word: str) -> str | None:
    """What `%` stands for, if the word fits."""
    before, percent, after = pattern.partition("%")
    if not percent:
        return "" if pattern == word else None
    fits = word.startswith(before) and word.endswith(after) and len(word) >= len(before) + len(after)
    return word[len(before) : len(word) - len(after)] if fits else None


def _replaced(old: str, new: str, word: str) -> str:
    found = UNKNOWN if word.endswith(UNKNOWN) else stem(old, word)
    return word if found is None else new.replace("%", found, 1)


def apply(call: ProgramCall, name: str, arguments: list[str]) -> str:
    words = arguments[-1].split()
    call.tree.budget.spend(1 + len(arguments[-1]) * (1 + sum(map(len, arguments[:-1]))) // 2000)
    match name, [each.strip() for each in arguments[:-1]]:
        case "shell", _:
            words = call.script(",".join(arguments))
        case "wildcard", _:
            words = [each for word in words for each in call.glob(word)]
        case "subst", [old, new]:
            return arguments[-1].replace(arguments[0], arguments[1]) if arguments[0] else arguments[-1]
        case "patsubst", [old, new]:
            words = [_replaced(old, new, word) for word in words]
        case "addprefix", [prefix]:
            words = [prefix + word for word in words]
        case "addsuffix", [suffix]:
            words = [word + suffix for word in words]
        case (("filter" | "filter-out"), [patterns]):
            wanted = name == "filter"
            words = [word for word in words if any(stem(p, word) is not None for p in patterns.split()) == wanted]
        case "notdir", _:
            words = list(map(marks.basename, words))
        case "dir", _:
            words = [marks.dirname(word) + "/" for word in words]
        case "basename", _:
            words = [re.sub(r"\.[^./]*$", "", word) for word in words]
        case (("abspath" | "realpath"), _):
            words = list(map(call.path, words))
        case "sort", _:
            words = sorted(set(words))
        case "firstword", _:
            words = words[:1]
        case "lastword", _:
            words = words[-1:]
        case "or", others:
            return next(filter(None, others), arguments[-1])
        case (("info" | "warning" | "error" | "eval"), _):
            return ""
        case _ if name != "strip":
            return UNKNOWN
    return " ".join(words)
