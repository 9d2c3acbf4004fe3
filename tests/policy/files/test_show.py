"""Rules that are written out load to the same rules, and the schema says what the loader does."""

import tomllib
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from intentcage.policy.files import show, spelling
from intentcage.policy.files.document import Table
from intentcage.policy.files.load import BUILT_IN, built_in, built_in_text, load
from intentcage.policy.files.load_rulebook import load_rulebook
from intentcage.policy.files.schema import schema
from intentcage.policy.files.source import RulesError
from intentcage.policy.patterns import Pattern

EVERYTHING = Path(__file__).with_name("everything.toml").read_bytes()
TEXTS = pytest.mark.parametrize("raw", [EVERYTHING, *map(built_in_text, BUILT_IN)], ids=["everything", *BUILT_IN])
VALIDATOR = jsonschema.Draft7Validator(schema())


@TEXTS
def test_shown_rules_load_to_the_same_rules(raw):
    rules = load(raw, "r.toml")
    assert replace(load(show.render(rules).encode(), "shown"), digest=rules.digest) == rules


@given(st.text("ab1-{},[]?!$%~*\\ '\"\n\u202eé:C", min_size=1, max_size=8))
def test_any_name_can_be_spelt_in_a_rule(name):
    pattern = Pattern(((name.encode(),), (b"x",)), "workspace")
    (text,) = tomllib.loads(show.table("t", {"read": [show.spelt(pattern)]}))["t"]["read"]
    assert spelling.template(())(text).pattern == pattern


def test_a_proxys_password_is_not_shown():
    rules = load(b'version = 1\n[network]\nproxy = "http://me:hunter2@proxy.example.com:3128"', "r.toml")
    assert "hunter2" not in show.render(rules) and "hunter2" in show.render(rules, secrets=True)


def test_an_intents_rights_are_spelt_as_in_its_rule():
    assert show.rights(built_in().intents["commit"]) == {"write": ["{git}/**", "**/.git/**", "**/.hg/**", "**/.jj/**"]}


@TEXTS
def test_the_schema_takes_what_the_loader_takes(raw):
    VALIDATOR.check_schema(schema())
    VALIDATOR.validate(tomllib.loads(raw.decode()))
    VALIDATOR.validate(tomllib.loads(show.render(load(raw, "r.toml"))))


def test_each_table_has_the_same_keys_in_the_schema_as_in_the_loader(monkeypatch):
    class Reader:
        real, read = staticmethod(str), staticmethod(lambda _: b"version = 1")

    known = {}
    monkeypatch.setattr(Table, "only", lambda table, *keys: known.update({table._keys: set(keys)}))
    load_rulebook(EVERYTHING + b'[callers.a]\nusers = ["1"]\nrules = "a.toml"', "r.toml", Reader)
    assert len(known) > 20
    for keys, names in known.items():
        entry = schema()
        for key in keys:
            entry = entry.get("properties", {}).get(key) or entry["additionalProperties"]
            entry = entry.get("anyOf", [entry])[0]
        assert set(entry["properties"]) == names, keys


def test_a_value_of_the_wrong_kind_fails_both():
    lines = show.render(load(EVERYTHING, "r.toml")).split("\n")
    # The first of each key, of those that fit on a line.
    places = {
        line.partition(" = ")[0]: n for n, line in reversed(list(enumerate(lines))) if " = " in line and line[-1] != "["
    }
    assert len(places) > 40
    for key, number in places.items():
        text = "\n".join([*lines[:number], f"{key} = [1]", *lines[number + 1 :]])
        assert not VALIDATOR.is_valid(tomllib.loads(text)), key
        with pytest.raises(RulesError):
            load(text.encode(), "r.toml")
