"""What a tenant's policy file may say."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, field_validator, model_validator

from secure_memory.audit.checkpoints import COSIGNATURE, VerifierKey
from secure_memory.errors import UnreadableFile
from secure_memory.inputs import NAME_PATTERN
from secure_memory.policy.periods import Period

Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
Span = Annotated[Period, PlainValidator(Period.parse)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class Purpose(Section):
    description: str


class Keys(Section):
    rotate_every: Span | None = None
    retire_after: Span | None = None


class Witness(Section):
    url: str
    key: str

    @field_validator("key")
    @classmethod
    def _is_a_witness_key(cls, key: str) -> str:
        try:
            if VerifierKey.parse(key).kind == COSIGNATURE:
                return key
        except UnreadableFile:
            pass
        raise ValueError("this is not a key that a witness printed")


class Audit(Section):
    checkpoint_every: Span = Period(1, "minute")
    witnesses: list[Witness] = []


class Policy(Section):
    version: Literal[1]
    name: Name
    production: bool = True
    default_purpose: Name
    purposes: dict[Name, Purpose]
    keys: Keys = Keys()
    audit: Audit = Audit()
    outbound_hosts: list[str] = []

    @model_validator(mode="after")
    def _references_hold(self) -> Self:
        if self.default_purpose not in self.purposes:
            raise ValueError("default_purpose is not among the purposes")
        if not all(self.allows(witness.url) for witness in self.audit.witnesses):
            raise ValueError("outbound_hosts must list the host of each witness, whose URL must be http or https")
        return self

    def allows(self, url: str) -> bool:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and parts.hostname in self.outbound_hosts
