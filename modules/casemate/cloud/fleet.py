"""A tenant's hosts, and the way in to their API."""

from collections.abc import Sequence

import pulumi
import pulumi_gcp as gcp

from casemate.cloud.component import Component
from casemate.cloud.machines import Ground, Machines
from casemate.cloud.names import HOST_GROUP, Site
from casemate.cloud.network import Network
from casemate.cloud.startup import startup_script
from casemate.policy.machines import SERIES, machine
from casemate.policy.units import GIB
from casemate.sync.settings import ATTRIBUTE, DATA_DISK, TLS_PORT

_CONNECTIONS_PER_CONSUMER = 10


class Fleet(Machines):
    """A self-healing group of Shielded hosts with KVM, each with a data disk that it keeps."""

    def __init__(
        self,
        parent: pulumi.Resource,
        ground: Ground,
        account: gcp.serviceaccount.Account,
        after: Sequence[pulumi.Resource],
    ) -> None:
        super().__init__("fleet", parent, ground, account, after)
        site, admitted = ground.site, ground.admitted
        # What can change is project metadata, which running hosts see. A template is fixed.
        self.metadata = gcp.compute.ProjectMetadataItem(
            f"metadata-{ATTRIBUTE}",
            project=site.project,
            key=ATTRIBUTE,
            value=admitted(site.settings.dump()),
            opts=self.child(),
        )

        def reserve(name: str, address: object) -> gcp.compute.Address:
            return gcp.compute.Address(
                f"{name}-address",
                project=site.project,
                name=name,
                region=site.hosts.region,
                address_type="INTERNAL",
                subnetwork=ground.network.subnet.id,
                address=str(address),
                labels=site.labels,
                opts=self.child(protect=True),
            )

        # Before the hosts, which could otherwise take them. A single host may get company.
        self.api_address = reserve("api", site.api_address)
        self.etcd_addresses = [reserve(f"etcd-{n}", a) for n, a in enumerate(site.etcd_addresses)]
        series = SERIES[machine(site.hosts.machine_type).series]
        template = self.template(
            "host",
            site.hosts.machine_type,
            (series.disk_type, site.hosts.disk // GIB),
            startup_script(),
            min_cpu_platform=series.min_cpu_platform,
            # One thread a core, so that no two guests share one.
            advanced_machine_features={"enable_nested_virtualization": True, "threads_per_core": 1},
        )
        self.group = self.healing_group(
            HOST_GROUP,
            template,
            self.alive("alive", TLS_PORT),
            base_instance_name=site.tenant.name,
            target_size=admitted(site.hosts.count),
            # Unlike EVEN, this passes over a zone that lacks the machine type.
            distribution_policy_target_shape="BALANCED",
            stateful_disks=[{"device_name": DATA_DISK, "delete_rule": "NEVER"}],
            opts=self.child(self.metadata, self.api_address, *self.etcd_addresses, protect=True),
        )
        self.register_outputs({})


class Front(Component):
    """An internal load balancer, which passes TLS through to the hosts, and its consumers."""

    def __init__(self, parent: pulumi.Resource, site: Site, network: Network, fleet: Fleet) -> None:
        super().__init__("front", parent, network.ready)
        project, region = site.project, site.hosts.region
        serving = gcp.compute.HealthCheck(
            "serving",
            project=project,
            name="serving",
            check_interval_sec=5,
            timeout_sec=5,
            unhealthy_threshold=3,
            https_health_check={"port": TLS_PORT, "request_path": "/healthz"},
            opts=self.child(),
        )
        backend = gcp.compute.RegionBackendService(
            "api-backend",
            project=project,
            name="api",
            region=region,
            load_balancing_scheme="INTERNAL",
            protocol="TCP",
            # Any host answers for any sandbox.
            session_affinity="NONE",
            health_checks=serving.id,
            backends=[{"group": fleet.group.instance_group, "balancing_mode": "CONNECTION"}],
            opts=self.child(),
        )
        rule = gcp.compute.ForwardingRule(
            "api",
            project=project,
            name="api",
            region=region,
            load_balancing_scheme="INTERNAL",
            ip_protocol="TCP",
            ports=[str(TLS_PORT)],
            ip_address=fleet.api_address.address,
            network=network.vpc.id,
            subnetwork=network.subnet.id,
            backend_service=backend.id,
            labels=site.labels,
            opts=self.child(),
        )
        self.attachment: pulumi.Output[str] | None = None
        if site.hosts.api.consumers:
            self.attachment = self._publish(site, network, rule).id
        self.register_outputs({})

    def _publish(
        self, site: Site, network: Network, rule: gcp.compute.ForwardingRule
    ) -> gcp.compute.ServiceAttachment:
        subnet = gcp.compute.Subnetwork(
            "consumers-subnet",
            project=site.project,
            name="consumers",
            region=site.hosts.region,
            network=network.vpc.id,
            ip_cidr_range=str(site.consumer_range),
            purpose="PRIVATE_SERVICE_CONNECT",
            opts=self.child(),
        )
        return gcp.compute.ServiceAttachment(
            "api-attachment",
            project=site.project,
            name="api",
            region=site.hosts.region,
            target_service=rule.id,
            nat_subnets=[subnet.id],
            enable_proxy_protocol=False,
            connection_preference="ACCEPT_MANUAL",
            consumer_accept_lists=[
                {"project_id_or_num": consumer, "connection_limit": _CONNECTIONS_PER_CONSUMER}
                for consumer in site.hosts.api.consumers
            ],
            # Otherwise a project keeps its connection after it leaves the list.
            reconcile_connections=True,
            opts=self.child(),
        )
