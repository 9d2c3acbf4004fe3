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
        "canary",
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
