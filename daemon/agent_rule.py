"""The intent that only the sandbox of a whole agent has. With it the agent reaches its models and its tools."""

from collections.abc import Iterable

from msgspec.structs import replace

from intentcage.policy import hosts
from intentcage.policy.network import NetworkRules, Reach
from intentcage.policy.rules import IntentRule, Rules
from intentcage.protocol.messages import OWN_INTENT

_SECONDS = 30 * 86400.0


def own_rule(models: Iterable[str], tools: bytes, network: NetworkRules) -> IntentRule:
    """It has no label, since all that the agent reads goes to its model in any case. Raises ValueError."""
    reached = tuple(dict.fromkeys(map(hosts.parse, models)))
    for host in reached:
        if "*" in host.name or (host.network and host.network.num_addresses > 1):
            raise ValueError(f"{host} is not one host")
        if host.network and hosts.is_metadata(host.network.network_address):
            raise ValueError(f"{host} is a metadata address")
    # An agent may have keys for providers that it does not use. If none is listed, the refusal names the first.
    reached = tuple(filter(network.admits, reached)) or reached
    return IntentRule(
        name=OWN_INTENT,
        about="For the process of the agent alone: reach its model and its tools",
        reach=Reach(hosts=reached, sockets=(tools,), models=reached),
        mandate=True,
        ttl=_SECONDS,
        max_ttl=_SECONDS,
    )


def with_rule(rules: Rules, rule: IntentRule) -> Rules:
    return replace(rules, intents=rules.intents | {rule.name: rule})
