"""Reads a Makefile into its variables and rules. It runs nothing, so what only make could tell is a mark."""

import re
from collections.abc import Iterator, Mapping

import msgspec

from intentcage.adapters.infer import marks
from intentcage.adapters.infer.call import ProgramCall
from intentcage.adapters.infer.marks import UNKNOWN
from intentcage.adapters.infer.projects import make_functions

_BUILT_IN = {"CC": "cc", "CXX": "c++", "AR": "ar", "LD": "ld", "RM": "rm -f", "MAKE": "make", "ARFLAGS": "rv"}
_BUILT_IN |= {"COMPILE.c": "$(CC) $(CFLAGS) -c", "LINK.c": "$(CC)", "LINK.o": "$(CC)", "OUTPUT_OPTION": "-o $@"}
_ASSIGNMENT = re.compile(r"(?:(?:export|override) +){0,2}([^\s:=#?+!]+)\s*(:{1,3}=|[?+!]?=)\s*(.*)", re.DOTALL)
_CONDITION = re.compile(r"(else +)?if(n?)(eq|def)\b\s*(.*)")
_INCLUDED = re.compile(r".*\.(mk|make|mak)|(GNU)?[Mm]akefile.*")  # projects also include their files of secrets
_DEEPEST = 24
_LONGEST_VALUE = 1 << 16
_MOST_INCLUDES = 32


class Rule(msgspec.Struct, frozen=True):
    target: str
    prerequisites: list[str]
    recipe: list[str]
    stem: str = ""


def split(text: str, separator: str) -> list[str]:
    """At each separator that is outside brackets."""
    parts = []
    start = depth = 0
    for match in re.finditer(f"[(){{}}{separator}]", text):
        if match[0] != separator:
            depth += 1 if match[0] in "({" else -1
        elif depth <= 0:
            parts.append(text[start : match.start()])
            start = match.end()
    return [*parts, text[start:]]


