"""Model SDKs call mocks of Google and AWS through the broker, and each call is charged."""

import json

import pytest

from tests.rigs.agents import PROFILES
from tests.rigs.providers import bedrock, google
from tests.rigs.providers.model import ScriptedModel, Turn, wait_for_charges

pytestmark = pytest.mark.clients
API_KEY = "canary-0123456789"
GEMINI_MODEL = "gemini-3.5-flash"
BEDROCK_CLAUDE_MODEL = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
BEDROCK_CREDENTIALS = {
    "signature": ({"aws": {"region": bedrock.REGION, "service": "bedrock"}}, f"AKID:{API_KEY}"),
    "api_key": ({}, API_KEY),
}
GENAI_SCRIPT = """
    import json, sys
    from google import genai

    def read_page(url: str) -> dict:
        return {"fileData": {"fileUri": url}}

    client = genai.Client(**json.loads(sys.argv[2]))
    call = {"model": sys.argv[1], "contents": "hello"}
    print(client.models.generate_content(**call, config={"tools": [read_page]}).text)
    print("".join(chunk.text for chunk in client.models.generate_content_stream(**call)))
    response = client.models.generate_content(**call, config={"max_output_tokens": 20})
    print(response.candidates[0].finish_reason.name)
    try:
        client.models.generate_content(**call, config={"tools": [{"url_context": {}}]})
    except genai.errors.APIError as error:
        print(error.code)
"""
GENAI_TURNS = [Turn(tool="read_page", arguments={"url": "https://other.test/"}), Turn("hi")]
GENAI_OUTPUT = ["hi", "hi", "MAX_TOKENS", "403"]
CONVERSE_SCRIPT = """
    import sys, boto3

    client = boto3.client("bedrock-runtime")
    call = {"modelId": sys.argv[1], "messages": [{"role": "user", "content": [{"text": "hello"}]}]}
    print(client.converse(**call)["output"]["message"]["content"][0]["text"])
    for event in client.converse_stream(**call)["stream"]:
        if "contentBlockDelta" in event:
            print(event["contentBlockDelta"]["delta"]["text"])
    print(client.converse(**call, inferenceConfig={"maxTokens": 20})["stopReason"])
    try:
        client.converse(**call, toolConfig={"tools": [{"systemTool": {"name": "nova_grounding"}}]})
    except client.exceptions.ClientError as error:
        print(error.response["ResponseMetadata"]["HTTPStatusCode"])
"""
INVOKE_SCRIPT = """
    import json, sys, boto3

    client = boto3.client("bedrock-runtime")
    body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 1000}
    body["messages"] = [{"role": "user", "content": "hello"}]
    call = {"modelId": sys.argv[1], "body": json.dumps(body), "contentType": "application/json"}
    print(json.load(client.invoke_model(**call)["body"])["content"][0]["text"])
    for event in client.invoke_model_with_response_stream(**call)["body"]:
        if text := json.loads(event["chunk"]["bytes"]).get("delta", {}).get("text"):
            print(text)
"""
ANTHROPIC_SCRIPT = """
    import sys, anthropic

    messages = getattr(anthropic, sys.argv[2])().messages
    call = {"model": sys.argv[1], "max_tokens": 1000}
    call["messages"] = [{"role": "user", "content": "hello"}]
    print(messages.create(**call).content[0].text)
    with messages.stream(**call) as stream:
        print(*stream.text_stream)
    try:
        messages.create(**call, tools=[{"type": "web_search_20250305", "name": "web_search"}])
    except anthropic.APIStatusError as error:
        print(error.status_code)
"""
VERTEX_CREDENTIAL = {
    "preset": "vertex",
    "host": google.VERTEX_HOST,
    "gcp": {"service_account": google.SERVICE_ACCOUNT},
}


