"""The requests that a credential with the github preset may accompany."""

import re
from fnmatch import fnmatchcase

from casemate.policy.credentials import Credential
from casemate.policy.paths import Segments, read_path
from casemate.policy.presets import READ_ONLY

# Routes are relative to /OWNER/NAME. The broker itself answers LFS_VERIFY_ROUTE.
LFS_BATCH_ROUTE = "info/lfs/objects/batch"
LFS_VERIFY_ROUTE = "info/lfs/objects/verify"
_GIT_READS = re.compile(
    r"info/refs|info/lfs/locks|(archive|tarball|zipball|raw|releases/(latest/)?download)/.+"
)
_GIT_READS_BY_POST = ("git-upload-pack", LFS_BATCH_ROUTE)
_GIT_POSTS = (*_GIT_READS_BY_POST, "git-receive-pack", "info/lfs/locks/verify", LFS_VERIFY_ROUTE)
# Through the API, anything else could move a branch, merge, approve or add a key.
_API_WRITES = {
    "POST": re.compile(
        r"issues|pulls|(issues|pulls)/\d+/comments|pulls/\d+/comments/\d+/replies|issues/\d+/labels"
    ),
    "PATCH": re.compile(r"(issues|pulls)/\d+"),
}


def is_github_api(host: str, path: Segments) -> bool:
    return host.startswith("api.") or path[:2] == ["api", "v3"]


def get_git_route(host: str, path: Segments) -> str | None:
    """Return the part of `path` after /OWNER/NAME, or None for a request to the API."""
    return None if is_github_api(host, path) else "/".join(path[2:])


def count_repository_segments(host: str, path: Segments) -> int:
    """Return the number of leading segments of `path` that end with OWNER and NAME."""
    if not is_github_api(host, path):
        return 2
    return 3 if host.startswith("api.") else 5


def is_read_request(host: str, method: str, target: str) -> bool:
    """Return whether the request changes nothing on GitHub.

    An LFS batch counts as a read, so the broker must check the `operation` in its body.
    """
    strict, lax = read_path(target)
    is_fetch = method == "POST" and strict == lax and get_git_route(host, lax) in _GIT_READS_BY_POST
    return method in READ_ONLY or is_fetch


def find_refusal(credential: Credential, host: str, method: str, target: str) -> str | None:
    strict, path = read_path(target)
    is_api, is_read = is_github_api(host, path), method in READ_ONLY
    start = count_repository_segments(host, path)
    # Only a read may name a branch or file with an encoded slash, and only past the repository.
    if strict[:start] != path[:start] or (strict != path and not is_read):
        return "GitHub's paths are judged only when they are written plainly"
    if is_api:
        if is_read and path[start - 3 :] in (["rate_limit"], ["user"]):
            return None
        if path[start - 3 : start - 2] != ["repos"]:
            return "of GitHub's API, only /repos/OWNER/NAME can be held to `repositories`"
    name, route = "/".join(path[start - 2 : start]).lower(), "/".join(path[start:])
    name = name if is_api else name.removesuffix(".git")
    if len(path) < start or not any(fnmatchcase(name, each) for each in credential.repositories):
        reason = f"its `repositories` are {', '.join(credential.repositories[:5])}"
        if is_read_request(host, method, target):
            reason += f"; a second rule for {host}, with no credential, allows public reads"
        return reason
    if not is_api:
        if (is_read and _GIT_READS.fullmatch(route)) or (method == "POST" and route in _GIT_POSTS):
            return None
        return "outside the API it serves only git, LFS, archives, raw files and release downloads"
    if is_read or (method in _API_WRITES and _API_WRITES[method].fullmatch(route)):
        return None
    return "through GitHub's API it writes only issues, pull requests and their comments"


def push_refusal(credential: Credential, ref: str) -> str | None:
    branch = ref.removeprefix("refs/heads/")
    if branch != ref and any(fnmatchcase(branch, each) for each in credential.branches):
        return None
    allowed = ", ".join(credential.branches) or "empty"
    return f"the credential's `branches` ({allowed}) do not allow this push"
