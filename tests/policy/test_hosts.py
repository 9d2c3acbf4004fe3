"""Private and metadata addresses are tested here, on the pure functions. No packet is ever sent to one."""

import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from intentcage.daemon.indexes import Indexes
from intentcage.policy import hosts
from intentcage.policy.files.load import built_in, load
from intentcage.policy.intents import Refusal, grant
from intentcage.policy.places import Places
from intentcage.protocol.messages import Index

PLACES = Places(b"/w", b"/h", indexes=Indexes([Index("npm", "https://index.example")]).patterns)
METADATA = [
    "169.254.169.254",
    "::ffff:169.254.169.254",
    "64:ff9b::a9fe:a9fe",
    "2002:a9fe:a9fe::",
    "fd00:ec2::254",
    "100.100.100.200",
    "168.63.129.16",
    "fe80::1",
]
PRIVATE = [
    "10.0.0.1",
    "172.16.0.1",
    "192.168.1.1",
    "100.64.0.1",
    "127.0.0.1",
    "0.0.0.0",
    "::",
    "::1",
    "::127.0.0.1",
    "::ffff:10.0.0.1",
    "fc00::1",
    "fec0::1",
    "224.0.0.1",
    "255.255.255.255",
    "192.0.0.192",
    "198.18.0.3",
    "2001::1",
    "64:ff9b:1::a00:1",
]


def reach(name, rules=None, **params):
    return grant(rules or built_in(), PLACES, name, params, "", with_command=False).reach


@pytest.mark.parametrize("text", METADATA + PRIVATE)
def test_an_address_that_is_not_public_is_refused_unless_a_rule_names_it(text):
    address, everything = ipaddress.ip_address(text), reach("fetch", hosts=["*:*"])
    assert not everything.covers(str(address), 80) and not everything.may_reach("a.example", address, 80)
    with pytest.raises(Refusal):
        reach("fetch", hosts=[hosts.join(text, 80)])
    rules = load(
        f'version = 1\n[intent.all]\nconnect = ["0.0.0.0/0", "[::/0]"]\n[intent.one]\nconnect = ["[{text}]"]'.encode(),
        "",
    )
    assert not reach("all", rules).may_reach("a.example", address, 80)
    assert reach("one", rules).may_reach("a.example", address, 80)
    for index in ("index.example", "pypi.org"):
        assert reach("install").may_reach(index, address, 443) == (text in PRIVATE)
    assert not reach("fetch", hosts=["pypi.org"]).may_reach("pypi.org", address, 443)


@pytest.mark.parametrize("text", ["93.184.216.34", "2606:2800:220:1::1", "::ffff:8.8.8.8"])
def test_a_public_address_is_allowed(text):
    assert reach("fetch", hosts=["*"]).may_reach("a.example", ipaddress.ip_address(text), 80)


@pytest.mark.parametrize(
    "text",
    [
        "2130706433",
        "0x7f.1",
        "017700000001",
        "127.1",
        "localhost",
        "a..b",
        "a b",
        "*a.com",
        "a.*",
        "a:0",
        "a:99999",
        "10.0.0.1/8",
        "http://a",
        "a/b",
        "",
        "a\n",
    ],
)
def test_what_is_no_host_is_refused(text):
    with pytest.raises(ValueError, match="the host"):
        hosts.parse(text)


def test_a_name_means_the_same_in_any_spelling():
    assert {hosts.parse(text) for text in ("Bücher.Example.", "xn--bcher-kva.example")} == {
        hosts.HostPattern("xn--bcher-kva.example")
    }


names = st.sampled_from(["a.com", "b.a.com", "ba.com", "host.internal", "8.8.8.8", "8.8.4.4", "10.0.0.1", "2600::1"])
wider = st.sampled_from(["*", "*.com", "*.a.com", "*.internal", "8.8.0.0/16", "8.0.0.0/6", "0.0.0.0/0", "2600::/16"])
patterns = st.builds(
    lambda host, port: hosts.parse((f"[{host}]" if ":" in host else host) + port),
    names | wider,
    st.sampled_from(["", ":*", ":80", ":1-100"]),
)


@given(patterns, patterns, st.lists(st.tuples(names, st.sampled_from([22, 80, 443, 8080])), min_size=12, max_size=12))
def test_a_host_within_another_reaches_no_further(outer, inner, samples):
    assert hosts.parse(str(outer)) == outer
    if outer.contains(inner):
        assert all(outer.covers(*sample) for sample in samples if inner.covers(*sample))
