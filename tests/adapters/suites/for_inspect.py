"""Inspect's conformance suite."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from intentcage.adapters.inspect_ai import IntentcageEnvironment

pytestmark = pytest.mark.anyio


@pytest.fixture
def sandbox_env(cage):
    environment = IntentcageEnvironment(cage=cage, intents=["edit paths=**"])
    yield environment
    environment.close()
