import gzip

import pytest

from intentcage.cli.log import reader
from intentcage.protocol.errors import IntentcageError

LINE = b'{"v":1,"seq":1,"event":"sandbox.ended"}\n'


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_torn_lines_are_skipped_and_named(log, pack, capfd):
    log.write_bytes(pack(LINE + LINE[:9] + b"\n\xff\n" + LINE + LINE[:20]))
    assert [record["event"] for record in reader.records(log)] == ["sandbox.ended"] * 2
    assert "skipped line 2 and 2 more" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"root:x:0:0\n", "not a decision log: line 1"),
        (b'{"name": "other JSON"}\n' * 200, "not a decision log: line 1"),
        (LINE.replace(b'"v":1', b'"v":2'), "format 2"),
        (gzip.compress(LINE, mtime=0)[:-9], "gzip data is damaged"),
    ],
    ids=["missing", "text", "json", "newer", "cut"],
)
def test_what_is_no_log_is_refused_with_its_cause(log, content, cause):
    if content:
        log.write_bytes(content)
    with pytest.raises(IntentcageError, match=cause):
        list(reader.records(log))
