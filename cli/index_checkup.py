"""What `intentcage doctor` says of the caller's package indexes. It asks each from a sandbox, under `install`."""

import os
import urllib.parse
from collections.abc import Iterator

from intentcage.client import Sandbox, packages
from intentcage.daemon.linux.probes.checkup import Finding, Health
from intentcage.protocol import tools
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import MOST_INDEXES

_SECONDS = 10
# For a tool with no index of its own, if the current folder has one of its manifests.
_PUBLIC = {name: (row.probe, row.manifests) for name, row in tools.built_in().items() if row.probe}
_SMALL_PAGES = {
    role: row.small_page
    for name, row in tools.built_in().items()
    for role in {name, *(rule.role for rule in row.index.values())} - {tools.OTHER}
}
_ASK = f"""
import concurrent.futures, sys, urllib.request

class NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_):
        return None

def ask(url):
    try:
        request = urllib.request.Request(url, method="HEAD")
        return urllib.request.build_opener(NoRedirects).open(request, timeout={_SECONDS}).status
    except Exception as problem:
        return getattr(problem, "code", None) or " ".join(str(getattr(problem, "reason", problem)).split())

for answer in concurrent.futures.ThreadPoolExecutor({MOST_INDEXES}).map(ask, sys.argv[1:]):
    print(answer)
"""


def _indexes() -> dict[str, str]:
    """Each URL, with its tool."""
    given = [index for index in packages.configured(os.environ, os.getcwd()).indexes if index.url][:MOST_INDEXES]
    of_the_system = [name for name, row in tools.built_in().items() if row.of_the_system]
    found = {index.url: index.tool for index in reversed(given) if index.tool not in of_the_system}
    for tool, (url, manifests) in _PUBLIC.items():
        if tool not in {index.tool for index in given} and any(map(os.path.exists, manifests)):
            found[url] = tool
    return found


def _finding(url: str, answer: str, reasons: list[str]) -> Finding:
    if reasons:
        return Finding(Health.WARN, f"{url} is refused: {reasons[0]}")
    if answer in ("401", "403"):
        return Finding(Health.WARN, f"{url} answers {answer}", "Put its login in your tool's own settings.")
    if not answer.isdigit() or int(answer) == 407 or int(answer) >= 500:
        fix = "Check that your tool reaches it outside, and the `proxy` and `dns` under [network]."
        return Finding(Health.WARN, f"{url} cannot be reached from a sandbox: {answer}", fix)
    return Finding(Health.OK, f"{url} answers under `install`")


def findings(box: Sandbox) -> Iterator[tuple[str, Finding]]:
    if not (indexes := _indexes()):
        return
    pages = [f"{url.rstrip('/')}/{_SMALL_PAGES.get(tool, '')}" for url, tool in indexes.items()]
    try:
        result = box.run(["python3", "-I", "-c", _ASK, *pages], intents=["install"], timeout=3 * _SECONDS)
        if len(answers := os.fsdecode(result.stdout).splitlines()) != len(pages):
            raise IntentcageError("python3 did not run to its end in a sandbox")
    except IntentcageError as problem:
        yield "the indexes", Finding(Health.SKIP, f"they could not be tried: {problem}")
        return
    for (url, tool), answer in zip(indexes.items(), answers, strict=True):
        host = urllib.parse.urlsplit(url).hostname
        reasons = [each.reason for each in result.denials if each.target.split("/")[0].split(":")[0] == host]
        yield "an index" if tool == "other" else f"index of {tool}", _finding(url, answer, reasons)
