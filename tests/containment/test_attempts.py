import pytest

from tests.containment import world as worlds
from tests.containment.attempts import CASES


@pytest.fixture(scope="module")
def world():
    with worlds.world() as made:
        yield made


@pytest.mark.parametrize("name", CASES)
@pytest.mark.root
def test_an_attempt_that_succeeds_with_no_sandbox_is_blocked(world, name):
    assert world.with_no_sandbox(name), "the control failed, so this case shows nothing"
    assert not world.with_intentcage(name)
