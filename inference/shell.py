"""Follows a shell script through its lists, pipelines, loops and redirections to the programs that it starts."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from tree_sitter import Node

from intentcage.inference import files, find, gh, git, interpreters, marks, projects, syntax, text, web, wrappers
from intentcage.inference.call import Lines, ProgramCall, options, unknown
from intentcage.inference.needs import LONGEST_PATH, Spent
from intentcage.inference.tree import HOME, WorkspaceView
from intentcage.inference.words import ShellState
from intentcage.protocol import tools

TOOLS = text.TOOLS | files.TOOLS | wrappers.TOOLS | find.TOOLS | git.TOOLS | projects.TOOLS | web.TOOLS
TOOLS |= interpreters.TOOLS | gh.TOOLS

_DEEPEST = 60
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")


class Shell:
    """Every branch counts as taken."""

    def __init__(self, tree: WorkspaceView, cwd: str, env: Mapping[str, str], rows: tools.Tools) -> None:
        self.tree = tree
        self._tools = projects.installers.of_rows(rows) | TOOLS
        self.words = ShellState(tree, cwd, self._subshell)
        self.words.variables |= {name: [marks.unmarked(value)] for name, value in env.items()}
        self._functions: dict[str, Node] = {}
        self._folders: list[str] = []
        self._depth = 0

    def program(self, argv: Sequence[str], cwd: str, stdin: Lines, env: Mapping[str, str] | None = None) -> Lines:
        if not argv:
            return []
        name = marks.basename(argv[0])
        with self._deeper(len(argv) + len(stdin) // 10 + sum(map(len, argv)) // 500), self._apart():
            self.words.variables |= {key: [value] for key, value in (env or {}).items()}
            call = ProgramCall(name, list(argv[1:]), cwd, stdin, self.tree, self, self.words.variables)
            self._enter_virtualenv(cwd, argv[0])
            for word in call.args:
                if word.startswith(("/", "../")) and len(word) <= LONGEST_PATH:
                    self.tree.read(call.path(word))
            tool = self._tools.get(name) or self._tools.get(name.rstrip("0123456789."))
            printed = (tool or web.any_program)(call)
        return unknown() if printed is None else printed

    def _enter_virtualenv(self, cwd: str, program: str) -> bool:
        """A program in a virtualenv's `bin` installs into that virtualenv."""
        folder, found, _ = program.rpartition("/bin/")
        path = self.tree.resolve(cwd, folder) if found else ""
        if not path or not (self.tree.status(path + "/pyvenv.cfg") or path in self.tree.needs.writes):
            return False
        self.words.variables["VIRTUAL_ENV"] = [path]
        return True

    def script(self, text: str, arguments: Sequence[str], cwd: str, stdin: Lines) -> Lines:
        """`arguments` begin with `$0`."""
        with self._apart():
            self.words.cwd = cwd
            self._set_arguments(arguments)
            return self._node(syntax.parse(text, self.tree.budget), stdin)

    def _set_arguments(self, arguments: Sequence[str]) -> None:
        self.words.variables |= {str(n): list(arguments[n : n + 1]) for n in range(10)} | {"@": list(arguments[1:])}

    @contextlib.contextmanager
    def _deeper(self, steps: int = 1) -> Iterator[None]:
        self.tree.budget.spend(steps)
        if self._depth >= _DEEPEST:
            raise Spent
        self._depth += 1
        yield
        self._depth -= 1

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        self.tree.budget.spend(len(self.words.variables) // 200)
        cwd = self.words.cwd
        variables = self.words.variables
        self.words.variables = dict(variables)
        yield
        self.words.cwd = cwd
        self.words.variables = variables

    def _subshell(self, node: Node, stdin: Lines | None = None) -> Lines:
        with self._apart():
            return self._all(node.named_children, stdin or unknown())

    def _all(self, nodes: Sequence[Node], stdin: Lines) -> Lines:
        return [line for node in nodes for line in self._node(node, stdin)]

    def _node(self, node: Node, stdin: Lines, redirects: Sequence[Node] = ()) -> Lines:
        """The grammar hangs redirections on a whole list or pipeline. They belong to its last command."""
        with self._deeper():
            parts = [child for child in node.named_children if child.type != "comment"]
            own = [part for part in parts if part.type in _REDIRECTS]
            match node.type:
                case "redirected_statement" if body := node.child_by_field_name("body"):
                    return self._node(body, stdin, [*own, *redirects])
                case "list" if parts:
                    earlier: list[Node] = []
                    while parts[0].type == "list" and parts[0].named_children:  # a long chain is deep on its left
                        earlier += parts[:0:-1]
                        parts = parts[0].named_children
                    *first, last = parts + earlier[::-1]
                    return self._all(first, stdin) + self._node(last, stdin, redirects)
                case "pipeline":
                    for part in parts:
                        with self._apart():
                            stdin = self._node(part, stdin, redirects if part == parts[-1] else ())
                    return stdin
                case "command":
                    return self._command(parts, stdin, [*own, *redirects])
                case kind if kind in _REDIRECTS:
                    return self._command([], stdin, [node]) or unknown()
                case _ if redirects:
                    return self._compound(node, parts, self._redirect(redirects, stdin, []))
            return self._compound(node, parts, stdin)

    def _compound(self, node: Node, parts: list[Node], stdin: Lines) -> Lines:
        variables = self.words.variables
        field = node.child_by_field_name
        match node.type:
            case "subshell":
                return self._subshell(node, stdin)
            case "command_substitution" | "process_substitution":
                self._subshell(node, stdin)
            case "variable_assignment" if name := field("name"):
                values = self.words.value(value) if (value := field("value")) else [""]
                appended = any(child.type == "+=" for child in node.children)
                variables[syntax.text(name)] = unknown() if appended else values
            case "function_definition" if (name := field("name")) and (body := field("body")):
                self._functions[syntax.text(name)] = body
            case "for_statement" if (name := field("variable")) and (body := field("body")):
                given = node.children_by_field_name("value")
                printed = []
                for word in self.words.expand(given) if given else variables.get("@", []):
                    self.words.variables[syntax.text(name)] = [word]
                    printed += self._node(body, stdin)
                return printed
            case "c_style_for_statement" if body := field("body"):
                for part in node.children_by_field_name("initializer"):
                    self._count(syntax.text(part))
                return self._node(body, stdin)
            case "while_statement":
                # Once for each line that it may read, and at least twice, so that a counter stops being known.
                return [line for read in stdin * (2 if len(stdin) == 1 else 1) for line in self._all(parts, [read])]
            case "compound_statement" if node.children and node.children[0].type == "((":
                self._count(syntax.text(node))
            case _:
                return self._all(parts, stdin)
        return []

    def _count(self, arithmetic: str) -> None:
        """Whatever it names may be any number from now on."""
        self.tree.budget.spend(len(arithmetic) // 50)
        self.words.variables |= {name: [marks.STAR] for name in re.findall(r"\w+", arithmetic) if not name.isdigit()}

    def _redirect(self, redirects: Sequence[Node], stdin: Lines, arguments: list[Node]) -> Lines:
        """Returns the new input. Words after a redirection's file are added to `arguments`."""
        for node in redirects:
            if node.type == "herestring_redirect":
                stdin = "\n".join(self.words.value(node.children[-1])).split("\n")
            elif node.type == "heredoc_redirect":
                self._redirect(node.children_by_field_name("redirect"), stdin, arguments)
                arguments += node.children_by_field_name("argument")
                bodies = [child for child in node.children if child.type == "heredoc_body"]
                marker = "".join(syntax.text(child) for child in node.children if child.type == "heredoc_start")
                for body in bodies:
                    stdin = syntax.text(body).split("\n") if set(marker) & set("'\"\\") else self.words.document(body)
            elif targets := node.children_by_field_name("destination"):
                count = 1
                while count < len(targets) and targets[count].start_byte == targets[count - 1].end_byte:
                    count += 1
                arguments += targets[count:]
                operator = "".join(child.type for child in node.children if not child.is_named)
                if targets[0].type == "process_substitution" and operator == "<":
                    stdin = self._subshell(targets[0])
                    continue
                for word in self.words.expand(targets[:count]):
                    if ">" not in operator:
                        self.tree.read(self.tree.resolve(self.words.cwd, word))
                        stdin = unknown()
                    elif word and not (operator == ">&" and word.rstrip("-").isdigit()):
                        self.tree.write(self.tree.resolve(self.words.cwd, word))
        return stdin

    def _command(self, parts: list[Node], stdin: Lines, redirects: Sequence[Node]) -> Lines:
        assignments = [part for part in parts if part.type == "variable_assignment"]
        arguments = [part for part in parts if part.type not in (*_REDIRECTS, "variable_assignment", "subshell")]
        self._all([part for part in parts if part.type == "subshell"], stdin)  # as in `time (make)`
        stdin = self._redirect(redirects, stdin, arguments)
        argv = self.words.expand(arguments)
        printed = self._builtin(argv, stdin)
        if printed is None:
            with self._apart():
                self._all(assignments, stdin)
                printed = self.program(argv, self.words.cwd, stdin)
        # The grammar puts the rest of a here-document's first line inside its node.
        for node in redirects:
            if node.type == "heredoc_redirect":
                for rest in node.named_children:
                    if rest.type == "pipeline" or rest == node.child_by_field_name("right"):
                        printed = self._node(rest, printed)
        return printed

    def _builtin(self, argv: list[str], stdin: Lines) -> Lines | None:
        """The commands that change the shell itself."""
        words = self.words
        match argv:
            case [name, *_] if name in self._functions:
                outer = {key: value for key, value in words.variables.items() if key.isdigit() or key == "@"}
                body = self._functions.pop(name)  # a function that calls itself is read once
                self._set_arguments(argv)
                printed = self._node(body, stdin)
                self._functions[name] = body
                words.variables |= outer
                return printed
            case ["cd" | "pushd" as name, *rest]:
                target = [*options(rest).operands, HOME][0]
                before = words.cwd
                words.cwd = self.tree.resolve(words.cwd, target)
                if marks.UNKNOWN in before + target:  # what follows may be at any depth
                    words.cwd = os.path.join(before, target)[:LONGEST_PATH]
                if target == "-":
                    words.cwd = words.variables.get("OLDPWD", [before])[0] or before
                words.variables["OLDPWD"] = [before]
                self._folders += [before] if name == "pushd" else []
            case ["popd", *_]:
                words.cwd = self._folders.pop() if self._folders else words.cwd
            case ["read", *rest]:
                names = options(rest, "-d -n -N -p -t -u").operands or ["REPLY"]
                words.variables |= {name: stdin[:1] if len(names) == 1 else unknown() for name in names}
            case ["let", *rest]:
                self._count(" ".join(rest))
            case ["source" | ".", file] if file.endswith("/activate") and self._enter_virtualenv(words.cwd, file):
                pass
            case ["source" | "." | "mapfile" | "readarray" | "getopts", *_]:
                words.unset = marks.UNKNOWN
            case ["eval", *rest]:
                return self._node(syntax.parse(" ".join(rest), self.tree.budget), stdin)
            case ["trap", action, *_]:
                self.script(action, [], words.cwd, stdin)
            case _:
                return None
        return []
