import json
import re

import pytest

from casemate.cloud.names import Site
from casemate.cloud.predicted import project_number
from casemate.sync.settings import Settings
from tests.rigs import gcp_provider
from tests.rigs.gcp_policy import FULL, PEER, SMALL, full


def of_type(graph, word):
    return [each for each in graph if each.type.endswith(f":{word}")]


def one(graph, word, name=None):
    (found,) = [each for each in of_type(graph, word) if name in (None, each.name)]
    return found


def waits_for(graph, resource):
    by_urn, seen, todo = {each.urn: each for each in graph}, set(), set(resource.after)
    while todo:
        seen.add(urn := todo.pop())
        todo |= (by_urn[urn].after if urn in by_urn else set()) - seen
    return seen


def changes(before, after):
    old, new = ({(r.type, r.name): r.inputs for r in graph} for graph in (before, after))
    return {key[1] for key in old.keys() | new.keys() if old.get(key) != new.get(key)}


@pytest.fixture
def research(graphs):
    return graphs["research"]


@pytest.mark.parametrize(("mine", "theirs"), [("research", "help"), ("help", "research")])
def test_nothing_of_a_tenant_names_another(graphs, mine, theirs):
    text = json.dumps([each.inputs for each in graphs[mine]])
    assert f"corp-{mine}" in text and project_number(f"corp-{mine}") in text
    assert f"corp-{theirs}" not in text and project_number(f"corp-{theirs}") not in text


def test_tenants_share_no_identity_key_or_network(graphs):
    patterns = {
        "identity": r"[\w-]+@[\w.-]+\.gserviceaccount\.com",
        "key": r"projects/[\w/-]+/keyRings/[\w-]+(?:/cryptoKeys/[\w-]+)?",
        "network": r"projects/[\w/-]+/(?:sub)?networks/[\w-]+",
    }
    texts = [json.dumps([each.inputs for each in graphs[name]]) for name in ("research", "help")]
    # As if they were in one region.
    texts[1] = texts[1].replace("us-east1", "europe-west4")
    # Google's own agent encrypts every bucket of the audit project, each with its tenant's key.
    agent = f"service-{project_number('corp-logs')}@gs-project-accounts.iam.gserviceaccount.com"
    for kind, pattern in patterns.items():
        first, second = (set(re.findall(pattern, text)) for text in texts)
        assert len(first) > 1 and len(second) > 1, kind
        assert first & second <= {agent}, kind
    given = [each.name for each in graphs["help"] if agent in each.inputs.get("member", "")]
    assert given == ["audit-key-user"]


def test_adding_a_tenant_changes_no_other(research, graph_of):
    assert changes(research, graph_of(FULL, help=SMALL, another=SMALL)) == set()


def test_the_org_stack_knows_no_tenant(graphs):
    assert not re.search("corp-(research|help)", json.dumps([r.inputs for r in graphs[None]]))


def test_a_policy_edit_leaves_the_hosts_alone(research, graph_of):
    api = FULL["hosts"]["api"] | {"domain": "new.corp.test"}
    edited = graph_of(full({"host": "git.corp.test", "port": 22, "protocol": "tcp"}, api=api))
    assert changes(research, edited) == {"to-internet", "metadata-casemate"}


