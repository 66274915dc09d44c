"""Attaches the credentials that take more than one fixed field."""

import hashlib
import re
from datetime import UTC, datetime
from urllib.parse import parse_qsl, quote_from_bytes, unquote_plus

from casemate.broker import pushes, sigv4
from casemate.broker.messages import Refusal, fold
from casemate.broker.outgoing import Outgoing
from casemate.broker.rulebook import Permit, basic, field_of
from casemate.policy.github import is_github_api
from casemate.policy.issuers import Aws
from casemate.policy.paths import read_path

_S3_PAYLOAD = re.compile(rb"[0-9a-f]{64}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER")


async def attach(out: Outgoing, permit: Permit, name: str) -> None:
    sandbox, rulebook = out.sandbox, permit.rulebook
    credential, secret = rulebook.tenant.credentials[name], rulebook.secret(name)
    if credential.aws:
        return await _sign(out, credential.aws, secret)
    path = read_path(out.target)[1]
    git = credential.preset == "github" and not is_github_api(permit.site.host, path)
    if git and path[-1] == "git-receive-pack":
        await pushes.check(out, credential)
    if credential.issuer:
        secret = await sandbox.shared.tokens.get(name, rulebook, sandbox.upstreams, sandbox.ledger)
    if credential.query:
        out.target = _with_parameter(out.target, credential.query, secret)
    else:
        field = field_of(credential, secret)
        field = (b"authorization", basic("x-access-token", secret)) if git else field
        out.drop(fold(field[0]))
        out.fields.append(field)
    return None


def _with_parameter(target: str, name: str, secret: bytes) -> str:
    """The other parameters keep their order and spelling."""
    path, _, query = target.partition("?")
    parts = query.split("&") if query else []
    kept = [part for part in parts if unquote_plus(part.partition("=")[0]).lower() != name.lower()]
    return f"{path}?{'&'.join([*kept, f'{name}={quote_from_bytes(secret, safe=str())}'])}"


async def _sign(out: Outgoing, aws: Aws, secret: bytes) -> None:
    out.drop(*sigv4.REPLACED)
    query = parse_qsl(out.target.partition("?")[2], keep_blank_values=True)
    if sigv4.is_s3(aws):
        if "session" in dict(query):
            raise Refusal(403, "CreateSession would hand the sandbox a key of its own")
        # S3 checks the hash itself, so the body can stream.
        payload = out.request.get(b"x-amz-content-sha256") or b"UNSIGNED-PAYLOAD"
        if not _S3_PAYLOAD.fullmatch(payload):
            raise Refusal(403, "chunks that are each signed cannot be signed again; sign the whole")
        out.drop(b"x-amz-content-sha256")
        out.fields.append((b"X-Amz-Content-SHA256", payload))
    else:
        payload = hashlib.sha256(await out.read_all("signed")).hexdigest().encode()
    now = datetime.now(UTC)
    out.fields += sigv4.sign(aws, secret, out.ask.method, out.target, out.fields, payload, now)
