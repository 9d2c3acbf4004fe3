"""Reads a model's reasoning: its intent blocks, and what its prose says that a program will do."""

import re

from intentcage.inference import marks, web
from intentcage.inference.needs import Chore
from intentcage.inference.tree import WorkspaceView
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import MOST_INTENTS, Intent
from intentcage.protocol.words import parse_intent

_PROSE_READ = 4000
_LONGEST_WHY = 300
_OPENING = re.compile(r"<intents?>|^[ \t]{0,16}```intents?[ \t\r]*$", re.MULTILINE)
_CLAUSE_END = re.compile(r"[.!?;:,](?:\s+|$)(?=\D|$)|\n|\b(?:but|then)\b")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")
_DENIAL = re.compile(r"\b(?:not|never|without|avoid|instead of|rather than|no need)\b|n['\u2019]t\b", re.IGNORECASE)
_WRITES = re.compile(
    r"(?:re|over)?writ(?:e|es|ing|ten)|(?:sav|creat|updat|delet|remov|(?:re)?generat|produc|stor|chang)(?:e|es|ing)"
    r"|(?:edit|append|output|export|dump)(?:s|ing)?|modif(?:y|ies|ying)|saved|stored"
)
_FETCHES = re.compile(r"(?:download|fetch|call|request)(?:s|ing)?|quer(?:y|ies|ying)|scrap(?:e|es|ing)")
_READS = re.compile(r"(?:read|load|run|check|inspect)(?:s|ing|ning)?|from|using|with|based|of|by")
_PATH = re.compile(r"/?(?:[\w.*-]+/)+[\w.*-]*|[\w*-][\w.*-]+\.[A-Za-z]\w{0,7}|\w\.[a-z]\w{1,7}|\.[a-z]\w+")


def block(reasoning: str) -> list[Intent] | None:
    """The intents of all blocks, or None if there is no block. An empty block asks for nothing."""
    lines: list[str] = []
    position = 0
    while opening := _OPENING.search(reasoning, position):
        end = reasoning.find("```" if "`" in opening[0] else "</" + opening[0][1:], opening.end())
        if end < 0:
            break
        lines += [line for line in map(str.strip, reasoning[opening.end() : end].split("\n")) if line[:1] not in "#"]
        position = end + 3
    if len(lines) > MOST_INTENTS:
        raise IntentcageError(f"the intent blocks have {len(lines)} intents, and a command takes {MOST_INTENTS}")
    return [parse_intent(line, None) for line in lines] if position else None


def why(reasoning: str) -> str | None:
    """The last sentence of prose, which is usually the one about the next step."""
    prose = re.sub(r"(?s)```.*?```|<(intents?)>.*?</\1>", "\n", reasoning[-_PROSE_READ:])
    sentences = [sentence.strip() for sentence in _SENTENCE_END.split(prose) if sentence.strip()]
    return sentences[-1][:_LONGEST_WHY] if sentences else None


def read_prose(reasoning: str, tree: WorkspaceView, cwd: str) -> None:
    """A path counts after a verb of writing, and a URL after one of fetching, unless the clause denies it."""
    for clause in _CLAUSE_END.split(re.sub(r"(?s)```.*?```", "\n", reasoning[-_PROSE_READ:])):
        writing = fetching = wrote = False
        for token in _DENIAL.split(clause)[0].split():
            word = token.strip("`'\"()[]<>").removesuffix(".")
            lower = word.lower()
            if _WRITES.fullmatch(lower):
                writing = wrote = True
            elif _FETCHES.fullmatch(lower):
                writing = False
                fetching = True
            elif _READS.fullmatch(lower):
                writing = False
            elif lower in ("to", "into", "as"):
                writing = wrote or fetching
            elif web.URL.match(word):
                if fetching:
                    web.reach(tree.needs, word)
            elif writing and len(word) < 256 and _PATH.fullmatch(word):
                path = tree.resolve(cwd, word.replace("**", marks.DEEP).replace("*", marks.STAR))
                # "and/or" is no path, and prose is too loose a reason for the whole workspace.
                if ("." in word or word.endswith("/") or tree.status(path)) and not marks.covers(
                    path, tree.workspace + "/\0"
                ):
                    tree.write(path)
        if re.search(r"(?i)\b(?:build|compile|run)s? the (?:project|code|tests)\b", _DENIAL.split(clause)[0]):
            tree.needs.jobs[Chore.BUILD] = None
