import random
import shlex

from intentcage.daemon.sandbox import shells
from tests.support import ok

PIECES = ['"', "'", "\\", "\n", "$'", "`", " ", "é", "\t", ")", "]", "\ndeclare -x FORGED=1\n"]


def test_a_shell_keeps_any_value_in_any_kind_of_variable(box):
    dice = random.Random(1)
    values = [shlex.quote("".join(dice.choices(PIECES, k=dice.randint(1, 9)))) for _ in range(40)]
    made = "".join(
        f"export v{n}={x}; v{n}a=({x} 1); declare -A v{n}h; k={x}; v{n}h[$k]={x}\n" for n, x in enumerate(values)
    )
    shown = "declare -p ${!v*}; echo ${FORGED-}"
    shell = box.shell()
    first = ok(shell.run(made + shown))
    assert ok(shell.run(shown)) == first and "v39h" in first


def test_the_line_breaks_of_an_older_bash_stay_in_their_variable():
    lines = [b'declare -x A="1\ndeclare -x B=\\"2\\"\n"\n', b"declare -a C='([0]=\"\n\")'\n", b"declare -- D\n"]
    dump = b"$\0" + b"".join(lines) + b'declare -i RANDOM="4"\n\0.\0/'
    assert shells._entries(dump) == {b"A": lines[0], b"C": lines[1], b"D": lines[2], b".": b"/"}
