"""Where models lie: a record for each role, which names a folder of files that never change."""

import hashlib
import os
import sys
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from secure_memory.errors import ModelUnavailable

Role = Literal["embedder", "reranker", "change"]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

GRAPH = "model.onnx"
TOKENIZER = "tokenizer.json"
MANIFEST = "manifest.json"
WEIGHTS = "model.safetensors"


class Manifest(BaseModel):
    """How to use a model's files."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    name: str = Field(default="custom", pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$")
    pooling: Literal["mean", "cls", "last", "max"] = "mean"
    query_prefix: str = Field(default="", max_length=500)
    passage_prefix: str = Field(default="", max_length=500)
    max_tokens: int = Field(default=256, ge=8, le=8192)
    # Left out where it is 0, so that the ids of models installed without it stay the same.
    first_position: int = Field(default=0, ge=0, exclude_if=lambda position: position == 0)
    floor: float = Field(default=0.3, ge=-1, lt=1)
    baseline: float = Field(default=0.05, ge=-1, lt=1)


class Model(Manifest):
    """An installed model."""

    version: Literal[1] = 1
    role: Role
    graph_sha256: Sha256
    tokenizer_sha256: Sha256

    @property
    def id(self) -> str:
        # The floor and the baseline change no vector, so new ones must not cause everything to be indexed again.
        digest = hashlib.sha256(self.model_dump_json(exclude={"floor", "baseline"}).encode()).hexdigest()
        return f"{self.name}-{digest[:16]}"

    @property
    def folder(self) -> Path:
        return directory() / f"{self.role}-{self.graph_sha256[:16]}{self.tokenizer_sha256[:16]}"


def directory() -> Path:
    return _directory(*map(os.environ.get, ("SECURE_MEMORY_MODELS", "XDG_CACHE_HOME", "HOME")))


@lru_cache(maxsize=1)
def _directory(chosen: str | None, cache: str | None, _home: str | None) -> Path:
    # Path.expanduser raises for an account without a home, which should simply have no models.
    usual = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")  # noqa: PTH111
    return Path(chosen) if chosen else Path(cache or usual, "secure-memory", "models")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def record_path(role: Role) -> Path:
    return directory() / f"{role}.json"


def stamp(role: Role) -> tuple[int, ...] | None:
    """What changes whenever a role's model is installed or removed."""
    try:
        status = os.stat(f"{directory()}/{role}.json")  # noqa: PTH116 (every recall comes here, and Path is slower)
    except OSError as error:
        # A service that may not enter its home directory has no models there; a chosen directory must be readable.
        if isinstance(error, FileNotFoundError) or not os.environ.get("SECURE_MEMORY_MODELS"):
            return None
        raise unreadable(error) from None
    return status.st_dev, status.st_ino, status.st_ctime_ns, status.st_size


def unreadable(error: OSError) -> ModelUnavailable:
    return ModelUnavailable(f"A file of the model in {directory()} cannot be read: {error.strerror}.")


def read(role: Role) -> Model | None:
    if stamp(role) is None:
        return None
    try:
        return Model.model_validate_json(record_path(role).read_bytes())
    except ValidationError:
        raise ModelUnavailable(f"{record_path(role)} is damaged, or was written by a newer version.") from None


def installed() -> list[Model]:
    """The installed models, without loading them."""
    try:
        return [model for role in get_args(Role) if (model := read(role))]
    except OSError as error:
        raise unreadable(error) from None
