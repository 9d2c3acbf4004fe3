import re
import time

import pytest

from intentcage.protocol.logins import without_logins

KEPT = "save-exact=true\n"


@pytest.mark.parametrize(
    "text",
    [
        "//a.test/:_authToken=canary",
        "  _auth = canary",
        "_password='canary'",
        "; //a.test/:_authToken=canary",
        "# old: canary0123456789abcdef",
        "canary0123456789abcdef",
        "Zm9vcanary==",
        "the token is canary",
        "fund=false # _authToken=canary",
        "fund ; canary0123456789abcdef",
        "password:canary",
        "//a.test:4873/x/:username=canary",
        "@scope:_authToken = canary # ours",
        "_authToken=a\fcanary",
        "node-options=--api-key=canary",
        "registry=https://a.test/?token=canary",
        "password =\n\n  canary",
        '{"a": 1, "npmAuthToken": ["canary"]}',
        '  "npmAuthToken": "canary",',
        "- token: canary",
        "registry=https://canary@a.test/",
        "https-proxy=me:canary@a.test:3128",
        'key="-----BEGIN PRIVATE KEY-----\\ncanary"',
        '"//a.test/:_authToken" canary',
        "npmAuthToken:\n  canary",
        "npmAuthIdent: >\n  me:canary",
        "npmRegistries: {a: {npmAuthToken: canary}}",
        "extra-index-url =\n  https://me:canary@a.test/",
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_login_is_left_out_and_the_next_setting_stays(text, end):
    shown = without_logins("\ufeff" + f"{KEPT}{text}\n{KEPT}".replace("\n", end))
    assert "canary" not in shown and shown.count("save-exact=true") == 2


def test_nothing_is_shown_of_a_file_in_utf_16():
    assert without_logins("_auth=canary\n".encode("utf-16-le").decode()) == ""


@pytest.mark.parametrize(
    "line",
    [
        "ignore-scripts",
        "offline ; for the train",
        "ignore-scripts=true # against token theft",
        "ignore-scripts true # against token theft",
        "enableScripts: false # no secret here",
        "--install.ignore-scripts true",
        '"ignore-scripts" = "true"',
        "@token:registry=https://go-proxy:3000/",
        "trusted-host = go-proxy:3000",
        "no-binary =\n  secret\n  zope.interface2",
        "init-author-url=ssh://git@a.test/me",
        "message=the key 'a;b' # c",
        "omit[]=dev",
        "save-prefix=",
        "# Keep the token elsewhere",
        "---\n[install]\n]",
    ],
)
def test_what_is_no_login_stays_as_it_is(line):
    assert without_logins(f"{line}\n") == f"{line}\n"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("ignore-scripts=true # token=canary", "ignore-scripts=true"),
        ("_authToken=canary\n  ignore-scripts", "  ignore-scripts"),
        ("_authToken=\n  ignore-scripts=true", "  ignore-scripts=true"),
        ("{npmAuthToken: canary, enableScripts: false, httpProxy: 'a,b'}", "{ enableScripts: false}"),
        ("registry=https://a.test/?token=canary", "registry=https://a.test/"),
    ],
)
def test_a_login_takes_no_other_setting_with_it(text, shown):
    assert without_logins(text) == shown


@pytest.mark.parametrize("start", ["", "a=", "#", "a: {", "//"])
@pytest.mark.parametrize("piece", ["a", " ", "a:", "://", "{,", '\\"', "?", "token ", "'", ",token:${"])
def test_the_largest_file_takes_bounded_time(start, piece):
    began = time.process_time()
    without_logins(start + piece * ((1 << 17) // len(piece)))
    assert time.process_time() - began < 3


def test_a_token_in_a_path_gets_a_stand_in_of_its_length():
    text = "registry=https://a.test/k3Jx9QzLm2Vw8RtY/ours/\n//a.test/k3Jx9QzLm2Vw8RtY/ours/:always-auth=true\n"
    shown = without_logins(text)
    assert re.sub(r"placeholder[0-9a-f]{4}x", "k3Jx9QzLm2Vw8RtY", shown) == text != shown == without_logins(shown)
    assert "k3Jx" not in shown


@pytest.mark.parametrize("place", ["file:///tmp", "file://localhost/tmp", "/srv//tmp", "s3://bucket"])
def test_a_random_name_stays_where_the_relay_could_not_swap_it_back(place):
    assert without_logins(text := f"index-url = {place}/k3Jx9QzLm2Vw8RtY/simple\n") == text
