"""The test vectors of docs/intents.md."""

import json

import msgspec
import pytest

from intentcage.client import Client, IntentcageError, IntentRefused, LeaseEnded
from intentcage.policy import hosts, patterns
from intentcage.policy.matcher import Matcher
from intentcage.policy.places import IMAGINED
from intentcage.protocol.messages import Intent
from intentcage.protocol.units import parse_duration
from intentcage.protocol.words import format_intent, parse_intent
from tests.support import ROOT, eventually, records, scratch

VECTORS = json.loads((ROOT / "docs/intents.json").read_text())


def each(key):
    return pytest.mark.parametrize("vector", VECTORS[key], ids=lambda vector: str(vector)[:60])


def path(text):
    return IMAGINED.bind(patterns.parse(text))


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(inner)}" for key, inner in value.items()) + "}"
    return json.dumps(value)


@pytest.fixture(scope="module")
def cage():
    with scratch() as folder:
        (folder / "rules.toml").write_text(f"version = 1\nintent = {toml(VECTORS['rules'])}")
        with Client.embedded(folder / "rules.toml") as client:
            yield client


@each("texts")
def test_text(vector):
    if vector["intent"] is None:
        with pytest.raises(IntentcageError):
            parse_intent(vector["text"])
    else:
        intent = msgspec.convert({"params": {}} | vector["intent"], Intent)
        assert parse_intent(vector["text"]) == intent == parse_intent(format_intent(intent), intent.why)


@each("durations")
def test_duration(vector):
    if vector["seconds"] is None:
        with pytest.raises(ValueError, match="is not a duration"):
            parse_duration(vector["text"])
    else:
        assert parse_duration(vector["text"]) == vector["seconds"]


@each("paths")
def test_path(vector):
    matcher = Matcher([(path(vector["pattern"]), True)])
    assert [x for x in vector["covers"] + vector["misses"] if matcher.covering(x.encode())] == vector["covers"]


@each("bad_paths")
def test_bad_path(vector):
    with pytest.raises(ValueError, match="pattern"):
        path(vector)


@each("bad_hosts")
def test_bad_host(vector):
    with pytest.raises(ValueError, match="the host"):
        hosts.parse(vector)


@each("within")
def test_within(vector):
    parse, contains = {"path": (path, patterns.contains), "host": (hosts.parse, hosts.HostPattern.contains)}[
        vector["kind"]
    ]
    ceiling = parse(vector["ceiling"])
    assert [x for x in vector["inside"] + vector["outside"] if contains(ceiling, parse(x))] == vector["inside"]


@each("grants")
def test_grant(vector, box, log):
    if vector["seconds"] is None:
        with pytest.raises(IntentRefused):
            box.declare(vector["intent"])
    else:
        box.declare(vector["intent"])
        assert records(log, "intent.granted")[0]["ttl"] == vector["seconds"]


@each("mandates")
def test_mandate(vector, cage, ws):
    with cage.sandbox(ws, mandate=vector.get("mandate", []), task=vector.get("task")) as box:
        for intent in vector["inside"]:
            box.declare(intent).revoke()
        for intent in vector["outside"]:
            with pytest.raises(IntentRefused) as refused:
                box.declare(intent)
            assert refused.value.rule == "mandate"


@each("lives")
def test_life(vector, box, ws, log):
    (ws / "notes").mkdir()
    shell = box.spawn(["bash"])
    lease = box.declare(vector["intent"], shell)

    def tried(line, otherwise):
        shell.stdin.write(f"if {line}; then echo ok; else echo {otherwise}; fi\n".encode())
        return shell.stdout.readline().decode().strip()

    def renew(duration):
        try:
            lease.renew(duration)
        except IntentcageError as problem:
            return {IntentRefused: "refused", LeaseEnded: "ended"}[type(problem)]
        return "ok"

    def end(how):
        {"revoke": lease.revoke, "wait": list, "exit": shell.communicate, "close": box.close}[how]()
        return eventually(lambda: records(log, "lease.ended"))[0]["cause"]

    verbs = {
        "open": lambda name: tried(f"exec 3>>{name}", "denied"),
        "write": lambda text: tried(f"echo {text} >&3", "fails"),
        "renew": renew,
        "end": end,
    }
    assert [[verb, argument, verbs[verb](argument)] for verb, argument, _ in vector["steps"]] == vector["steps"]
    written = "".join(file.read_text() for file in (ws / "notes").iterdir()).split()
    assert written == [text for verb, text, outcome in vector["steps"] if (verb, outcome) == ("write", "ok")]
