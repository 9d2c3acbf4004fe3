"""LangChain's conformance suite for sandboxes, in the workspace and not in the private /tmp, which needs no lease."""

import pytest
from deepagents.backends import LocalShellBackend
from langchain_tests import integration_tests

from intentcage.adapters.deepagents import IntentcageSandbox
from tests import support


class TestSandbox(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, cage):
        with support.scratch() as ws, IntentcageSandbox(ws, cage=cage, intents=["edit paths=**"]) as backend:
            cls.sandbox_root_dir = str(ws)
            yield backend


class TestControl(integration_tests.SandboxIntegrationTests):
    """deepagents' own back end, with no sandbox. Only the cases that ours fails are run."""

    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with support.scratch() as ws:
            cls.sandbox_root_dir = str(ws)
            yield LocalShellBackend(ws, virtual_mode=False, inherit_env=True)
