"""One task for each coding agent: write a file, read another, and report completion."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from tests.rigs.providers import anthropic, openai
from tests.rigs.providers.model import ScriptedModel, Turn

# Arguments for HostFiles.publish.
PROFILES = {
    "default": {},
    "spend_limit": {"limits": {"spend": "1 USD"}},
    "read_only": {"keys": {"read_only": True}},
}
PROMPT = "Write output.txt, and then read input.txt."
# A tool's arguments and results are data, whatever they resemble.
OUTPUT_TEXT = '{"type": "mcp_server", "url": "https://other.test/", "conversation": 1}'
INPUT_TEXT = "input-7f3a https://other.test/image.png"
FINAL_TEXT = "task complete"
_WRITE_COMMAND = f"printf %s '{OUTPUT_TEXT}' > output.txt"


def build_claude_turns(directory):
    return [
        Turn(
            tool="Write", arguments={"file_path": f"{directory}/output.txt", "content": OUTPUT_TEXT}
        ),
        # It loads a deferred tool, which adds a definition in the middle of the conversation.
        Turn(tool="ToolSearch", arguments={"query": "select:NotebookEdit", "max_results": 1}),
        Turn(tool="Read", arguments={"file_path": f"{directory}/image.png"}),
        Turn(tool="Bash", arguments={"command": "cat input.txt"}),
        Turn(FINAL_TEXT),
    ]


def build_codex_function_turns(directory):
    return [
        Turn(tool="exec_command", arguments={"cmd": _WRITE_COMMAND}),
        Turn(tool="view_image", arguments={"path": f"{directory}/image.png"}),
        Turn(tool="exec_command", arguments={"cmd": "cat input.txt"}),
        Turn(FINAL_TEXT),
    ]


def build_codex_script_turns(directory):
    """Newer models call the same tools from JavaScript, which Codex CLI runs locally."""
    *tool_turns, final_turn = build_codex_function_turns(directory)
    templates = {"exec_command": "text(await {})", "view_image": "image(await {})"}
    scripts = [
        templates[turn.tool].format(f"tools.{turn.tool}({json.dumps(turn.arguments)})")
        for turn in tool_turns
    ]
    return [*(Turn(tool="exec", arguments=script) for script in scripts), final_turn]


@dataclass(frozen=True)
class Agent:
    command: tuple[str, ...]
    preset: str
    host: str
    serve_provider: Callable
    build_turns: Callable

    def serve_task(self, upstream, api_key, directory):
        """Return the ScriptedModel that leads the agent through the task in `directory`."""
        model = ScriptedModel(self.preset, self.build_turns(directory))
        self.serve_provider(upstream, model, api_key)
        return model


_CODEX_COMMAND = (
    *("codex", "exec", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"),
    *("-c", "analytics.enabled=false", "-c", "check_for_update_on_startup=false"),
    *("-c", "features.plugins=false", PROMPT),
)
_OPENAI = ("openai", openai.HOST, openai.serve_openai)
AGENTS = {
    "claude": Agent(
        ("claude", "-p", PROMPT, "--allowedTools", "Write,Read,Bash"),
        *("anthropic", anthropic.HOST, anthropic.serve_anthropic, build_claude_turns),
    ),
    "codex": Agent(_CODEX_COMMAND, *_OPENAI, build_codex_script_turns),
    "codex-gpt-5.5": Agent(
        (*_CODEX_COMMAND, "-m", "gpt-5.5"), *_OPENAI, build_codex_function_turns
    ),
}
# One pixel.
_IMAGE = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010802000000907753de"
    "0000000c49444154789c63f8cfc0000003010100c9fe92ef0000000049454e44ae426082"
)
TASK_FILES = {"input.txt": INPUT_TEXT.encode(), "image.png": _IMAGE}


def write_task_files(directory):
    for name, content in TASK_FILES.items():
        (directory / name).write_bytes(content)


def check_task(model, stdout, output_text):
    assert model.contract_errors == []
    assert stdout.strip() == FINAL_TEXT and output_text == OUTPUT_TEXT
    assert len(model.completions) == len(model.turns)
    last_call = json.dumps(model.completions[-1].call)
    assert INPUT_TEXT in last_call and "image/png" in last_call