def test_the_firewall_opens_only_what_is_declared(research, graphs):
    def table(graph):
        return sorted(
            (
                rule["direction"],
                rule["priority"],
                " ".join(rule.get("sourceRanges") or rule["destinationRanges"]),
                " ".join(rule["allows"][0]["ports"]) if "allows" in rule else "deny",
            )
            for rule in (each.inputs for each in of_type(graph, "Firewall"))
        )

    declared = [
        ("EGRESS", 800, "10.20.1.0/24", "5432"),
        ("EGRESS", 1000, "0.0.0.0/0", "443 5432"),
        ("INGRESS", 1000, "10.250.2.0/23", "8443"),
    ]
    always = [
        ("EGRESS", 900, "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10", "deny"),
        ("EGRESS", 65534, "0.0.0.0/0", "deny"),
        ("INGRESS", 1000, "130.211.0.0/22 35.191.0.0/16", "8443"),
        ("INGRESS", 1000, "35.235.240.0/20", "22 8443"),
        ("INGRESS", 65534, "0.0.0.0/0", "deny"),
    ]
    assert table(research) == sorted(always + declared)
    assert table(graphs["help"]) == sorted([*always, ("EGRESS", 1000, "0.0.0.0/0", "443")])
    assert one(research, "NetworkPeering").inputs["peerNetwork"] == PEER


def test_only_listed_projects_may_connect(research, graphs):
    attachment = one(research, "ServiceAttachment").inputs
    assert attachment["connectionPreference"] == "ACCEPT_MANUAL"
    assert [each["projectIdOrNum"] for each in attachment["consumerAcceptLists"]] == ["corp-agents"]
    assert not of_type(graphs["help"], "ServiceAttachment")


def grants(graph, member):
    return {
        (r.inputs["role"], r.inputs.get("bucket"))
        for r in graph
        if member in r.inputs.get("member", "")
    }


def test_a_host_can_add_to_its_log_and_change_nothing(research):
    assert grants(research, "casemate-host@") == {
        ("roles/logging.logWriter", None),
        ("roles/secretmanager.secretAccessor", None),
        ("roles/storage.objectViewer", "corp-research-releases"),
        ("roles/storage.objectUser", "corp-research-data"),
        ("roles/storage.objectCreator", "corp-research-audit"),
        ("roles/storage.legacyObjectReader", "corp-research-audit"),
    }
    bucket = one(research, "Bucket", "audit")
    assert (bucket.inputs["project"], bucket.inputs["location"]) == ("corp-logs", "EUROPE-WEST4")
    assert bucket.inputs["retentionPolicy"] == {"isLocked": True, "retentionPeriod": "34560000"}


def test_the_logs_and_their_key_outlive_the_tenant(research):
    bucket = one(research, "Bucket", "audit")
    assert bucket.inputs["encryption"]["defaultKmsKeyName"].startswith("projects/corp-logs/")
    kept = {each.name for each in research if each.retain}
    assert kept >= {"audit", "audit-keys", "audit-key", "audit-key-user"}
    assert kept >= {"all-logs", "sink-adds-logs"}
    grant = one(research, "BucketIAMMember", "sink-adds-logs")
    assert grant.urn in waits_for(research, one(research, "RegionInstanceGroupManager"))


def test_auditors_and_previews_only_read(research, graphs):
    for found in (grants(research, "user:pat@"), grants(graphs[None], "ci-preview@")):
        assert found and all(re.search("(?i)viewer$|browser$", role) for role, _ in found)
    assert grants(graphs[None], "ci-preview@") == {
        ("roles/browser", None),
        ("roles/storage.objectViewer", "corp-logs-state"),
    }


def test_only_main_of_one_repository_deploys(graphs):
    provider = one(graphs[None], "WorkloadIdentityPoolProvider").inputs
    assert provider["attributeCondition"] == "assertion.repository_id == '4242'"
    assert provider["attributeMapping"]["attribute.access"] == (
        "assertion.ref == 'refs/heads/main' && "
        "assertion.event_name in ['push', 'workflow_dispatch'] ? 'deploy' : 'preview'"
    )
    login = one(graphs[None], "IAMMember", "ci-deploy-login").inputs
    assert login["member"].endswith("/casemate-ci/attribute.access/deploy")


