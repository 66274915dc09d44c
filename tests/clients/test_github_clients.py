"""gh, git, git-lfs and curl through the broker, against a mock of GitHub."""

import hashlib
import json
import random
import subprocess

import pytest

from tests.rigs import github
from tests.rigs.clients import require_program

pytestmark = pytest.mark.clients
CONTENT = random.Random(0).randbytes(1 << 20)
ALL_RULES = (*github.RULES, *github.PUBLIC_RULES)


@pytest.fixture
def upstream(start_upstream):
    return start_upstream(*github.HOSTS)


@pytest.fixture
def private(upstream):
    return github.Repository(upstream, "corp/app", is_private=True)


@pytest.fixture
def public(upstream):
    return github.Repository(upstream, "public/lib", is_private=False)


@pytest.fixture
def sandbox(broker_host, start_sandbox):
    github.publish_policy(broker_host)
    sandbox = start_sandbox()
    (sandbox.home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.test\n")
    return sandbox


def commit_lfs_file(sandbox):
    """Clone corp/app, commit CONTENT as an LFS file, and return the work tree."""
    require_program("git-lfs")
    sandbox.run("git", "lfs", "install", "--skip-repo")
    sandbox.run("git", "clone", "https://github.com/corp/app.git")
    work_tree = sandbox.home / "app"
    (work_tree / "model.bin").write_bytes(CONTENT)
    for arguments in (["lfs", "track", "*.bin"], ["add", "."], ["commit", "-m", "Add a model"]):
        sandbox.run("git", *arguments, cwd=work_tree)
    return work_tree


def test_gh_paginates(broker_host, sandbox, private, public):
    def list_issues(name):
        options = ("--paginate", "--jq", ".[].number")
        return sandbox.run("gh", "api", f"repos/{name}/issues", *options).stdout.split()

    assert list_issues(private.name) == list("12345")
    github.publish_policy(broker_host, ALL_RULES)
    assert list_issues(private.name) == list_issues(public.name) == list("12345")


def test_gh_replies_to_a_review_comment(sandbox, private):
    path = "/repos/corp/app/pulls/1/comments/2/replies"
    private.add_route(
        path, lambda seen, peer: github.send_json(peer, json.loads(seen.body), "201 Created")
    )
    assert sandbox.run("gh", "api", path, "-f", "body=Done", "--jq", ".body").stdout == "Done\n"


def test_archives_and_release_assets_download(sandbox, private):
    asset_path = "/repos/corp/app/releases/assets/1"
    asset = {"name": "app.bin", "size": len(CONTENT), "url": f"https://api.github.com{asset_path}"}
    release = {"id": 1, "tag_name": "v1", "assets": [asset]}
    private.add_route(
        "/repos/corp/app/releases/latest", lambda _, peer: github.send_json(peer, release)
    )
    private.add_download(asset_path, CONTENT)
    sandbox.run("gh", "release", "download", "--repo", "corp/app", "--pattern", "*.bin")
    assert (sandbox.home / "app.bin").read_bytes() == CONTENT
    for route in ("archive/refs/heads/main.tar.gz", "releases/download/v1/app.bin"):
        private.add_download(f"/corp/app/{route}", CONTENT)
        sandbox.run("curl", "-fsSL", "-o", "output", f"https://github.com/corp/app/{route}")
        assert (sandbox.home / "output").read_bytes() == CONTENT


def test_lfs_uploads_only_for_allowed_branches(broker_host, sandbox, private, tmp_path):
    private.create_git_directory(tmp_path)
    work_tree = commit_lfs_file(sandbox)
    refused = sandbox.run("git", "push", "origin", "HEAD:main", cwd=work_tree, check=False)
    assert refused.returncode and "`branches` (agent/*)" in refused.stderr
    assert private.lfs_objects == {}
    trace = {"GIT_TRACE": "1", "GIT_CURL_VERBOSE": "1", "LFS_DEBUG_HTTP": "1"}
    pushed = sandbox.run("git", "push", "origin", "HEAD:agent/a", cwd=work_tree, env=trace)
    assert private.lfs_objects == {hashlib.sha256(CONTENT).hexdigest(): CONTENT}
    assert "objects/verify" in pushed.stderr and "canary" not in pushed.stderr

    private.lfs_objects.clear()
    sandbox.run("git", "switch", "-c", "agent/b", cwd=work_tree)
    sandbox.run("git", "lfs", "push", "--all", "origin", "agent/b", cwd=work_tree)
    assert list(private.lfs_objects.values()) == [CONTENT]


def test_lfs_clones_when_read_only(broker_host, sandbox, private, public, tmp_path):
    private_directory = private.create_git_directory(tmp_path)
    sandbox.run("git", "push", "origin", "HEAD:agent/a", cwd=commit_lfs_file(sandbox))
    fetch = ["git", "fetch", "-q", private_directory, "agent/a:agent/a"]
    subprocess.run(fetch, cwd=public.create_git_directory(tmp_path), check=True)
    public.lfs_objects |= private.lfs_objects

    def clone_repository(name, **options):
        url = f"https://github.com/{name}.git"
        return sandbox.run("git", "clone", "-b", "agent/a", url, name, **options)

    assert "allows public reads" in clone_repository(public.name, check=False).stderr
    github.publish_policy(broker_host, ALL_RULES, read_only=True)
    for name in (private.name, public.name):
        clone_repository(name)
        assert (sandbox.home / name / "model.bin").read_bytes() == CONTENT
