from intentcage.client.indexes import configured
from intentcage.protocol.messages import Index


def test_settings_are_read_as_their_tools_read_them_and_logins_leave_the_urls(top):
    (top / ".npmrc").write_text(
        'registry=https://n.test/a/ ; ours\n@s:registry="https://s.test/"\n//n.test/:_authToken=${T}\n'
    )
    (top / ".netrc").write_text("machine e.test password p login u\n")
    pip = {
        "PIP_CONFIG_FILE": "/dev/null",
        "PIP_INDEX_URL": "https://u:p@i.test/s",
        "PIP_EXTRA_INDEX_URL": "file:///x https://e.test",
    }
    assert configured({"HOME": str(top), "T": "token", **pip})[0] == [
        Index("pip", "https://i.test/s", "Basic dTpw"),
        Index("pip-extra", "https://e.test", "Basic dTpw"),
        Index("npm", "https://n.test/a/", "Bearer token"),
        Index("@s", "https://s.test/"),
    ]