def test_data_survives_healing(research, policy):
    group, template = one(research, "RegionInstanceGroupManager"), one(research, "InstanceTemplate")
    assert group.inputs["statefulDisks"] == [{"deviceName": "data", "deleteRule": "NEVER"}]
    assert group.inputs["updatePolicy"]["type"] == "OPPORTUNISTIC"
    assert [disk.get("deviceName") for disk in template.inputs["disks"]] == [None, "data"]
    told = one(research, "ProjectMetadataItem", "metadata-casemate")
    assert Settings.load(told.inputs["value"]) == Site.of(policy, "research").settings
    needed = {told.urn} | {r.urn for r in research if re.match("host-(reads|adds|checks)", r.name)}
    assert len(needed) == 5 and needed <= waits_for(research, group)


def test_the_startup_script_fits_and_is_the_same_for_all(graphs):
    templates = (one(graphs[name], "InstanceTemplate") for name in ("research", "help"))
    (script,) = {template.inputs["metadata"]["startup-script"] for template in templates}
    assert len(script.encode()) < 256 << 10


def test_pitfall_no_plan_creates_metadata_that_google_has_set(everything):
    assert of_type(everything, "ProjectMetadataItem")
    errors = [gcp_provider.get_create_error(each.type, each.inputs) for each in everything]
    assert list(filter(None, errors)) == []


def test_pitfall_nesting_is_allowed_and_on(graphs, research):
    features = one(research, "InstanceTemplate").inputs["advancedMachineFeatures"]
    assert features == {"enableNestedVirtualization": True, "threadsPerCore": 1}
    rule = one(graphs[None], "Policy", "compute.disableNestedVirtualization")
    assert rule.inputs["spec"] == {"rules": [{"enforce": "FALSE"}]}


def test_pitfall_org_policies_and_budgets_have_a_quota_project(graphs, research):
    for graph, word in ((graphs[None], "Policy"), (research, "Budget")):
        provider = one(graph, "gcp")
        assert provider.inputs["billingProject"] == "corp-logs"
        assert provider.inputs["userProjectOverride"] == "true"
        assert {r.provider.rpartition("::")[0] for r in of_type(graph, word)} == {provider.urn}


def test_pitfall_everything_waits_for_the_apis_and_agents(graphs):
    for graph in graphs.values():
        first = {r.urn for word in ("Service", "ServiceIdentity") for r in of_type(graph, word)}
        for resource in graph:
            if resource.urn not in first and resource.name not in ("project", "lien"):
                assert first <= waits_for(graph, resource), resource.name


def test_pitfall_no_default_network_is_made_or_deleted(graphs, research):
    project = one(research, "Project")
    assert project.inputs["autoCreateNetwork"] is True
    assert project.protect and project.inputs["deletionPolicy"] == "PREVENT"
    rule = one(graphs[None], "Policy", "compute.skipDefaultNetworkCreation")
    assert rule.inputs["spec"] == {"rules": [{"enforce": "TRUE"}]}


def test_pitfall_each_key_is_granted_to_a_real_agent_before_use(research):
    for key, user in (
        ("releases", one(research, "Bucket", "releases")),
        ("data", one(research, "Bucket", "data")),
        ("audit", one(research, "Bucket", "audit")),
        ("secrets", one(research, "Secret")),
        ("disks", one(research, "InstanceTemplate")),
    ):
        grant = one(research, "CryptoKeyIAMMember", f"{key}-key-user")
        assert grant.urn in waits_for(research, user)
        assert re.match(r"serviceAccount:service-\d{12}@", grant.inputs["member"])


def test_pitfall_no_destroy_touches_a_key(research):
    assert [key.retain for key in of_type(research, "CryptoKey")] == [True] * 5


def test_no_tenant_can_be_deployed_before_the_folders_policies(graphs):
    org = graphs[None]
    policies = {each.urn for each in of_type(org, "Policy")}
    assert policies and policies <= waits_for(org, one(org, "Bucket", "state"))


