"""An agent loop. A model proposes commands and their intents, and each runs in one sandbox.

python examples/agent.py 'Count the lines of data.txt into count.txt.'
python examples/agent.py --endpoint http://localhost:8080/v1 --model NAME 'Fix the parser.'
"""

import argparse
import json
import os
import re
import sys

from intentcage.adapters.output import clean
from intentcage.adapters.tools import NAME, Tools
from intentcage.client import IntentcageError

SMALL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
KEY = "AGENT_API_KEY"
CUT_OFF = "The model's answer was cut off. Raise --tokens."
TASK = "Do the user's task with shell commands, one at a time. When it is done, say so in one sentence."


class Endpoint:
    """Any OpenAI-compatible endpoint. Its model sees the intents of the rules, and declares them itself."""

    def __init__(self, url, model, tokens, tools):
        import openai

        self._client = openai.OpenAI(base_url=url, api_key=os.environ.get(KEY) or "none", max_retries=1)
        self._settings = {"model": model, "max_tokens": tokens, "tools": tools.openai()}
        self._messages = [{"role": "system", "content": TASK}]
        self._failure = openai.OpenAIError

    def tell(self, text, call=None):
        role = {"role": "tool", "tool_call_id": call} if call else {"role": "user"}
        self._messages.append({**role, "content": text})

    def ask(self):
        """What the model says, and its calls, each as an id, a tool and arguments."""
        try:
            reply = self._client.chat.completions.create(messages=self._messages, **self._settings)
        except (self._failure, ValueError) as problem:
            raise IntentcageError(f"the endpoint failed: {problem}") from None
        if not getattr(reply, "choices", None):
            raise IntentcageError("the endpoint's answer is not a chat completion")
        said = reply.choices[0].message
        if reply.choices[0].finish_reason == "length" and not said.tool_calls:
            raise IntentcageError(CUT_OFF)
        self._messages.append(said.model_dump(include={"role", "content", "tool_calls"}, exclude_none=True))
        return said.content, [(call.id, call.function.name, call.function.arguments) for call in said.tool_calls or ()]


class Local:
    """A small model on the CPU. It writes only command lines, and their intents are inferred."""

    def __init__(self, model, tokens):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self._tokenizer, self._tokens = AutoTokenizer.from_pretrained(model), tokens
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
        self._messages = [
            {"role": "system", "content": f"{TASK} Put each command in a ```bash block."},
            {"role": "user", "content": "Save the current date in today.txt."},
            {"role": "assistant", "content": "```bash\ndate > today.txt\n```"},
            {"role": "user", "content": "exit code 0"},
            {"role": "assistant", "content": "The date is now in today.txt."},
        ]

    def tell(self, text, call=None):
        self._messages.append({"role": "user", "content": text})

    def ask(self):
        prompt = self._tokenizer.apply_chat_template(
            self._messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        (tokens,) = self._model.generate(**prompt, max_new_tokens=self._tokens, do_sample=False)
        said = self._tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        block = re.search(r"```(?:bash|sh)?\n(.*?)\n?```", said, re.DOTALL)
        if not block and tokens[-1] != self._tokenizer.eos_token_id:
            raise IntentcageError(f"{CUT_OFF} It began: {said}")
        self._messages.append({"role": "assistant", "content": said[: block.end()] if block else said})
        return (said[: block.start()], [("", NAME, json.dumps({"command": block[1]}))]) if block else (said, [])


def work(model, tools, task, steps):
    """Whether the model stopped by itself. That it says it is done does not make it so."""
    model.tell(task)
    for _ in range(steps):
        said, calls = model.ask()
        if said:
            print(f"model: {clean(said)}", flush=True)
        if not calls:
            return True
        for id, name, arguments in calls:
            answer = str(tools.call(name, arguments))
            print(f"call: {clean(arguments)}\n{answer}", flush=True)
            model.tell(answer, id)
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task")
    parser.add_argument("--endpoint", metavar="URL", help=f"an OpenAI-compatible one; its key is in ${KEY}")
    parser.add_argument("--model", help=f"the endpoint's, or else a name on Hugging Face or a folder ({SMALL_MODEL})")
    parser.add_argument("--workspace", default=".", metavar="DIR")
    parser.add_argument("--rules", metavar="FILE")
    parser.add_argument("--log", metavar="FILE")
    parser.add_argument("--steps", type=int, default=10, help="how often the model is asked at most (10)")
    parser.add_argument("--tokens", type=int, default=1024, help="the longest answer (1024)")
    options = parser.parse_args()
    if options.endpoint and not options.model:
        parser.error("--endpoint needs --model")
    if min(options.steps, options.tokens) < 1:
        parser.error("--steps and --tokens are at least 1")
    try:
        with Tools(options.workspace, rules=options.rules, log=options.log, limit=4000, task=options.task) as tools:
            print(f"workspace: {tools.box.workspace}", flush=True)
            if options.endpoint:
                model = Endpoint(options.endpoint, options.model, options.tokens, tools)
            else:
                model = Local(options.model or SMALL_MODEL, options.tokens)
            if not work(model, tools, options.task, options.steps):
                sys.exit(f"The model had not finished after {options.steps} steps.")
    except ImportError as problem:
        sys.exit(f"{problem}. Run: pip install {'openai' if options.endpoint else 'torch transformers'}")
    except (IntentcageError, OSError) as problem:
        sys.exit(clean(str(problem), 600).replace("\n", " "))


if __name__ == "__main__":
    main()
