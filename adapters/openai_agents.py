"""An executor for the OpenAI Agents SDK's shell tool: `ShellTool(executor=IntentcageShell("repo"))`."""

from intentcage.adapters import output
from intentcage.adapters.extras import needing
from intentcage.adapters.runner import Runner, in_thread

with needing("openai-agents"):
    from agents import ShellCallOutcome, ShellCommandOutput, ShellCommandRequest, ShellResult

_TAGS = len(output.mark("", "stdout")) + 60  # with the line that says how much was left out


class IntentcageShell(Runner):
    async def __call__(self, request: ShellCommandRequest) -> ShellResult:
        action = request.data.action
        outputs = []
        timeout = action.timeout_ms / 1000 if action.timeout_ms else None
        limit = self.limit
        if action.max_output_length is not None:
            # The SDK cuts off whatever passes this, and would take the tail, the closing tag and the notes with it.
            share = action.max_output_length // len(action.commands)
            limit = min(limit, max(0, (share - min(share // 3, 1000)) // 2 - _TAGS))
        for command in action.commands:
            ran = await in_thread(self.run, command, timeout=timeout, limit=limit)
            stdout = ran.stdout and output.mark(ran.stdout, "stdout")
            stderr = "\n".join(filter(None, [ran.notes, ran.stderr and output.mark(ran.stderr, "stderr")]))
            outcome = ShellCallOutcome("timeout") if ran.timed_out else ShellCallOutcome("exit", ran.exit_code)
            outputs.append(ShellCommandOutput(stdout, stderr, outcome, command))
        return ShellResult(outputs)