class Makefile:
    def __init__(self, call: ProgramCall, given: Mapping[str, str]) -> None:
        """`given` are the variables of the command line, which win over the file's."""
        self._call = call
        self._given = given
        self.variables = {**_BUILT_IN, "CURDIR": call.cwd, "PWD": call.cwd, **given}
        self.rules: dict[str, list[Rule]] = {}
        self.patterns: list[Rule] = []
        self.first_target = ""
        self._files: list[str] = []

    def load(self, name: str) -> None:
        if len(self._files) >= _MOST_INCLUDES or self._call.path(name) in self._files:
            return
        self._files.append(self._call.path(name))
        self.variables["MAKEFILE_LIST"] = " ".join(self._files)
        lines = self._taken(re.sub(r"\\\n\t?", " ", self._call.read(name)).split("\n"))
        recipe: list[str] | None = None
        for line in lines:
            if line.startswith("\t") and recipe is not None:
                recipe.append(line[1:])
            elif line := re.split(r"(?<!\\)#", line)[0].strip():
                recipe = self._statement(line, lines)

    def _taken(self, lines: list[str]) -> Iterator[str]:
        """Where a condition cannot be told, both branches count."""
        branches: list[tuple[bool, bool]] = []  # whether this one is taken, and whether an earlier one surely was
        for line in lines:
            self._call.tree.budget.spend(1 + (len(line) + len(branches)) // 200)
            bare = "" if line.startswith("\t") else line.partition("#")[0].strip()
            if match := _CONDITION.match(bare):
                settled = branches.pop()[1] if match[1] and branches else False
                holds = self._holds(match[3], match[4])
                holds = None if holds is None else holds != bool(match[2])
                branches.append((not settled and holds is not False, settled or holds is True))
            elif bare == "else" and branches:
                branches.append((not branches.pop()[1], True))
            elif bare == "endif" and branches:
                branches.pop()
            elif all(taken for taken, _ in branches):
                yield line

    def _holds(self, kind: str, text: str) -> bool | None:
        if kind == "def":
            return bool(self._raw(self.expand(text)))
        sides = split(text[1:-1], ",") if text.startswith("(") else re.findall(r"""["']([^"']*)["']""", text)
        sides = [self.expand(side).strip() for side in sides]
        return sides[0] == sides[1] if len(sides) == 2 and marks.is_known("".join(sides)) else None

    def _statement(self, line: str, following: Iterator[str]) -> list[str] | None:
        """For a rule, returns the recipe that the next lines add to."""
        word, _, rest = line.partition(" ")
        if word == "define":
            body = []
            while (each := next(following, "endef")).strip() != "endef":
                body.append(each)
            self._assign(rest.strip(" :="), "=", "\n".join(body))
        elif match := _ASSIGNMENT.match(line):
            self._assign(self.expand(match[1]), match[2], match[3])
        elif word in ("include", "-include", "sinclude"):
            for name in self.words(rest):
                if _INCLUDED.fullmatch(marks.basename(name)):
                    self.load(name)
        elif len(parts := split(line, ":")) > 1:
            return self._rule(parts[0], ":".join(parts[1:]).removeprefix(":"))
        return None

    def _assign(self, name: str, operator: str, value: str) -> None:
        if name in self._given or (operator == "?=" and self._raw(name)):
            return
        if operator == "+=":
            value = f"{self._raw(name)} {value}".strip()
        elif operator == "!=":
            value = f"$(shell {value})"
        elif operator.startswith(":"):
            value = self.expand(value).replace("$", "$$")
        self.variables[name] = value if len(value) <= _LONGEST_VALUE else UNKNOWN

    def _rule(self, targets: str, rest: str) -> list[str] | None:
        if match := _ASSIGNMENT.match(rest.strip()):  # a variable for these targets alone
            if match[2] == "+=" or not self._raw(match[1]):
                self._assign(match[1], match[2], match[3])
            return None
        head, *inline = split(rest, ";")
        recipe = [";".join(inline)] if inline else []
        *static, needed = split(head, ":")
        prerequisites = [word for word in self.words(needed) if word != "|"]
        pattern = self.expand(static[0]).strip() if static else ""
        for target in self.words(targets.removesuffix("&")):
            self._call.tree.budget.spend(1 + len(prerequisites) // 20)
            if suffixes := re.fullmatch(r"(\.[a-z]{1,3})(\.[a-z]{1,3})", target):
                self.patterns.append(Rule("%" + suffixes[2], ["%" + suffixes[1]], recipe))
            elif "%" in target:
                self.patterns.append(Rule(target, prerequisites, recipe))
            else:
                stem = make_functions.stem(pattern, target) or ""
                filled = [word.replace("%", stem, 1) for word in prerequisites] if stem else prerequisites
                self.rules.setdefault(target, []).append(Rule(target, filled, recipe, stem))
                if not self.first_target and (not target.startswith(".") or "/" in target):
                    self.first_target = target
        return recipe

    def _raw(self, name: str) -> str:
        return self.variables[name] if name in self.variables else self._call.variable(name)

    def words(self, text: str) -> list[str]:
        return [word.removeprefix("./") for word in self.expand(text).split()]

    def expand(self, text: str, local: Mapping[str, str] | None = None, depth: int = 0) -> str:
        """`local` are the variables of a recipe, a loop or a call, whose values are final."""
        self._call.tree.budget.spend(1 + len(text) // 200)
        if depth > _DEEPEST:
            return UNKNOWN
        expanded = ""
        position = 0
        while (start := text.find("$", position)) >= 0:
            end = _reference_end(text, start)
            inner = text[start + 2 : end - 1] if text[start + 1 : start + 2] in ("(", "{") else text[start + 1 : end]
            expanded += text[position:start] + ("$" if inner == "$" else self._reference(inner, local or {}, depth + 1))
            position = end
            if len(expanded) > _LONGEST_VALUE:
                return UNKNOWN
        return expanded + text[position:]

    def _reference(self, inner: str, local: Mapping[str, str], depth: int) -> str:
        def expand(text: str, more: Mapping[str, str] | None = None) -> str:
            return self.expand(text, {**local, **more} if more else local, depth)

        if function := re.match(r"([a-z-]+)\s+", inner):
            match function[1], split(inner[function.end() :], ","):
                case "if", [condition, then, *otherwise]:
                    return expand(then if expand(condition).strip() else ",".join(otherwise))
                case "foreach", [name, items, *body]:
                    return " ".join(expand(",".join(body), {name.strip(): item}) for item in expand(items).split())
                case "call", [name, *arguments]:
                    numbered = {str(number): expand(each) for number, each in enumerate(arguments, 1)}
                    return expand(self._raw(expand(name).strip()), numbered)
                case name, arguments:
                    return make_functions.apply(self._call, name, list(map(expand, arguments)))
        name, _, change = expand(inner).partition(":")
        value = local[name] if name in local else expand(self._raw(name))
        old, equals, new = change.partition("=")
        if not equals:
            return value
        lead = "" if "%" in old else "%"
        return make_functions.apply(self._call, "patsubst", [lead + old, lead + new, value])


def _reference_end(text: str, start: int) -> int:
    brackets = {"(": r"[()]", "{": r"[{}]"}.get(text[start + 1 : start + 2])
    if not brackets:
        return start + 2
    depth = 0
    for match in re.compile(brackets).finditer(text, start):
        depth += 1 if match[0] in "({" else -1
        if not depth:
            return match.end()
    return len(text) + 1
