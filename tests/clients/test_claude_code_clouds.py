"""Claude Code finishes a task on mocks of Amazon Bedrock and Vertex AI, under a spend limit."""

import pytest

from tests.rigs.agents import AGENTS, check_task, write_task_files
from tests.rigs.providers import bedrock, google
from tests.rigs.providers.model import ScriptedModel, wait_for_charges

pytestmark = pytest.mark.clients


@pytest.fixture
def run_task(broker_host, start_sandbox):
    """`models` is by name. The first does the task; Claude Code probes the others at startup."""

    def run(credential, secret, models, env):
        broker_host.publish(
            {"host": credential["host"], "credential": "llm"},
            credentials={"llm": credential},
            secrets={"llm": secret},
            limits={"spend": "1 USD"},
        )
        sandbox, agent = start_sandbox(), AGENTS["claude"]
        write_task_files(sandbox.home)
        model_name, model = next(iter(models.items()))
        # Claude Code defers no tools on these providers.
        model.turns = [t for t in agent.build_turns(sandbox.home) if t.tool != "ToolSearch"]

        result = sandbox.run(*agent.command, "--model", model_name, env=env)

        check_task(model, result.stdout, (sandbox.home / "output.txt").read_text())
        expected = [charge for each in models.values() for charge in each.calculate_charges()]
        assert sorted(wait_for_charges(broker_host, len(expected))) == sorted(expected)

    return run


def test_claude_code_uses_bedrock(start_upstream, run_task):
    upstream, secret = start_upstream(bedrock.HOST), "AKID:canary-0123456789"
    names = ("claude-sonnet-5-6", "claude-opus-5-6", "claude-haiku-4-5-20251001-v1:0")
    models = {f"us.anthropic.{name}": ScriptedModel("aws") for name in names}
    for name, model in models.items():
        bedrock.serve_bedrock(upstream, model, name, secret)
    credential = {"preset": "bedrock", "host": bedrock.HOST}
    credential["aws"] = {"region": bedrock.REGION, "service": "bedrock"}
    run_task(credential, secret, models, {"CLAUDE_CODE_USE_BEDROCK": "1"})


def test_claude_code_uses_vertex_ai(start_upstream, run_task):
    upstream = start_upstream("*.googleapis.com")
    names = ("claude-sonnet-5-6", "claude-opus-5-6", "claude-haiku-4-5@20251001")
    models = {name: ScriptedModel("google") for name in names}
    for name, model in models.items():
        google.serve_vertex(upstream, model, name)
    credential = {"preset": "vertex", "host": google.VERTEX_HOST}
    credential["gcp"] = {"service_account": google.SERVICE_ACCOUNT}
    env = {"CLAUDE_CODE_USE_VERTEX": "1", "CLOUD_ML_REGION": "us-central1"}
    run_task(credential, google.create_service_account_secret(), models, env)
