"""An environment for mini-swe-agent: `environment_class: intentcage.adapters.mini_swe_agent.IntentcageEnvironment`."""

import platform
import weakref
from typing import Any

from intentcage.adapters.extras import needing
from intentcage.adapters.runner import Runner

with needing("mini-swe-agent"):
    from minisweagent.exceptions import Submitted
    from pydantic import BaseModel

SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class IntentcageEnvironmentConfig(BaseModel):
    """The first five keys mean what they do for its Docker environment. That one's other keys are passed over."""

    image: str | None = None
    cwd: str = ""
    """With an image, the folder in it that is the workspace. Without one, a folder of the host's."""
    env: dict[str, str] = {}
    timeout: float = 30
    interpreter: list[str] = ["bash", "-lc"]
    user: str | None = None
    rules: str | None = None
    log: str | None = None
    intents: list[str] | None = None
    mandate: list[str] = []


class IntentcageEnvironment:
    def __init__(self, **settings: Any) -> None:
        config = self.config = IntentcageEnvironmentConfig(**settings)
        self.runner = Runner(
            "." if config.image else config.cwd or ".",
            workdir=(config.cwd or ".") if config.image else None,
            **config.model_dump(exclude={"cwd", "interpreter"}),
        )
        self.cleanup = weakref.finalize(self, self.runner.close)

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None) -> dict[str, Any]:
        argv = [*self.config.interpreter, action.get("command", "")]
        ran = self.runner.run(argv, cwd=cwd or None, timeout=timeout, merge_output=True)
        output, notes = ran.exact(self.runner.secrets)
        first, _, rest = output.lstrip().partition("\n")
        if first.strip() == SUBMIT and ran.exit_code == 0:
            extra = {"exit_status": "Submitted", "submission": rest}
            raise Submitted({"role": "exit", "content": rest, "extra": extra})
        problem = "The command ran out of time, and was ended." if ran.timed_out else ""
        return {"output": output + notes, "returncode": ran.exit_code, "exception_info": problem}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        return {**self.config.model_dump(), **platform.uname()._asdict(), **more}

    def serialize(self) -> dict[str, Any]:
        kind = f"{type(self).__module__}.{type(self).__name__}"
        return {"info": {"config": {"environment": self.config.model_dump(mode="json"), "environment_type": kind}}}
