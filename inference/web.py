"""Tools that reach hosts, and the hosts in URLs."""

import re
import urllib.parse

from intentcage.inference import marks
from intentcage.inference.call import ProgramCall, options, table
from intentcage.inference.needs import MOST_HOSTS, Needs

URL = re.compile(r"\b(?:https?|wss?)://[^\s'\"`<>)]{1,2048}")

_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443, "ssh": 22, "git": 9418}
_HOST = re.compile(r"[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63}){0,16}|[0-9a-f:]{2,39}")
_CURL_OUTPUTS = "-o --output -D --dump-header -c --cookie-jar --trace --trace-ascii --stderr"
_CURL_VALUED = """-A -b -C -d -e -E -F -H -K -m -r -T -u -w -x -X -y -Y -z --cacert --cert --connect-timeout --cookie
    --data --data-binary --data-raw --data-urlencode --form --header --json --key --limit-rate --max-redirs --max-time
    --output-dir --proto --proxy --range --referer --request --resolve --retry --retry-delay --upload-file --url --user
    --user-agent --write-out"""
_WGET_VALUED = """-O --output-document -o --output-file -a -P --directory-prefix -i -t -T -U -w -e -l -A -R --header
    --post-data --post-file --timeout --tries --user --password --user-agent"""


def reach(needs: Needs, url: str) -> None:
    """A host that is only partly known is not asked for."""
    try:
        parts = urllib.parse.urlsplit(url[:2048].removeprefix("git+"))
        host = (parts.hostname or "").removesuffix(".")
        port = parts.port or _PORTS.get(parts.scheme)
    except ValueError:
        return
    own = host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")  # the sandbox's loopback is free to use
    if port and _HOST.fullmatch(host) and not own and len(needs.hosts) < MOST_HOSTS:
        needs.hosts[host, port] = None


def reach_urls(call: ProgramCall) -> None:
    for word in call.args:
        if match := re.match(r"(?:--[\w-]+=|[\w.-]+ ?@ ?)?((?:git\+)?(?:https?|wss?)://.*)", word):
            reach(call.tree.needs, match[1])


def any_program(call: ProgramCall) -> None:
    """Of a program that no table has, only its URLs and an option that is plainly an output are believed."""
    call.is_opaque()
    reach_urls(call)
    outputs = "--output --out --outfile --output-file --output-dir --out-dir --outdir"
    call.write(*options(call.args, outputs).values(outputs))


def _fetched(call: ProgramCall, words: list[str]) -> list[str]:
    """Returns the names that the URLs end in."""
    urls = [word if "://" in word else "http://" + word for word in words if "://" in word or re.search("[.:]", word)]
    for url in urls:
        reach(call.tree.needs, url)
    return [marks.basename(re.split("[?#]", url)[0].partition("://")[2].partition("/")[2]) for url in urls]


def _curl(call: ProgramCall) -> None:
    found = options(call.args, f"{_CURL_OUTPUTS} {_CURL_VALUED}")
    names = _fetched(call, found.operands + found.values("--url"))
    inside = call.within(*found.values("--output-dir"))
    inside.write(*found.values(_CURL_OUTPUTS), *(names if found.has("-O --remote-name --remote-name-all") else ()))


def _wget(call: ProgramCall) -> None:
    found = options(call.args, _WGET_VALUED)
    names = [name or "index.html" for name in _fetched(call, found.operands)]
    call.write(*found.values("-O --output-document -o --output-file -a"))
    if found.has("-r -m --recursive --mirror"):
        names = [host for host, _ in call.tree.needs.hosts]
    if not found.has("-O --output-document --spider"):
        # wget adds a query, or a number if the name is taken.
        call.within(*found.values("-P --directory-prefix")).write(*(name + marks.STAR for name in names))


TOOLS = table({"curl": _curl, "wget": _wget})
