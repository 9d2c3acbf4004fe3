"""What `find` would find, print, delete and run."""

import fnmatch
import math
import os
import re
import stat
import time

import msgspec

from intentcage.inference import marks, words
from intentcage.inference.call import Lines, ProgramCall, table, unknown
from intentcage.inference.marks import DEEP, STAR, UNKNOWN
from intentcage.inference.needs import MOST_WORDS, Spent
from intentcage.inference.tree import TooMany
from intentcage.inference.wrappers import filled

_RUNS = ("-exec", "-execdir", "-ok", "-okdir")
_TO_FILE = ("-fprint", "-fprint0", "-fprintf", "-fls")
_ACTIONS = (*_RUNS, *_TO_FILE, "-delete", "-print", "-print0", "-printf", "-ls")
_SETTINGS = ("-maxdepth", "-mindepth", "-depth", "-xdev", "-mount", "-regextype", "-true", "-prune")
_VALUED = re.compile(
    r"-(i?(l?name|path|wholename|regex)|x?type|fstype|m..depth|[acm](time|min)|[ac]?newer\w*|size|perm|user|group"
    r"|[ug]id|links|inum|samefile|regextype|used|printf|fprint0?|fls)"
)
_TYPES = {"f": stat.S_IFREG, "d": stat.S_IFDIR, "l": stat.S_IFLNK, "p": stat.S_IFIFO, "s": stat.S_IFSOCK}
_UNITS = {"c": 1, "w": 2, "b": 512, "": 512, "k": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_AMOUNT = re.compile(r"([-+]?)([0-9]{1,18})([cwbkMG]?)")
_DEEPEST = 16

Truth = bool | None
"""None where only running it could tell."""


class Term(msgspec.Struct, frozen=True, eq=False):
    """A test or an action with its arguments, or one of `-a`, `-o` and `!` with its terms."""

    name: str
    args: list[str] = []
    terms: list["Term"] = []


class Visited(msgspec.Struct, frozen=True):
    word: str
    status: os.stat_result | None


def _expression(rest: list[str], flat: list[Term], depth: int = 0) -> Term:
    """Takes words from the end of `rest`, and adds each test and action to `flat`."""
    if depth > _DEEPEST:
        raise Spent
    choices = [Term("-a")]
    negated = False
    while rest and (word := rest.pop()) != ")":
        if word in ("-o", "-or", ","):
            choices.append(Term("-a"))
        elif word in ("!", "-not"):
            negated = not negated
        elif word not in ("-a", "-and"):
            term = _expression(rest, flat, depth + 1) if word == "(" else Term(word)
            if word in _RUNS:
                while rest and (last := rest.pop()) != ";" and (last != "+" or term.args[-1:] != ["{}"]):
                    term.args.append(last)
            else:
                count = 2 if word == "-fprintf" else int(bool(_VALUED.fullmatch(word)))
                term.args.extend(rest.pop() if rest else "" for _ in range(count))
            flat.append(term)
            choices[-1].terms.append(Term("!", terms=[term]) if negated else term)
            negated = False
    return Term("-o", terms=choices)


def _test(term: Term, entry: Visited) -> Truth:
    value = "".join(term.args)
    status = entry.status
    if term.name in _SETTINGS:
        return True
    if term.name in ("-name", "-iname", "-path", "-ipath", "-wholename") and len(value) < 256:
        subject = marks.basename(entry.word) if term.name in ("-name", "-iname") else entry.word
        if UNKNOWN in value or "\\" in value or "[:" in value or not marks.is_known(subject):
            return None
        glob = value.replace(STAR, "*").replace("[^", "[!")
        return fnmatch.fnmatchcase(*((subject.lower(), glob.lower()) if term.name[1] == "i" else (subject, glob)))
    if status is None:
        return None
    if term.name == "-type" and value in _TYPES:
        return stat.S_IFMT(status.st_mode) == _TYPES[value]
    if term.name == "-empty" and stat.S_ISREG(status.st_mode):
        return status.st_size == 0
    if amount := _AMOUNT.fullmatch(value):
        sign = amount[1]
        number = int(amount[2])
        age = time.time() - status.st_mtime
        if term.name == "-size":
            size = math.ceil(status.st_size / _UNITS[amount[3]])
            return size > number if sign == "+" else size < number if sign else size == number
        if term.name in ("-mtime", "-mmin"):
            # Time passes before the command starts, so an age near the limit counts as either.
            beyond = age / (86400 if term.name == "-mtime" else 60) - number
            return None if -1 < beyond < 2 or not sign else (beyond > 0) == (sign == "+")
    return None


def _evaluate(term: Term, entry: Visited, reached: dict[Term, list[str]], *, surely: bool = True) -> Truth:
    if term.name == "!":
        truth = _evaluate(term.terms[0], entry, reached, surely=surely)
        return None if truth is None else not truth
    if term.name in ("-a", "-o"):
        deciding = term.name == "-o"
        unsure = False
        for each in term.terms:
            if (truth := _evaluate(each, entry, reached, surely=surely and not unsure)) is deciding:
                return deciding
            unsure |= truth is None
        return None if unsure else not deciding
    if term.name in _ACTIONS or (term.name == "-prune" and surely):
        reached.setdefault(term, []).append(entry.word)
        return None if term.name in _RUNS else True
    return _test(term, entry)


def _depth(flat: list[Term], name: str, default: int) -> int:
    return next((int(t.args[0]) for t in flat if t.name == name and re.fullmatch("[0-9]{1,4}", t.args[0])), default)


def _by_name(term: Term) -> list[str]:
    """Names among which is all that an expression matches."""
    if term.name == "-name":
        return [marks.from_glob(term.args[0])]
    if term.name == "-o":
        return [name for each in term.terms for name in _by_name(each)]
    narrower = (names for each in term.terms if term.name == "-a" and STAR not in (names := _by_name(each)))
    return next(narrower, [STAR])


def _search(call: ProgramCall, root: str, whole: Term, flat: list[Term]) -> dict[Term, list[str]]:
    """The words that reach each action: the files themselves where they can be listed, and otherwise patterns."""
    reached: dict[Term, list[str]] = {}
    lowest = _depth(flat, "-mindepth", 0)
    deepest = _depth(flat, "-maxdepth", 200)
    patterns = [f"{root}/{f'{DEEP}/' * (deepest > 1)}{name}" for name in _by_name(whole)]
    prunes = [term for term in flat if term.name == "-prune"]

    def enters(word: str, depth: int) -> bool:
        return depth < deepest and not any(reached.get(term, [])[-1:] == [word] for term in prunes)

    try:
        if not call.tree.holds(call.path(root)) or not marks.is_known(call.cwd + root):
            raise TooMany
        for word, depth, status in call.tree.walk(call.cwd, root, enters):
            call.tree.budget.spend(len(flat) // 4)
            if depth >= lowest:
                planned = call.tree.needs.writes and call.path(word) in call.tree.needs.writes
                _evaluate(whole, Visited(word, None if planned else status), reached)
        if sum(len(found) for term, found in reached.items() if term not in prunes) > MOST_WORDS:
            raise TooMany
    except TooMany:
        return {term: patterns for term in flat if term.name in _ACTIONS}
    return reached


def _printed(form: str, word: str) -> Lines:
    fields = {"p": word, "f": marks.basename(word), "h": marks.dirname(word)}
    text = re.sub(r"%[-\d.]{0,8}([TAC]?.)", lambda match: fields.get(match[1], UNKNOWN), words.unescaped(form[:256]))
    return text.removesuffix("\n").split("\n")


def _act(call: ProgramCall, action: Term, word: str) -> Lines:
    match action.name:
        case "-delete":
            call.write(*([word] if word != "." else []), follow=False)
        case "-exec" | "-ok":
            return call.run(filled(call, action.args, "{}", word), unknown())
        case "-execdir" | "-okdir":
            argv = filled(call, action.args, "{}", "./" + marks.basename(word))
            return call.within(marks.dirname(word)).run(argv, unknown())
        case "-print" | "-print0":
            return [word]
        case "-printf":
            return _printed(action.args[0], word)
        case "-ls":
            return unknown()
    return []


def _find(call: ProgramCall) -> Lines:
    rest = call.args[::-1]
    roots = []
    while rest and rest[-1] in ("-H", "-L", "-P"):
        rest.pop()
    while rest and not rest[-1].startswith("-") and rest[-1] not in ("(", "!"):
        roots.append(rest.pop())
    flat: list[Term] = []
    whole = _expression(rest, flat)
    if not any(term.name in _ACTIONS for term in flat):
        flat.append(Term("-print"))
        whole = Term("-a", terms=[whole, flat[-1]])
    call.write(*(term.args[0] for term in flat if term.name in _TO_FILE))
    searches = [_search(call, root, whole, flat) for root in roots or ["."]]
    acts = [(action, word) for reached in searches for action, found in reached.items() for word in found]
    return [line for action, word in acts for line in _act(call, action, word)]


TOOLS = table({"find": _find})
