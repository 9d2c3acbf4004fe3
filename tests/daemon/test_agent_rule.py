"""The intent of a whole agent's own process."""

import pytest

from intentcage.daemon import agent_rule
from intentcage.policy import hosts
from intentcage.policy.network import Level, NetworkRules


@pytest.mark.parametrize("model", ["169.254.169.254:80", "[fd00:ec2::254]:80", "*.example.com:443", "10.0.0.0/8:443"])
def test_a_model_is_one_host_and_no_metadata_address(model):
    assert agent_rule.own_rule(["10.0.0.5:443"], b"/desk", NetworkRules()).reach.models
    with pytest.raises(ValueError, match=r"not one host|metadata"):
        agent_rule.own_rule([model], b"/desk", NetworkRules())


def test_only_the_listed_providers_are_reached():
    listed = NetworkRules(Level.LISTED, hosts=(hosts.parse("a.example.com"),))
    reach = agent_rule.own_rule(["b.example.com:443", "a.example.com:443"], b"/desk", listed).reach
    assert reach.hosts == reach.models == (hosts.parse("a.example.com:443"),)
