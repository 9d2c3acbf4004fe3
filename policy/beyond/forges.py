"""The API of GitHub, for the host of a repository's remote: where it is, and which requests only read."""

from intentcage.policy import hosts, patterns
from intentcage.policy.hosts import HostPattern
from intentcage.policy.network import READING_METHODS, Operation, RequestRule

READ = "read"
WRITE = "write"

NONE_USABLE = (
    "gh has no login for the host of any remote that the repository had. Run `gh auth login` outside the sandbox, "
    "and start a new one"
)

_ALL_METHODS = frozenset({*READING_METHODS, "POST", "PUT", "PATCH", "DELETE"})


def _is_hosted(forge: str) -> bool:
    """GitHub's own service has hosts for its API. A company's server has it beneath /api."""
    return forge == "github.com" or forge.endswith(".ghe.com")


def api_hosts(forge: str, *, writing: bool) -> list[HostPattern]:
    names = [f"api.{forge}", *([f"uploads.{forge}"] if writing else [])] if _is_hosted(forge) else [forge]
    return [hosts.parse(f"{name}:443") for name in names]


def requests(forge: str, *, writing: bool) -> list[RequestRule]:
    top = patterns.parse("/" if _is_hosted(forge) else "/api")
    every = api_hosts(forge, writing=writing)
    if writing:
        return [RequestRule(host, _ALL_METHODS, (top,)) for host in every]
    graphql = patterns.parse("/graphql").beneath(top)
    return [
        RequestRule(every[0], READING_METHODS, (top,)),
        RequestRule(every[0], frozenset({"POST"}), (graphql,), graphql=frozenset({Operation.QUERY})),
    ]
