"""What a tenant's hosts and its etcd nodes have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pulumi
import pulumi_gcp as gcp

from casemate.cloud.component import Component
from casemate.cloud.costs import BOOT_DISK_GIB
from casemate.cloud.names import Site
from casemate.cloud.network import Network
from casemate.sync.settings import DATA_DISK

IMAGE = "projects/debian-cloud/global/images/family/debian-13"
# Time for a first boot to install and deploy, before failed probes count.
_FIRST_BOOT_SECONDS = 900
# A regional group needs at least one for each zone.
_MAX_UNAVAILABLE = 4


@dataclass(frozen=True)
class Ground:
    site: Site
    network: Network
    disk_key: pulumi.Input[str]
    published: pulumi.Output[Any]

    def admitted[T](self, value: T) -> pulumi.Output[T]:
        """It takes effect only once the release is published, which may be refused."""
        return self.published.apply(lambda _: value)


class Machines(Component):
    def __init__(
        self,
        name: str,
        parent: pulumi.Resource,
        ground: Ground,
        account: gcp.serviceaccount.Account,
        after: Sequence[pulumi.Resource],
    ) -> None:
        super().__init__(name, parent, after)
        self._ground, self._site, self._account = ground, ground.site, account

    def alive(self, name: str, port: int) -> gcp.compute.HealthCheck:
        """Only a long silence heals a machine. A refused release or a lost key is not cured so."""
        return gcp.compute.HealthCheck(
            name,
            project=self._site.project,
            name=name,
            check_interval_sec=60,
            timeout_sec=20,
            unhealthy_threshold=5,
            tcp_health_check={"port": port},
            opts=self.child(),
        )

    def template(
        self, role: str, machine_type: str, data: tuple[str, int], script: str, **more: Any
    ) -> gcp.compute.InstanceTemplate:
        """`data` is the type of both disks, and the GiB of the one that outlasts healing."""
        site, (disk_type, size) = self._site, data
        key = self._ground.disk_key
        return gcp.compute.InstanceTemplate(
            f"{role}-template",
            project=site.project,
            name_prefix=f"{role}-",
            region=site.hosts.region,
            machine_type=machine_type,
            shielded_instance_config={
                "enable_secure_boot": True,
                "enable_vtpm": True,
                "enable_integrity_monitoring": True,
            },
            can_ip_forward=False,
            disks=[
                {
                    "boot": True,
                    "auto_delete": True,
                    "source_image": IMAGE,
                    "disk_type": disk_type,
                    "disk_size_gb": BOOT_DISK_GIB,
                    "disk_encryption_key": {"kms_key_self_link": key},
                },
                {
                    "boot": False,
                    "auto_delete": False,
                    "device_name": DATA_DISK,
                    "disk_type": disk_type,
                    "disk_size_gb": size,
                    "disk_encryption_key": {"kms_key_self_link": key},
                },
            ],
            network_interfaces=[
                {"subnetwork": self._ground.network.subnet.id, "nic_type": "GVNIC"}
            ],
            service_account={"email": self._account.email, "scopes": ["cloud-platform"]},
            metadata={
                "startup-script": script,
                "enable-oslogin": "TRUE",
                "block-project-ssh-keys": "TRUE",
                "serial-port-enable": "FALSE",
            },
            labels=site.labels,
            opts=self.child(),
            **more,
        )

    def healing_group(
        self,
        name: str,
        template: gcp.compute.InstanceTemplate,
        alive: gcp.compute.HealthCheck,
        **more: Any,
    ) -> gcp.compute.RegionInstanceGroupManager:
        return gcp.compute.RegionInstanceGroupManager(
            name,
            project=self._site.project,
            name=name,
            region=self._site.hosts.region,
            versions=[{"instance_template": template.id}],
            auto_healing_policies={
                "health_check": alive.id,
                "initial_delay_sec": _FIRST_BOOT_SECONDS,
            },
            # A new template reaches a machine when it is healed, and never stops one.
            update_policy={
                "type": "OPPORTUNISTIC",
                "minimal_action": "REFRESH",
                "instance_redistribution_type": "NONE",
                "replacement_method": "RECREATE",
                "max_surge_fixed": 0,
                "max_unavailable_fixed": _MAX_UNAVAILABLE,
            },
            instance_lifecycle_policy={"force_update_on_repair": "YES"},
            **more,
        )
