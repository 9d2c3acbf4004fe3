"""A dotenv file with placeholders has the names, and nothing else of the real file."""

import io
import subprocess

import pytest
from dotenv import dotenv_values
from hypothesis import given, settings
from hypothesis import strategies as st

from intentcage.broker.guards.dotenv_text import with_placeholders

TEXT = "intentcage-placeholder----------"


def values(text, *examples):
    shown = with_placeholders(text if isinstance(text, bytes) else text.encode(), [each.encode() for each in examples])
    assert b"canary" not in shown.lower()
    return dotenv_values(stream=io.StringIO(shown.decode()), interpolate=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_each_way_to_write_a_setting_keeps_its_name(encoding, ending):
    text = """A=canary # canary
# OLD=canary
# GONE="canary
# canary=1"
export B="canary é\\n
canary=two"
 C = 'canary
CANARY_KEY=canary'
D=${A}canary
SECRET_KEY=django-insecure-canary(#$%^&
E=`canary
canary=1
canary`
F=-----BEGIN KEY-----
canary
CANARY=
-----END KEY-----
set -a
G="canary" # it's canary
H=canary
canary==
canary=
EMPTY=
"""
    expected = dict.fromkeys([*"ABCDEFGH", "SECRET_KEY"], TEXT) | {"EMPTY": ""}
    assert values(text.replace("\n", ending).encode(encoding)) == expected


@pytest.mark.parametrize(
    "opening",
    [
        'A="canary',
        "A='canary",
        "A=canary\\",
        "A={",
        "A=$(cat <<END",
        "A=x'canary",
        'A: |"',
        '# A="canary',
        "A='a'\\''b",
    ],
)
def test_after_a_value_that_may_go_on_only_the_examples_names_are_kept(opening):
    text = f"FIRST=1\n\n{opening}\ncanary=1\nCANARY_TOO=canary\nKNOWN=canary\n"
    assert values(text, "KNOWN=").keys() - {"A"} == {"FIRST", "KNOWN"}
    assert b"is left out, first at line" in with_placeholders(text.encode())


def test_a_placeholder_is_of_the_values_kind_and_tells_no_more():
    one = "PORT=5000\nDB_PORT=1\nDEBUG=True\nPIN=4711\nDB=postgres://canary@x/y\nHOSTS=canary\nL=[1]\nU=canary://a\n"
    other = "PORT=1\nDB_PORT=77\nDEBUG=off\nPIN=0\nDB='postgresql://b'\nHOSTS=a,b\nL=[]\nU=x\n"
    assert values(one) == values(other)
    made_up = ["8000", "8001", "false", "1", "postgresql://localhost/placeholder", "localhost", "[]", TEXT]
    assert list(values(one).values()) == made_up


def test_an_examples_value_is_given_whether_or_not_it_is_the_real_one():
    example = 'A=guess\nB=<your key>\nPORT=your-port\nC=\nD=\'a $b\'\nE="a\\"b\nc"\nOFF=x\nUNUSED=1\n'
    rest = "B=canary\nPORT=1\nC=canary\nexport D=canary\nE=canary\nOFF=\n"
    found = values(f"A=guess\n{rest}", example, "A=later")
    assert found == values(f"A=canary\n{rest}", example)
    assert found == {"A": "guess", "B": "<your key>", "PORT": "8000", "C": TEXT, "D": "a $b", "E": 'a"b\nc', "OFF": ""}
    script = with_placeholders(rest.encode(), [example.encode()]) + b'echo "$B"; printenv D'
    assert subprocess.check_output(["sh", "-ec", script]) == b"<your key>\na $b\n"


def test_what_is_no_text_has_no_placeholders():
    assert with_placeholders(b"A=1\n\0\x01canary=1") is None


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(["canary", "CANARY_X", "=", "\n", "\r\n", " ", "#", "export ", "`", "$", "{"])))
def test_nothing_of_a_quoted_value_shows(pieces):
    for quote in "'\"":
        assert values(f"A={quote}{''.join(pieces)}{quote}\nB=canary\n").keys() == {"A", "B"}
        assert values(f"A={quote}{''.join(pieces)}\n") == {}


@pytest.mark.parametrize(
    "text",
    [
        "A='C:\\'\nB='\ncanary=one\nend'\n",
        'A="C:\\"\nB="\ncanary=one\nend"\n',
        f"A={'Q' * 64}\ncanary0123== # a comment\n",
        f"A={'Q' * 64}\n{'Q' * 64}\nCANARY=\n",
        f"A={'Q' * 64}\nCANARY= # a comment\n",
    ],
)
def test_no_part_of_a_value_that_another_parser_reads_on_shows_as_a_name(text):
    assert values(f"EMPTY= # none\n{text}").keys() - {"A"} == {"EMPTY"}


@pytest.mark.parametrize("rest", ["canary==;Suffix=core", "x7CanaryQ9=next", "9canary=1", "qZ_canary7Rt-x=1&b=2"])
def test_the_rest_of_a_value_that_was_wrapped_without_quotes_is_no_name(rest):
    wrapped = f"A=Protocol=https;AccountKey={'Qz7' * 12}\n"
    assert values(f"{wrapped}{rest}\nB=1\n").keys() == {"A", "B"}
    for name in ("S3_BUCKET", "E2E_URL", "OAUTH2_ID", "spring.datasource.url", "apiKey", "ConnectionStrings__Main"):
        assert values(f"{wrapped}{name}=1\n").keys() == {"A", name}
