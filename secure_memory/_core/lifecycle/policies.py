"""Reading, comparing and changing a tenant's policy."""

import difflib
from dataclasses import dataclass

from secure_memory._base.files import StrPath
from secure_memory._core import policy as policies
from secure_memory._core.access.permissions import Caller, require_local
from secure_memory._core.deletion import retention
from secure_memory._core.gate.gate import Gate
from secure_memory._core.policy import Policy, prose
from secure_memory.records import Progress

_DROPPED = "! The purpose {} is dropped. No agent can use its data, which keeps its present retention periods."


@dataclass(frozen=True, slots=True)
class PolicyChange:
    """`changes` are lines of the explanation that go (-) or come (+), and warnings (!). Counts are by layer, today."""

    changes: list[str]
    would_delete: dict[str, int]
    already_due: dict[str, int]


class Policies:
    def __init__(self, gate: Gate, caller: Caller) -> None:
        self._gate, self._control, self._caller = gate, gate.control, caller

    def in_force(self, tenant: str) -> Policy:
        """As parsed, for the commands and the console. Its fields may change: the stable form is the file."""
        return self._control.permit(self._caller, tenant, "policy.read").policy

    def purposes(self, tenant: str) -> list[str]:
        return list(self.in_force(tenant).purposes)

    def explain(self, tenant: str) -> str:
        """The policy in force, as prose for sign-off, with the hash that events name."""
        found = self._control.permit(self._caller, tenant, "policy.read")
        return f"{prose.explain(found.policy)}\nSHA-256: {found.policy_hash}\n"

    def record_of_processing(self, tenant: str) -> str:
        return prose.record_of_processing(self.in_force(tenant))

    def diff(self, tenant: str, policy: StrPath, *, progress: Progress | None = None) -> PolicyChange:
        """What another policy would change and delete. Nothing is applied."""
        require_local(self._caller)
        old, new = self.in_force(tenant), policies.parse(policies.read_text(policy))
        lines = difflib.ndiff(prose.explain(old).splitlines(), prose.explain(new).splitlines())
        changes = [line for line in lines if line[0] in "+-" or line.startswith("  Purpose")]
        changes += [_DROPPED.format(name) for name in old.purposes if name not in new.purposes]
        would_delete, already_due = retention.would_delete(self._gate, tenant, [new, old], progress)
        return PolicyChange(changes if old != new else [], would_delete, already_due)

    def set(self, tenant: str, policy: StrPath) -> None:
        """Apply a preset or a file. It takes the holder of the keyring, since a policy says who must approve."""
        text, digest = policies.read(policy)
        details, document = {"policy": digest}, {"name": tenant, "policy": text}
        self._control.run(self._caller, tenant, "policy.change", lambda t: t.decide("policy.change", details, document))