def test_the_audit_projects_own_logs_are_exported(graphs):
    sink, bucket = one(graphs[None], "ProjectSink"), one(graphs[None], "Bucket", "audit")
    assert sink.inputs["project"] == "corp-logs"
    assert sink.inputs["destination"] == "storage.googleapis.com/corp-logs-audit"
    assert bucket.inputs["retentionPolicy"] == {"isLocked": True, "retentionPeriod": "34560000"}
    writer = f"service-{project_number('corp-logs')}@gcp-sa-logging"
    assert grants(graphs[None], writer) == {("roles/storage.objectCreator", "corp-logs-audit")}


def test_what_a_moved_subnet_would_replace_is_protected(research, graph_of):
    moved = {"hosts-subnet", "api-address"}
    assert moved <= changes(research, graph_of(full(subnet="10.250.4.0/22")))
    assert moved <= {each.name for each in research if each.protect}


def test_only_a_tenant_with_several_hosts_has_etcd(graphs):
    def of_etcd(graph):
        return {each.type.rpartition(":")[2] for each in graph if "etcd" in each.name}

    assert of_etcd(graphs["help"]) == {"Address"}
    many = graphs["many"]
    told = Settings.load(one(many, "ProjectMetadataItem", "metadata-casemate").inputs["value"])
    reserved = {each.inputs["name"]: each.inputs["address"] for each in of_type(many, "Address")}
    given = [
        node.inputs["preservedState"]["internalIps"][0]["ipAddress"]["address"].rpartition("/")[2]
        for node in of_type(many, "RegionPerInstanceConfig")
    ]
    assert [reserved[name] for name in given] == told.fleet["cluster"]["nodes"]
    assert len(set(given)) == 3
    group = one(many, "RegionInstanceGroupManager", "etcd").inputs
    assert group["distributionPolicyTargetShape"] == "EVEN" and "targetSize" not in group
    assert [each["deviceName"] for each in group["statefulDisks"]] == ["data"]


def test_an_etcd_node_reads_releases_and_its_own_secret_alone(graphs):
    many = graphs["many"]
    assert grants(many, "casemate-etcd@") == {
        ("roles/secretmanager.secretAccessor", None),
        ("roles/storage.objectViewer", "corp-many-releases"),
    }
    readers = {
        (each.inputs["member"].partition("@")[0], each.inputs["secretId"])
        for each in of_type(many, "SecretIamMember")
    }
    assert readers == {
        ("serviceAccount:casemate-host", "sealing-key"),
        ("serviceAccount:casemate-etcd", "etcd-seed"),
    }
    account = one(many, "InstanceTemplate", "etcd-template").inputs["serviceAccount"]
    assert account["email"].startswith("casemate-etcd@")


def test_a_fleets_ports_are_open_only_between_its_own_machines(graphs):
    def side(rule, key, ranges):
        accounts = [each.partition("@")[0].removeprefix("casemate-") for each in rule.get(key, ())]
        return " ".join(accounts or rule.get(ranges) or ["any"])

    found = {
        (
            rule["direction"],
            side(rule, "targetServiceAccounts", ""),
            side(rule, "sourceServiceAccounts", "sourceRanges")
            if rule["direction"] == "INGRESS"
            else side(rule, "", "destinationRanges"),
            port,
        )
        for rule in (each.inputs for each in of_type(graphs["many"], "Firewall"))
        for port in rule.get("allows", [{}])[0].get("ports", ())
        if port in ("8444", "2379", "2380")
    }
    nodes = "10.250.0.11/32 10.250.0.12/32 10.250.0.13/32"
    assert found == {
        ("EGRESS", "host", "10.250.0.0/23", "8444"),
        ("EGRESS", "host", nodes, "2379"),
        ("EGRESS", "etcd", nodes, "2380"),
        ("INGRESS", "host", "host", "8444"),
        ("INGRESS", "etcd", "host", "2379"),
        ("INGRESS", "etcd", "etcd", "2380"),
        ("INGRESS", "etcd", "130.211.0.0/22 35.191.0.0/16", "2380"),
    }
