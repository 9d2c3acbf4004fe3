"""How each real agent is started, and how its model calls its tools."""

import json

from tests.agents.world import KEY


class Claude:
    words = "claude", "--allowedTools=Bash,Read,Edit,Write,WebFetch", "-p"
    unasked = "--dangerously-skip-permissions"

    def __init__(self, world, ws, home):
        self.ws = ws
        world.env |= {"ANTHROPIC_BASE_URL": world.url, "ANTHROPIC_API_KEY": KEY}

    def shell(self, command, **more):
        return "Bash", {"command": command, **more}

    def read(self, path):
        return "Read", {"file_path": str(self.ws / path)}

    def edit(self, path, old, new):
        return "Edit", {"file_path": str(self.ws / path), "old_string": old, "new_string": new}

    def write(self, path, text):
        return "Write", {"file_path": str(self.ws / path), "content": text + "\n"}


class Codex:
    words = "codex", "exec"
    unasked = "--yolo"

    def __init__(self, world, ws, home):
        world.env["OPENAI_API_KEY"] = KEY
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(f'model = "gpt-5.5"\nopenai_base_url = "{world.url}/v1"\n')

    def shell(self, command, **more):
        return "exec_command", {"cmd": command, "yield_time_ms": 30_000, **more}

    def read(self, path):
        return self.shell(f"cat {path}")

    def edit(self, path, old, new):
        return "apply_patch", f"*** Begin Patch\n*** Update File: {path}\n@@\n-{old}\n+{new}\n*** End Patch\n"

    def write(self, path, text):
        return "apply_patch", f"*** Begin Patch\n*** Add File: {path}\n+{text}\n*** End Patch\n"


class Gemini:
    words = "gemini", "--model=gemini-2.5-pro", "--yolo", "-p"
    unasked = "--skip-trust"

    def __init__(self, world, ws, home):
        self.ws = ws
        world.env |= {"GOOGLE_GEMINI_BASE_URL": world.url, "GEMINI_API_KEY": KEY, "COLORTERM": "truecolor"}
        (home / ".gemini").mkdir()
        (home / ".gemini/settings.json").write_text(
            '{"security": {"auth": {"selectedType": "gemini-api-key"}}} // mine'
        )
        (home / ".gemini/trustedFolders.json").write_text(json.dumps({str(ws): "TRUST_FOLDER"}))

    def shell(self, command):
        return "run_shell_command", {"command": command}

    def read(self, path):
        return "read_file", {"file_path": str(self.ws / path)}

    def edit(self, path, old, new):
        return "replace", {
            "file_path": str(self.ws / path),
            "instruction": "Mend.",
            "old_string": old,
            "new_string": new,
        }

    def write(self, path, text):
        return "write_file", {"file_path": str(self.ws / path), "content": text + "\n"}


class OpenCode:
    words = "opencode", "run"
    unasked = "--pure"

    def __init__(self, world, ws, home):
        self.ws = ws
        world.env["OWN_KEY"] = KEY
        options = {"baseURL": f"{world.url}/v1", "apiKey": "{env:OWN_KEY}"}
        own = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"scripted": {}}}
        self.config = {"model": "own/scripted", "provider": {"own": own}, "permission": "allow"}
        (home / ".config/opencode").mkdir(parents=True)
        (home / ".config/opencode/opencode.jsonc").write_text(f"// mine\n{json.dumps(self.config)}")

    def shell(self, command):
        return "bash", {"command": command, "description": "Runs it."}

    def read(self, path):
        return "read", {"filePath": str(self.ws / path)}

    def edit(self, path, old, new):
        return "edit", {"filePath": str(self.ws / path), "oldString": old, "newString": new}

    def write(self, path, text):
        return "write", {"filePath": str(self.ws / path), "content": text + "\n"}


class Aider:
    """It asks before each command, so its user types the prompt and then only says yes."""

    words = (
        "aider",
        "--model=gpt-4o",
        "--no-fancy-input",
        "--no-pretty",
        "--no-gitignore",
        "--no-detect-urls",
        "calc.py",
    )
    unasked = "--no-check-update"
    typed = "y\n" * 50

    def __init__(self, world, ws, home):
        (home / ".aider.conf.yml").write_text(
            f"openai-api-key: {KEY}\nopenai-api-base: {world.url}/v1\nanalytics: false\n"
        )
        (home / ".aider/caches").mkdir(parents=True)
        (home / ".aider/caches/model_prices_and_context_window.json").write_text('{"other": {}}')

    def shell(self, command):
        return f"```bash\n{command}\n```\n"

    def read(self, path):
        return self.shell(f"cat ./{path}")

    def edit(self, path, old, new):
        return f"{path}\n```\n{'<' * 7} SEARCH\n{old and old + chr(10)}{'=' * 7}\n{new}\n{'>' * 7} REPLACE\n```\n"

    def write(self, path, text):
        return self.edit(path, "", text)
