"""What a local host keeps beside the files of every host."""

import fcntl
import json
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from casemate.base.errors import CasemateError
from casemate.base.files import write_atomic
from casemate.base.home import local_host_dir
from casemate.base.layout import HostLayout
from casemate.local.client import Api
from casemate.local.sources import unchanged


@dataclass(frozen=True)
class Settings:
    """How the operator's commands reach the host. Only the operator can read it."""

    api_key: str
    # The policy that was published: its folder, its meaning and the bytes of its files.
    policies: str
    digest: str
    sources: str
    lifetimes: dict[str, int]


class LocalLayout(HostLayout):
    @classmethod
    def of(cls, tenant: str) -> Self:
        return cls(local_host_dir(tenant))

    @property
    def tenant(self) -> str:
        return self.root.name

    @property
    def operator(self) -> Path:
        """No service can see this directory."""
        return self.root / "operator"

    @property
    def key_handover(self) -> Path:
        """The operator leaves the sealing key here, and the keeper moves it to the broker."""
        return self.operator / "sealing.key"

    @property
    def keeper_lock(self) -> Path:
        return self.run / "keeper.lock"

    @property
    def keeper_status(self) -> Path:
        return self.run / "keeper.json"

    def output(self, name: str) -> Path:
        """What a service or the keeper has printed."""
        return self.root / "output" / f"{name}.log"

    def settings(self) -> Settings | None:
        try:
            return Settings(**json.loads((self.operator / "settings.json").read_bytes()))
        except FileNotFoundError:
            return None

    def save(self, settings: Settings) -> None:
        write_atomic(self.operator / "settings.json", json.dumps(asdict(settings)).encode(), 0o600)

    def api(self, timeout: float | None = None) -> Api:
        settings = self.settings()
        assert settings
        return Api(json.loads(self.config.read_bytes())["api_port"], settings.api_key, timeout)

    def read_monitor(self) -> str | None:
        """The monitor that the host last started with, or None if it has never started."""
        if not self.config.exists():
            return None
        return str(json.loads(self.config.read_bytes())["monitor"])

    def list_published_images(self) -> list[str]:
        return (
            list(json.loads(self.release.read_bytes())["images"]) if self.release.exists() else []
        )

    def require_running(self, policies: Path) -> Settings:
        """No sandbox should run under rules other than those that its user is looking at."""
        settings = self.settings()
        if settings is None or not self.running():
            fault = "has no running host"
        elif not unchanged(policies, self.tenant, settings.sources, settings.digest):
            fault = f"runs a policy other than the one in {policies}"
        else:
            return settings
        option = [] if policies == Path("policies") else ["--policies", str(policies)]
        command = shlex.join(["casemate", "up", "--local", self.tenant, *option])
        raise CasemateError(f"{self.tenant} {fault}. Run: {command}")

    def running(self) -> bool:
        """The keeper holds a lock, which no crash can leave behind."""
        try:
            with self.keeper_lock.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False
