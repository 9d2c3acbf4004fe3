"""pydantic-ai's conformance suite, with every optional fixture."""

import pytest
from pydantic_ai.workspaces import conformance

from intentcage.adapters.pydantic_ai import IntentcageBackend


class TestBackend(conformance.WorkspaceBackendSuite):
    @pytest.fixture
    def fresh_backend(self, cage, ws):
        made = []

        def make(ref=None):
            backend = IntentcageBackend(ws, ref=ref, cage=cage, intents=["edit paths=**"])
            made.append(backend)
            return backend

        yield make
        for backend in made:
            backend.destroy()

    @pytest.fixture
    def backend(self, fresh_backend, request):
        backend = fresh_backend()
        if "detached_process" in request.node.name:  # it writes after its command, and that one's lease, have ended
            backend.runner.box.declare("edit paths=**")
        return backend

    @pytest.fixture
    def attach_backend(self, fresh_backend):
        return fresh_backend

    @pytest.fixture
    def destroy_environment(self, cage):
        async def destroy(backend):
            cage.kill(backend.ref.id)

        return destroy
