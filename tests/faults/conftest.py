import contextlib

import pytest

from tests.faults.rig import Rig
from tests.support import scratch


@pytest.fixture(scope="package")
def rig():
    with scratch() as folder, contextlib.closing(Rig(folder)) as made:
        yield made
