"""Expands the words of a command line as a shell would, with marks for what only running it could tell."""

import fnmatch
import re
from collections.abc import Callable, Sequence

from tree_sitter import Node

from intentcage.inference import marks, syntax
from intentcage.inference.call import Lines
from intentcage.inference.marks import STAR, UNKNOWN
from intentcage.inference.needs import LONGEST_PATH, MOST_WORDS
from intentcage.inference.tree import HOME, TooMany, WorkspaceView

# Until a word is finished, the characters that no quote protects are kept apart from those that one does.
_SPECIAL = "*?[]{},"
_ACTIVE = "".join(chr(0xD810 + n) for n in range(len(_SPECIAL)))
_ANY, _ONE, _OPEN, _CLOSE, _LEFT, _RIGHT, _COMMA = list(_ACTIVE)
_BREAK = "\ud820"
_ACTIVATE = str.maketrans(_SPECIAL, _ACTIVE)
_DEACTIVATE = str.maketrans(_ACTIVE + _BREAK, _SPECIAL + " ")
_BRACES = re.compile(f"{_LEFT}([^{_LEFT}{_RIGHT}]*){_RIGHT}")
_RANGE = re.compile(r"(\d{1,9})\.\.(\d{1,9})|([a-zA-Z])\.\.([a-zA-Z])")
_PARAMETER = re.compile(r"\$\{(\w+|[@*])(?:\[[@*]\])?(?:(%%?|##?|//?|:?[-=?]|,,|\^\^)(.*))?\}", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "0": "\n"}
_SET_BY_THE_SHELL = ("$", "?", "!", "#", "RANDOM", "SECONDS", "EPOCHSECONDS", "BASHPID", "UID", "USER", "HOSTNAME")
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")


def unescaped(text: str) -> str:
    """As printf and `$'...'` read it. A NUL separates names as a new line does."""
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), text)


def sequence(first: str, last: str) -> list[str]:
    if not first.isdigit():
        return [chr(code) for code in range(ord(min(first, last)), ord(max(first, last)) + 1)]
    low, high = sorted((int(first), int(last)))
    width = len(first) if first.startswith("0") else 0
    return [f"{number:0{width}}" for number in range(low, high + 1)] if high - low < MOST_WORDS else [STAR]


def _trimmed(value: str, operator: str, glob: str) -> str:
    cuts = range(len(value) + 1)
    for cut in cuts if operator in ("#", "%%") else reversed(cuts):
        gone, kept = (value[:cut], value[cut:]) if operator[0] == "#" else (value[cut:], value[:cut])
        if fnmatch.fnmatchcase(gone, glob):
            return kept
    return value


def _operated(value: str, operator: str, operand: str) -> str:
    if operator[-1] in "-=":
        return value or operand
    if operator in (",,", "^^"):
        return value.lower() if operator == ",," else value.upper()
    if operator[0] in "%#" and len(value) <= 512 and len(operand) <= 64:
        return _trimmed(value, operator, operand)
    old, _, new = operand.partition("/")
    if operator[0] == "/" and marks.is_known(value + marks.from_glob(old)) and old[:1] not in "#%":
        return value.replace(old, new[:255], -1 if operator == "//" else 1) if len(value) <= LONGEST_PATH else UNKNOWN
    return value if operator[-1] == "?" else UNKNOWN


