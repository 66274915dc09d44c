"""The evidence pack's JSON. Auditors keep these, so a later version may only add to it."""

from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from casemate.base.kernels import MINIMAL

Mark = Literal["verified", "declared", "failed", "not covered"]
Outcome = Literal["passed", "failed", "not run"]


class Part(BaseModel, frozen=True):
    pass


class Finding(Part):
    """How one claim stands, for one tenant or for all."""

    status: Mark
    how: str
    when: str | None = Field(None, description="Of a verification, the oldest that it rests on.")


class Claim(Finding):
    id: str
    text: str
    controls: dict[str, list[str]] = Field(description="Control ids by framework.")
    tenants: dict[str, Finding]


class Question(Part):
    question: str
    answer: str
    status: Mark
    claims: list[str]


class Exceptional(Part, title="Exception"):
    tenant: str | None = None
    host: str | None = None
    time: str | None = None
    text: str


class Access(Part):
    profile: str
    access: str
    credential: str | None
    rule: str


class Profile(Part):
    name: str
    image: str
    reproducible: bool
    limits: dict[str, str]
    kernel: str = MINIMAL


class Key(Part):
    name: str
    profiles: list[str] | None = Field(description="Null is every profile.")
    expires: str | None
    by: str | None


class Check(Part):
    layer: str
    check: str
    claim: str
    status: Outcome
    detail: str = ""
    seconds: float | None = None


class Drill(Part):
    time: str
    actor: str
    status: Outcome
    checks: list[Check]


class Drift(Part):
    time: str
    status: Outcome
    faults: list[str]
    counts: dict[str, int] = Field({}, description="Its checks by their result.")


class Action(Part):
    """Something that an operator did."""

    time: str
    actor: str
    event: str
    text: str


class Image(Part):
    image: str = Field(description="Its name, and a digest of its kernel, agent and root.")
    isolation: str
    first: str
    last: str
    sandboxes: int


class KernelUse(Part):
    """The starts of one profile's sandboxes on one guest kernel."""

    profile: str
    kernel: str = Field(description="The one that ran.")
    declared_kernel: str | None = Field(description="The profile's, if another was substituted.")
    first: str
    last: str
    sandboxes: int
    resumes: int


class Fix(Part):
    time: str
    old_kernel: str
    kernel: str
    seconds: float = Field(description="From the fix being known to the last sandbox.")
    kernel_name: str = MINIMAL


class Host(Part):
    id: str
    log: Literal["verified", "failed", "missing"]
    trust: str = Field(description="Where the key and the checkpoint came from.")
    key: str | None = Field(None, description="The first signing key, in hex.")
    checkpoint: dict[str, int | str] | None = None
    records: int = Field(description="In the whole log. All that follows is within the period.")
    first: str | None = None
    last: str | None = None
    deployed: bool = False
    counts: dict[str, int] = {}
    alerts: dict[str, int] = {}
    images: list[Image] = []
    kernels: list[KernelUse] = []
    actions: list[Action] = []
    fixes: list[Fix] = []
    drill: Drill | None = Field(None, description="The latest.")
    drift: Drift | None = Field(None, description="The latest.")


class Incident(Part):
    id: str
    closed: bool
    entries: list[Action]


class Tenant(Part):
    name: str
    policy: str | None = Field(description="Its digest. Null if it is not in the policy.")
    place: str
    profiles: list[Profile]
    access: list[Access]
    keys: list[Key]
    hosts: list[Host]
    incidents: list[Incident]


class Funnel(Part):
    component: str
    release: str
    counts: dict[str, int] = Field(description="CVEs by their status.")
    overdue: int
    kernel: str | None = Field(None, description="Which guest kernel. Null for Firecracker.")

    @model_validator(mode="before")
    @classmethod
    def _default_kernel(cls, data: Any) -> Any:
        """A run with no `kernel` key is from a release that had only the minimal kernel."""
        is_guest = isinstance(data, dict) and data.get("component") == "Guest kernel"
        return {"kernel": MINIMAL} | data if is_guest else data


class Triage(Part):
    v: Literal[1] = 1
    time: str
    records_date: str
    funnels: list[Funnel]


class Pack(Part, title="Casemate evidence pack"):
    v: Literal[1] = 1
    made: str
    by: str
    casemate: str
    commit: str | None
    start: str | None = Field(description="Null is the start of each log.")
    end: str
    notice: str
    verdict: str
    questions: list[Question]
    claims: list[Claim]
    exceptions: list[Exceptional]
    triage: Triage | None = Field(description="The latest.")
    tenants: list[Tenant]
