"""The values that a guest's client libraries find in place of credentials."""

import json

from casemate.policy.credentials import Credential

# The broker sets the header whatever the guest sent, so this only has to satisfy client libraries.
PLACEHOLDER = "casemate-placeholder"
_GOOGLE_CREDENTIALS_PATH = "/etc/casemate-gcp.json"
# The libraries exchange these for an access token, and the broker answers with a placeholder.
_GOOGLE_CREDENTIALS = {
    "type": "authorized_user",
    **dict.fromkeys(("client_id", "client_secret", "refresh_token"), PLACEHOLDER),
}


def build_placeholders(credentials: list[Credential]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the environment variables, and the files by path."""
    env = dict.fromkeys(sorted({c.env for c in credentials if c.env}), PLACEHOLDER)
    if aws := next((credential.aws for credential in credentials if credential.aws), None):
        env |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), PLACEHOLDER)
        env |= dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), aws.region)
    files = {}
    for credential in credentials:
        if credential.preset == "openai":
            # Codex CLI reads its own variable, and declares the provider's search by default.
            env["CODEX_API_KEY"] = PLACEHOLDER
            if "web_search" not in credential.provider_tools:
                files["/etc/codex/config.toml"] = 'web_search = "disabled"\n'
        if credential.preset == "bedrock" and not credential.aws:
            env["AWS_BEARER_TOKEN_BEDROCK"] = PLACEHOLDER
        if credential.gcp:
            files[_GOOGLE_CREDENTIALS_PATH] = json.dumps(_GOOGLE_CREDENTIALS)
            env["GOOGLE_APPLICATION_CREDENTIALS"] = _GOOGLE_CREDENTIALS_PATH
            env["CLOUDSDK_AUTH_ACCESS_TOKEN"] = PLACEHOLDER
        if credential.project:
            env.setdefault("GOOGLE_CLOUD_PROJECT", credential.project)
        if credential.project and credential.preset == "vertex":
            env.setdefault("ANTHROPIC_VERTEX_PROJECT_ID", credential.project)
    return env, files