class ShellState:
    """The variables and the folder of one shell."""

    def __init__(self, tree: WorkspaceView, cwd: str, substitute: Callable[[Node], Lines]) -> None:
        self.tree = tree
        self.cwd = cwd
        self._substitute = substitute
        self.variables: dict[str, list[str]] = {"HOME": [HOME], "TMPDIR": ["/tmp"]}
        self.variables |= {name: [STAR] for name in _SET_BY_THE_SHELL}
        # A sandbox's environment is clean, so a variable that nothing set is empty, until some file is sourced.
        self.unset = ""

    def expand(self, nodes: Sequence[Node]) -> list[str]:
        joined = ""
        end = -1
        for node in nodes:  # the grammar sometimes gives one word as several nodes
            if node.start_byte != end:
                joined += _BREAK
            joined += self._piece(node, quoted=False)
            end = node.end_byte
        fields = [self._home(word) for field in joined.split(_BREAK) if field for word in self._braces(field)]
        self.tree.budget.spend(len(fields))
        return [word for field in fields for word in self._glob(field)]

    def value(self, node: Node) -> list[str]:
        """The value of an assignment, which is neither split nor matched against files."""
        if node.type == "array":
            return self.expand(node.named_children)
        return [self._home(self._piece(node, quoted=True)).translate(_DEACTIVATE).replace("\0", "")]

    def document(self, body: Node) -> Lines:
        return self._between(body, 0).translate(_DEACTIVATE).split("\n")

    def _home(self, word: str) -> str:
        return HOME + word[1:] if word == "~" or word.startswith("~/") else word

    def _piece(self, node: Node, *, quoted: bool) -> str:
        text = syntax.text(node)
        self.tree.budget.spend(1 + len(text) // 1000)
        match node.type:
            case "raw_string":
                return "\0" + text[1:-1]  # a NUL keeps an empty word, and a quoted tilde
            case "ansi_c_string":
                return "\0" + unescaped(text[2:-1])
            case "string":
                return "\0" + self._between(node, 1)
            case "concatenation" | "command_name" | "translated_string":
                return "".join(self._piece(child, quoted=quoted) for child in node.children)
            case "process_substitution":
                self._substitute(node)
                return "/dev/fd/63"
            case kind if kind in _EXPANSIONS:
                return self._expansion(node, quoted=quoted)
        return re.sub(r"\\\n|\\(.)|[^\\]+", lambda m: m[1] or m[0].replace("\\\n", "").translate(_ACTIVATE), text)

    def _between(self, node: Node, margin: int) -> str:
        """Text in double quotes or a here-document. The grammar has no nodes for some of it, such as new lines."""
        raw = node.text or b""
        pieces = []
        start = margin
        for child in [*(child for child in node.children if child.type in _EXPANSIONS), None]:
            lead = len(child.text or b"") - len((child.text or b"").lstrip()) if child else 0
            end = child.start_byte - node.start_byte + lead if child else len(raw) - margin
            pieces.append(re.sub(r'\\\n|\\([$`"\\])', r"\1", syntax.decoded(raw[start:end])))
            if child:
                pieces.append(self._expansion(child, quoted=True))
                start = child.end_byte - node.start_byte
        return "".join(pieces)

    def _expansion(self, node: Node, *, quoted: bool) -> str:
        text = syntax.text(node).strip()
        if node.type == "command_substitution":
            values = ["\n".join(self._substitute(node)).rstrip("\n")]
        elif node.type == "arithmetic_expansion":
            values = [STAR]
        elif match := _PARAMETER.fullmatch(text if text.startswith("${") else f"${{{text[1:]}}}"):
            values = self._variable(match[1])
            if match[2]:
                operand = re.sub(r"""\\(.)|["']""", r"\1", match[3])
                self.tree.budget.spend(10 * len(values))
                values = [UNKNOWN] if set(operand) & set("$`") else [_operated(v, match[2], operand) for v in values]
        else:
            values = self.variables.get(text[1:], [UNKNOWN])
        joined = _BREAK.join(values)
        self.tree.budget.spend(len(joined) // 50)
        return joined if quoted else re.sub(r"[ \t\n]+", _BREAK, joined).translate(_ACTIVATE)

    def _variable(self, name: str) -> list[str]:
        return [self.cwd] if name == "PWD" else self.variables.get("@" if name == "*" else name, [self.unset])

    def _braces(self, word: str) -> list[str]:
        done = []
        waiting = [word]
        while waiting:
            self.tree.budget.spend(1 + len(word) // 200)
            if not (match := _BRACES.search(word := waiting.pop())):
                done.append(word)
                continue
            if limits := _RANGE.fullmatch(match[1]):
                choices = sequence(*filter(None, limits.groups()))
            else:
                choices = match[1].split(_COMMA) if _COMMA in match[1] else [f"{{{match[1]}}}"]
            if len(choices) > 1 and len(done) + len(waiting) + len(choices) > MOST_WORDS:
                choices = [UNKNOWN if "/" in match[1] else STAR]
            waiting += [word[: match.start()] + choice + word[match.end() :] for choice in reversed(choices)]
        return done

    def _glob(self, word: str) -> list[str]:
        word = word.replace("\0", "")
        if not set(word) & {_ANY, _ONE, _OPEN} or len(word) > LONGEST_PATH:
            return [word.translate(_DEACTIVATE)]
        if marks.is_known(word):
            try:
                pattern = re.sub(r"[*?[]", r"[\g<0>]", word).translate(_DEACTIVATE).replace("[^", "[!")
                if found := self.tree.glob(self.cwd, pattern):
                    return found
            except TooMany:
                word = re.sub(f"{_ONE}|{_OPEN}[^{_CLOSE}]*{_CLOSE}", _ANY, word)
        # The command line may yet make what this matches.
        return [word.replace(_ANY, STAR).translate(_DEACTIVATE)]
