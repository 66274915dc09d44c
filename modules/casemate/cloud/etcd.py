"""The etcd nodes of a tenant that has several hosts."""

import pulumi
import pulumi_gcp as gcp

from casemate.cloud.costs import ETCD_DISK_GIB, ETCD_MACHINE
from casemate.cloud.fleet import Fleet
from casemate.cloud.machines import Ground, Machines
from casemate.cloud.startup import startup_script
from casemate.policy.servers import PEER_PORT
from casemate.sync.settings import DATA_DISK


class Etcd(Machines):
    """A node in each of three zones. Each keeps its address and its data disk when it is healed."""

    def __init__(
        self,
        parent: pulumi.Resource,
        ground: Ground,
        account: gcp.serviceaccount.Account,
        fleet: Fleet,
        releases: gcp.storage.Bucket,
        secret: gcp.secretmanager.Secret,
    ) -> None:
        super().__init__("etcd", parent, ground, account, ground.network.ready)
        site = ground.site
        grants = [
            gcp.storage.BucketIAMMember(
                "etcd-reads-releases",
                bucket=releases.name,
                role="roles/storage.objectViewer",
                member=account.member,
                opts=self.child(),
            ),
            gcp.secretmanager.SecretIamMember(
                "etcd-reads-seed",
                project=site.project,
                secret_id=secret.secret_id,
                role="roles/secretmanager.secretAccessor",
                member=account.member,
                opts=self.child(),
            ),
        ]
        disk, script = ("pd-balanced", ETCD_DISK_GIB), startup_script(node=True)
        # With no size of its own: each configuration below makes one machine.
        group = self.healing_group(
            "etcd",
            self.template("etcd", ETCD_MACHINE, disk, script),
            # It listens there with or without a majority, whose loss healing would not cure.
            self.alive("etcd-alive", PEER_PORT),
            base_instance_name="etcd",
            distribution_policy_target_shape="EVEN",
            stateful_disks=[
                {"device_name": DATA_DISK, "delete_rule": "ON_PERMANENT_INSTANCE_DELETION"}
            ],
            opts=self.child(*grants, fleet.metadata),
        )
        made: list[pulumi.Resource] = []
        for number, address in enumerate(fleet.etcd_addresses):
            node = gcp.compute.RegionPerInstanceConfig(
                f"etcd-{number}",
                project=site.project,
                region=site.hosts.region,
                region_instance_group_manager=group.name,
                name=f"etcd-{number}",
                preserved_state={
                    "internal_ips": [
                        {
                            "interface_name": "nic0",
                            "ip_address": {"address": address.self_link},
                            "auto_delete": "NEVER",
                        }
                    ]
                },
                remove_instance_on_destroy=True,
                # In turn, so that each goes to a zone that has none yet.
                opts=self.child(*made),
            )
            made.append(node)
        self.register_outputs({})
