"""Whether a command of gh reads or changes something at the forge. It only chooses the intent: the relay judges."""

import re

from intentcage.inference.call import ProgramCall, options, table
from intentcage.policy.beyond.forges import READ, WRITE

_GROUPS = "pr issue repo release run workflow gist label project ruleset secret variable cache org ssh-key gpg-key"
_READING = "list ls view status checks diff checkout co download watch get check clone field-list item-list verify"
_FIELDS = "-f -F --field --raw-field --input"
_VALUED = f"-R --repo -X --method -H --header -q --jq -t --template -p --preview --hostname --cache {_FIELDS}"


def _gh(call: ProgramCall) -> None:
    """Aliases and extensions are left to leases on use."""
    call.is_opaque()
    found = options(call.args, _VALUED)
    group, verb, *_ = [*found.operands, "", ""]
    if found.has("--help"):
        return
    if group == "api" and verb == "graphql":
        writes = any(re.match(r"query=\s*mutation\b", field) for field in found.values(_FIELDS))
    elif group == "api":
        writes = found.value("-X --method", "POST" if found.has(_FIELDS) else "GET").upper() not in ("GET", "HEAD")
    elif group in _GROUPS.split() and verb:
        writes = verb not in _READING.split()
    elif group in ("search", "status") or (group, verb) == ("auth", "status"):
        writes = False
    else:
        return
    call.tree.needs.forge = WRITE if writes else call.tree.needs.forge or READ


TOOLS = table({"gh": _gh})
