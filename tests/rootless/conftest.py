import pytest

from tests import support
from tests.rootless.plain import INTENTCAGE, PlainUser


@pytest.fixture(scope="session")
def plain():
    with support.scratch() as folder:
        yield PlainUser(folder)


@pytest.fixture
def cli(plain, top, ws):
    """`intentcage` as a plain user, in a workspace of that user's."""
    support.give_to_nobody(top)
    return lambda *arguments, before=(), **keywords: plain.run([*before, *INTENTCAGE, *arguments], ws, **keywords)
