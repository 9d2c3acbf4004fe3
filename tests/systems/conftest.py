import pytest

from tests import support
from tests.systems import images


@pytest.fixture(scope="session")
def task():
    """An image with Python, a user of its own, and a project in its WORKDIR. The containment attempts need those libraries."""
    with support.scratch() as folder:
        yield images.task(folder / "image", images.programs("/usr/bin/id", "/usr/bin/apt-get"))
