"""Our reading of git's config is git's own."""

import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from intentcage.policy.git import config, logins

PIECES = st.sampled_from(
    [
        b"[a]",
        b'[b "C\\"d"]',
        b"[E.f]",
        b"\n",
        b"\n",
        b"\r\n",
        b"\nk=",
        b"\nKey = ",
        b"\nflag",
        b" ",
        b"\t",
        b"\r",
        b'"',
        b'""',
        b"\\",
        b"\\\n",
        b"\\n",
        b"#",
        b";",
        b"x",
        b"y z",
        b"=",
        b"\x0b",
        b"\0",
        b"https://u:canary@h/",
        b"\ntoken=",
    ]
)
TEXTS = st.lists(PIECES, max_size=12).map(lambda pieces: b"[s]\nk=" + b"".join(pieces))


@settings(max_examples=400)
@given(TEXTS)
def test_what_we_read_git_reads_alike(text):
    try:
        found = [each for each in config.settings(text) if each.name]
    except ValueError:
        return
    listed = subprocess.run(["git", "config", "-f", "-", "-lz"], input=text, capture_output=True, check=True).stdout
    ours = b"".join(each.key + (b"" if each.value is None else b"\n" + each.value) + b"\0" for each in found)
    blank = bytes.maketrans(b"\t\r", b"  ")  # git before 2.45 turns these into spaces too
    assert ours.translate(blank) == listed.translate(blank)


@settings(max_examples=2000)
@given(TEXTS)
def test_no_login_is_shown_and_what_was_shown_becomes_the_real_text_again(text):
    shown = logins.hidden(text)
    assert b"canary" not in shown
    try:
        list(config.settings(text))
    except ValueError:
        return
    assert logins.restored(shown, text) == text
