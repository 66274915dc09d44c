"""Checks the requests to a host of a github credential, where the URL alone does not decide."""

import re

from casemate.broker import lfs
from casemate.broker.collector import Fetch
from casemate.broker.messages import Body, Response
from casemate.broker.outgoing import Outgoing
from casemate.broker.sandbox import Flow
from casemate.policy import github
from casemate.policy.compiled import Tenant
from casemate.policy.paths import read_path


class LinkRewriter:
    """Points pagination links at /repos/OWNER/NAME, since /repositories/ID is outside the scope."""

    needs_complete_body = False

    def __init__(self, host: str, repository_path: str) -> None:
        self._pattern = re.compile(
            rb"(<https://%b(?::\d+)?)(?:/api/v3)?/repositories/\d+(?=[/?>])"
            % re.escape(host.encode())
        )
        self._repository_path = repository_path.encode()

    def watch(self, response: Response, body: Body) -> Body:
        for index, (name, value) in enumerate(response.fields):
            if name.lower() == b"link":
                rewritten = self._pattern.sub(lambda match: match[1] + self._repository_path, value)
                response.fields[index] = name, rewritten
        return body

    def close(self, *, sent: bool) -> None:
        pass


def _has_github_credential(tenant: Tenant, profile_name: str, host: str) -> bool:
    return any(
        credential.preset == "github"
        and credential.bound_to(host)
        and any(rule.credential == name for rule in tenant.profile(profile_name).egress)
        for name, credential in tenant.credentials.items()
    )


async def check_request(out: Outgoing, flow: Flow, fetch: Fetch) -> bool:
    """Return whether the request is answered. Requests to other hosts are left unchanged."""
    decision, host = flow.permit.decision, out.ask.site.host
    tenant = flow.permit.rulebook.tenant
    if decision.credential:
        if tenant.credentials[decision.credential].preset != "github":
            return False
    elif _has_github_credential(tenant, out.sandbox.profile, host):
        # GitHub answers 401 to the guest's placeholder token, even for a public repository.
        out.drop(b"authorization", b"cookie")
    else:
        return False
    path = read_path(out.target)[1]
    route = github.get_git_route(host, path)
    if route is None:
        segment_count = github.count_repository_segments(host, path)
        if path[segment_count - 3 : segment_count - 2] == ["repos"]:
            segments = out.target.partition("?")[0].split("/")
            out.watcher = LinkRewriter(host, "/".join(segments[: segment_count + 1]))
    elif route == github.LFS_BATCH_ROUTE:
        await lfs.check_batch(out, flow)
    elif route == github.LFS_VERIFY_ROUTE and decision.credential:
        await lfs.verify_upload(out, fetch)
        return True
    return False
