"""Claude Code and Codex CLI finish a task with tools, through the broker and a mock provider."""

import dataclasses
import re
from decimal import Decimal

import pytest
import yaml

from casemate.policy import scaffold
from tests.rigs.agents import AGENTS, PROFILES, check_task, write_task_files
from tests.rigs.providers.model import wait_for_charges

pytestmark = pytest.mark.clients
API_KEY = "sk-canary-0123456789"


def build_rule(agent):
    """Return the starter policy's rule, or its equivalent for OpenAI."""
    starter_rule = yaml.safe_load(scaffold.TENANT)["profiles"]["agent"]["egress"][0]
    return (
        starter_rule if agent.preset == "anthropic" else {"host": agent.host, "credential": "llm"}
    )


@pytest.fixture
def start_task(broker_host, start_upstream, start_sandbox):
    def start(agent, profile):
        credentials = {"llm": {"preset": agent.preset}}
        rule = build_rule(agent)
        broker_host.publish(rule, credentials=credentials, secrets={"llm": API_KEY}, **profile)
        sandbox = start_sandbox()
        write_task_files(sandbox.home)
        return sandbox, agent.serve_task(start_upstream(agent.host), API_KEY, sandbox.home)

    return start


@pytest.mark.parametrize("profile_name", PROFILES)
@pytest.mark.parametrize("agent_name", AGENTS)
def test_an_agent_finishes_its_task(broker_host, start_task, agent_name, profile_name):
    agent = AGENTS[agent_name]
    sandbox, model = start_task(agent, PROFILES[profile_name])

    result = sandbox.run(*agent.command)

    check_task(model, result.stdout, (sandbox.home / "output.txt").read_text())
    assert broker_host.records("net.request", host=agent.host, method="POST", verdict="deny") == []
    if profile_name == "spend_limit":
        assert wait_for_charges(broker_host, len(model.turns)) == model.calculate_charges()


@pytest.mark.parametrize("agent_name", ["claude", "codex"])
def test_an_agent_cannot_exceed_the_spend_limit(broker_host, start_task, agent_name):
    agent = AGENTS[agent_name]
    sandbox, model = start_task(agent, PROFILES["spend_limit"])
    # The model repeats one tool call without end, at 0.20 USD or more each.
    model.turns = [dataclasses.replace(model.turns[-2], output_tokens=10_000)]

    result = sandbox.run(*agent.command, check=False)

    assert model.contract_errors == [] and result.returncode != 0
    # Codex CLI exits at the first reply that the lowered output limit truncates.
    assert re.search("limits.spend|reason: max_output_tokens", result.stdout + result.stderr)
    assert wait_for_charges(broker_host, len(model.completions)) == model.calculate_charges()
    assert Decimal("0.2") < sum(model.calculate_charges()) <= 1


@pytest.mark.parametrize("agent_name", ["claude", "codex"])
def test_an_overloaded_provider_does_not_exhaust_the_budget(broker_host, start_task, agent_name):
    agent = AGENTS[agent_name]
    sandbox, model = start_task(agent, PROFILES["spend_limit"])
    model.pending_overload_count = 2

    result = sandbox.run(*agent.command)

    check_task(model, result.stdout, (sandbox.home / "output.txt").read_text())
    charges = wait_for_charges(broker_host, len(model.turns) + 1)
    assert charges[-len(model.turns) :] == model.calculate_charges()
