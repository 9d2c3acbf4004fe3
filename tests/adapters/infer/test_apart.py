"""Odd, huge and hostile command lines."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from intentcage.adapters.infer import LONGEST_INPUT
from intentcage.client import IntentcageError
from intentcage.inference import marks
from intentcage.inference.choose import offered
from intentcage.inference.reading import Task, read
from intentcage.inference.shell import TOOLS
from intentcage.policy import intents, patterns
from intentcage.policy.files.load import load
from intentcage.policy.places import Places
from tests import census

BUILT_IN = load(b'version = 1\nextends = "default"', "built-in")
PIECES = r"""; | && & ( ) { } $( ` " ' > >> < <<E <<< >& <( $x ${x%a} ${x/a/b} "$@" x=a x=( * ** ? [ ] {a,b} {1..3} {} \; \ ~ . ..
    / a.txt src link - -- -c -i -o -f -t -n -C -exec -name -delete \( %s http://a.example/ http://[ a:b for in do done cd read
    clone checkout install of= é""".split()
WORDS = st.sampled_from([*PIECES, "\n", "\nE\n", "\0", "\x01", "\udcff", "\ud800"]) | st.text(max_size=4)
LINES = st.lists(st.tuples(st.sampled_from(sorted(TOOLS)), st.lists(WORDS, max_size=8)), min_size=1, max_size=3)
NAMES = st.lists(
    st.sampled_from(["a", "b", "ab", "*", "a*", "*b", "**", r"\*", "[a]", r"\x01"]), min_size=1, max_size=4
)


@settings(max_examples=400)
@given(lines=LINES, as_text=st.booleans(), prose=st.lists(WORDS | st.just("write"), max_size=6))
def test_whatever_is_inferred_from_odd_input_the_rules_grant(rules, project, lines, as_text, prose):
    words = [marks.unmarked(word) for name, arguments in lines for word in (name, *arguments)]
    task = Task(
        " ".join(words) if as_text else words,
        marks.unmarked(" ".join(prose)),
        str(project),
        str(project),
        {},
        offered(rules),
    )
    for intent in read(task).intents:
        assert intents.grant(
            BUILT_IN, Places(bytes(project), b"/root"), intent.name, intent.params, "", with_command=True
        )


@given(outer=NAMES.map("/".join), inner=NAMES.map("/".join))
def test_inference_takes_a_path_to_be_within_a_pattern_when_the_rules_do(outer, inner):
    if patterns.contains(patterns.parse(outer), patterns.parse(inner)) and "**" not in inner:
        path = "/ws/" + re.sub(r"\\x01|\\\*|\*", lambda it: {"*": marks.STAR, r"\*": "*"}.get(it[0], "\x01"), inner)
        assert marks.reaches([outer], "/ws", path)


def test_names_beyond_ascii_and_beyond_utf8_are_kept(inferred):
    assert inferred("touch é {ü,\U0010ff01} 'x\udcff'") == r'edit paths="é,ü,\\xf4\\x8f\\xbc\\x81,x\\xff"'


@pytest.mark.parametrize(
    "rest", ['x=\'eval "$x"\'; eval "$x"', "x=a;" + "x=$x$x;" * 99, "for x in {1..999}; do " * 9 + ":" + ";done" * 9]
)
def test_an_endless_command_line_keeps_what_came_before(inferred, caplog, rest):
    assert inferred(f"touch first; {rest}; touch last") == "edit paths=first"
    assert "intents may be missing" in caplog.text


def test_a_command_line_that_kills_the_parser_gets_no_intent(inferred, caplog):
    assert inferred("touch a; " + "a|" * 200_000 + "a") == ""
    assert "inferred nothing" in caplog.text


def parsers():
    children = set(census.family(os.getpid())) - {os.getpid()}
    return {pid for pid in children if b"inference.reading" in Path(f"/proc/{pid}/cmdline").read_bytes()}


def test_one_parser_serves_each_command_and_is_replaced_when_it_has_gone(inferred, caplog):
    assert inferred("touch a") == "edit paths=a"
    (first,) = parsers()
    assert (inferred("touch b"), parsers()) == ("edit paths=b", {first})
    os.kill(first, signal.SIGKILL)
    assert (inferred("touch c"), caplog.text) == ("edit paths=c", "")
    assert len(parsers() - {first}) == 1


def test_threads_each_get_their_own_answer(inferred):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(inferred, [f"touch f{n}" for n in range(24)])) == [f"edit paths=f{n}" for n in range(24)]
    assert len(parsers()) == 1


def test_input_past_the_limit_is_refused(inferred):
    with pytest.raises(IntentcageError, match="the command is too long"):
        inferred(["a" * LONGEST_INPUT])
    with pytest.raises(IntentcageError, match="the reasoning is too long"):
        inferred("true", reasoning="a" * (LONGEST_INPUT + 1))
