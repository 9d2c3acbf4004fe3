"""make: follows the targets of a Makefile through their prerequisites to their recipes. All count as out of date."""

import re

from intentcage.adapters.infer import marks
from intentcage.adapters.infer.call import ProgramCall, options, table
from intentcage.adapters.infer.projects import builds, make_functions
from intentcage.adapters.infer.projects.makefile import Makefile, Rule

_VALUED = "-C --directory -f --file --makefile -I -o -W"
_DEFAULT_FILES = ("GNUmakefile", "makefile", "Makefile")
_SOURCES = (".c", ".cc", ".cpp", ".s", ".S")
_MOST_TARGETS = 2000
_LONGEST_CHAIN = 2


class _Run:
    def __init__(self, call: ProgramCall, makefile: Makefile) -> None:
        self._call = call
        self._makefile = makefile
        self._phony = {word for rule in makefile.rules.get(".PHONY", ()) for word in rule.prerequisites}

    def make(self, goals: list[str]) -> None:
        """Prerequisites come first, as they may make what a later recipe names."""
        waiting: list[str | Rule] = list(goals[::-1])
        seen: set[str] = set()
        while waiting:
            self._call.tree.budget.spend()
            target = waiting.pop()
            if isinstance(target, Rule):
                self._recipe(target)
            elif target not in seen and len(seen) < _MOST_TARGETS:
                seen.add(target)
                rule = self._rule_for(target)
                self._write_target(rule)  # now, since a large build may use up the allowance before its last recipe
                waiting += [rule, *rule.prerequisites[::-1]]

    def _rule_for(self, target: str) -> Rule:
        rules = sorted(self._makefile.rules.get(target, []), key=lambda rule: not rule.recipe)
        if not any(rule.recipe for rule in rules) and target not in self._phony:
            if implicit := self._implicit(target, _LONGEST_CHAIN) or self._built_in(target, rules):
                rules.insert(0, implicit)
        prerequisites = [word for rule in rules for word in rule.prerequisites]
        recipe = [line for rule in rules for line in rule.recipe]
        return Rule(target, prerequisites, recipe, rules[0].stem if rules else "")

    def _implicit(self, target: str, chain: int) -> Rule | None:
        def can_be_had(word: str) -> bool:
            if self._call.exists(word) or word in self._makefile.rules or not marks.is_known(word):
                return True
            return chain > 0 and bool(self._implicit(word, chain - 1) or self._built_in(word, []))

        self._call.tree.budget.spend(len(self._makefile.patterns) // 10)
        for rule in self._makefile.patterns:
            if rule.recipe and (stem := make_functions.stem(rule.target, target)):
                prerequisites = [word.replace("%", stem, 1) for word in rule.prerequisites]
                anything = rule.target == "%" and not prerequisites
                if all(map(can_be_had, prerequisites)) and not (anything and self._call.exists(target)):
                    return Rule(target, prerequisites, rule.recipe, stem)
        return None

    def _built_in(self, target: str, rules: list[Rule]) -> Rule | None:
        """make's own rules compile an object, and link a program, from the source of the same name."""
        stem = target.removesuffix(".o")
        linked = any(stem + ".o" in rule.prerequisites for rule in rules)
        if linked or any(self._call.exists(stem + ending) for ending in _SOURCES):
            return Rule(target, [], ["cc $(CPPFLAGS) $(CFLAGS) $(CXXFLAGS) -o $@"])
        return None

    def _recipe(self, rule: Rule) -> None:
        if not rule.recipe:
            return
        call = self._call
        needed = " ".join(dict.fromkeys(rule.prerequisites))
        local = {"@": rule.target, "<": "".join(rule.prerequisites[:1]), "*": rule.stem} | dict.fromkeys("^+?", needed)
        local |= {name + "D": marks.dirname(local[name]) for name in "@<*"}
        local |= {name + "F": marks.basename(local[name]) for name in "@<*"}
        lines = [each for line in rule.recipe for each in self._makefile.expand(line, local).split("\n")]
        lines = [line.lstrip("@+- \t") for line in lines]
        with call.following("\n".join(["recipe", *lines])) as following:
            for script in ["\n".join(lines)] if ".ONESHELL" in self._makefile.rules else lines:
                if following.first:
                    call.script(script)
        if following.met_unknown:
            call.did_unknown(rule.target)

    def _write_target(self, rule: Rule) -> None:
        # Many Makefiles leave `.PHONY` out, and then a target such as `test` is no file to write.
        is_file = re.search(r"[./]", rule.target) or any("$@" in line for line in rule.recipe)
        if is_file and rule.recipe and rule.target not in self._phony and not self._call.is_folder(rule.target):
            self._call.write(rule.target)


def _make(call: ProgramCall) -> None:
    found = options(call.args, _VALUED, attached="-j -l -O")
    if found.has("-n --dry-run --just-print -q --question -v --version -h --help"):
        return
    call = call.within(*found.values("-C --directory"))
    call.builds()
    given = dict(word.split("=", 1) for word in found.operands if "=" in word)
    goals = [word for word in found.operands if "=" not in word and not word.isdigit()]
    if builds.build_generated(call, goals):
        return
    files = found.values("-f --file --makefile") or list(filter(call.exists, _DEFAULT_FILES))[:1]
    with call.following(f"make {files} {goals} {given}") as following:
        if following.first:
            # make hands the variables of its command line down to the makes that it starts.
            call.variables.update({name: [value] for name, value in given.items()})
            makefile = Makefile(call, given | {"MAKECMDGOALS": " ".join(goals)})
            for file in files:
                makefile.load(file)
            default = makefile.words("$(.DEFAULT_GOAL)") or makefile.first_target.split()
            _Run(call, makefile).make(goals or default)


TOOLS = table({"make gmake": _make})
