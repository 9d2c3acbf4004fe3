from hypothesis import given
from hypothesis import strategies as st

from intentcage.policy import patterns
from intentcage.protocol.framing import Frames, frame
from intentcage.protocol.messages import Intent
from intentcage.protocol.words import format_intent, parse_intent


def test_an_intent_splits_into_words_as_in_a_shell_and_lists_at_their_commas():
    parsed = parse_intent("""edit 'paths=a b,c\\,d' paths=e ttl=30s why="one, two" """)
    assert parsed == Intent("edit", {"paths": ["a b", "c\\,d", "e"], "ttl": ["30s"]}, "one, two")


@given(st.lists(st.binary(min_size=1) | st.text("\\,'\" *$", min_size=1).map(str.encode), min_size=1))
def test_any_paths_survive_the_command_line(names):
    intent = Intent("edit", {"paths": list(map(patterns.escape, names))})
    assert parse_intent(format_intent(intent)) == intent


@given(st.lists(st.text()), st.integers(1, 9))
def test_messages_arrive_whole_however_the_bytes_are_cut(texts, size):
    sent = [{"text": text + "\udcff\0"} for text in texts]
    data, frames, received = b"".join(map(frame, sent)), Frames(1 << 20), []
    for start in range(0, len(data), size):
        frames.feed(data[start : start + size])
        received += iter(frames.next, None)
    assert received == sent