@pytest.fixture(params=PROFILES)
def run_script(request, broker_host, start_sandbox):
    """Run a script under each profile, check its charges, and return its output's lines."""

    def run(model, credential, secret, *command, **options):
        broker_host.publish(
            {"host": credential["host"], "credential": "llm"},
            credentials={"llm": credential},
            secrets={"llm": secret},
            **PROFILES[request.param],
        )
        result = start_sandbox().run_python(*command, check=False, **options)
        assert model.contract_errors == [] and result.returncode == 0, result.stderr
        if request.param == "spend_limit":
            charges = wait_for_charges(broker_host, len(model.completions))
            assert charges == model.calculate_charges()
        return result.stdout.splitlines()

    return run


def test_google_genai_calls_the_gemini_api(start_upstream, run_script):
    model = ScriptedModel("google", GENAI_TURNS)
    google.serve_gemini(start_upstream(google.GEMINI_HOST), model, GEMINI_MODEL, API_KEY)
    command = (GENAI_SCRIPT, GEMINI_MODEL, "{}")
    lines = run_script(model, {"preset": "gemini", "host": google.GEMINI_HOST}, API_KEY, *command)
    assert lines == GENAI_OUTPUT and len(model.completions) == 4


def test_google_genai_calls_vertex_ai(start_upstream, run_script):
    model = ScriptedModel("google", GENAI_TURNS)
    google.serve_vertex(start_upstream("*.googleapis.com"), model, GEMINI_MODEL)
    options = json.dumps({"vertexai": True, "project": "corp", "location": "us-central1"})
    command = (GENAI_SCRIPT, GEMINI_MODEL, options)
    secret = google.create_service_account_secret()
    lines = run_script(model, VERTEX_CREDENTIAL, secret, *command)
    assert lines == GENAI_OUTPUT and len(model.completions) == 4


@pytest.mark.parametrize(
    ("authentication", "script", "model_id", "expected_lines"),
    [
        ("signature", CONVERSE_SCRIPT, BEDROCK_CLAUDE_MODEL, ["hi", "hi", "max_tokens", "403"]),
        ("api_key", CONVERSE_SCRIPT, "amazon.nova-pro-v1:0", ["hi", "hi", "max_tokens", "403"]),
        ("signature", INVOKE_SCRIPT, BEDROCK_CLAUDE_MODEL, ["hi", "hi"]),
    ],
    ids=["converse", "converse-api_key", "invoke_model"],
)
def test_boto3_calls_bedrock(
    start_upstream, run_script, authentication, script, model_id, expected_lines
):
    keys, secret = BEDROCK_CREDENTIALS[authentication]
    model = ScriptedModel("aws")
    bedrock.serve_bedrock(start_upstream(bedrock.HOST), model, model_id, secret)
    credential = {"preset": "bedrock", "host": bedrock.HOST, **keys}
    # An API key has no region for the guest's settings.
    env = {} if keys else {"AWS_DEFAULT_REGION": bedrock.REGION}
    lines = run_script(model, credential, secret, script, model_id, env=env)
    assert lines == expected_lines


def test_anthropic_sdk_calls_vertex_ai(start_upstream, run_script):
    model, model_name = ScriptedModel("google"), "claude-sonnet-5-6"
    google.serve_vertex(start_upstream("*.googleapis.com"), model, model_name)
    secret, env = google.create_service_account_secret(), {"CLOUD_ML_REGION": "us-central1"}
    command = (ANTHROPIC_SCRIPT, model_name, "AnthropicVertex")
    lines = run_script(model, VERTEX_CREDENTIAL, secret, *command, env=env)
    assert lines == ["hi", "hi", "403"]


def test_anthropic_sdk_calls_bedrock(start_upstream, run_script):
    keys, secret = BEDROCK_CREDENTIALS["signature"]
    model = ScriptedModel("aws")
    bedrock.serve_bedrock(start_upstream(bedrock.HOST), model, BEDROCK_CLAUDE_MODEL, secret)
    credential = {"preset": "bedrock", "host": bedrock.HOST, **keys}
    command = (ANTHROPIC_SCRIPT, BEDROCK_CLAUDE_MODEL, "AnthropicBedrock")
    assert run_script(model, credential, secret, *command) == ["hi", "hi", "403"]
