"""Putting a model on the shelf, from a hub or a folder, and taking it off."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from secure_memory._base import files
from secure_memory.errors import InvalidInput, ModelUnavailable, NotFound, UnreadableFile
from secure_memory.language.models import hub, runtime, shelf
from secure_memory.language.models.hub import CHANGE, DEFAULT
from secure_memory.language.models.published import Published
from secure_memory.language.models.shelf import GRAPH, MANIFEST, TOKENIZER, WEIGHTS, Manifest, Model, Role
from secure_memory.records import Progress

# For calibration. Each text answers its own question, and none of the others.
_PAIRS = {
    "When did she get her dog?": "We adopted a puppy from the shelter last spring, and he already sleeps on the sofa.",
    "Which payment provider did we choose?": "After the call we decided that Adyen will handle all card transactions.",
    "Why did the deployment fail?": "The release was rolled back because the database migration timed out.",
    "What is Tom allergic to?": "Please leave out the peanuts, they give me a rash and I can hardly breathe.",
    "Where does Maria live now?": "I finally moved to Lisbon! The flat is tiny, but it looks out on the river.",
    "What instrument does his son play?": "Our boy has been taking violin lessons, and his first concert is on Friday.",
    "How much was the car repair?": "The garage charged me 900 euros for new brakes and a clutch.",
    "Who signs off on contracts?": "Any agreement with a supplier needs approval from the head of legal.",
    "What sport does Anna do?": "I've been training for a marathon, so I run every morning before work.",
    "Which book did they recommend?": "You should really read Middlemarch, it's the best novel I know.",
    "How do I reset my password?": "Click the link on the sign-in page and we will e-mail you a new login code.",
    "What grows in their garden?": "The tomatoes and beans that we planted behind the house are coming up nicely.",
    "What did the doctor say about the knee?": "The scan showed a torn ligament, so I need surgery and physiotherapy.",
    "Where did they go on holiday?": "We just got back from two weeks of beaches and temples in Thailand.",
    "What is Omar studying?": "My chemistry degree is hard going, with three exams at the university this term.",
    "When is the tax return due?": "The accountant must file our income declaration by the end of July.",
}
# How far the floor lies on the way from an unrelated text to an answer. One or two unrelated texts in 100 pass it.
_SHARE = 0.75
_LEAST_GAP = 0.01


def install(
    source: files.StrPath | None = None,
    *,
    name: str | None = None,
    reranker: bool = False,
    progress: Progress | None = None,
) -> Model:
    """Install the model in a folder, or else a pinned one from the hub, in place of the present one.

    With no argument, the embedding model and the change model are installed, and the first is returned. A model is
    tried first. If anything fails, the present one stays.
    """
    if source is not None and name is not None:
        raise InvalidInput("Give a model's name or a folder, not both.")
    is_change = name == "change" or (source is not None and _holds_change_model(Path(source)))
    model = _install("reranker" if reranker else "change" if is_change else "embedder", source, name, progress)
    if source is None and name is None and not reranker:
        _install("change", None, None, progress)
    return model


def _holds_change_model(folder: Path) -> bool:
    """Its publisher's folder, or a copy of an installed one."""
    with files.named_os_errors():
        # Either file suffices, since a damaged download must not pass for an embedding model.
        return Published(folder).manifest().name == CHANGE.manifest.name or any(
            _is_pinned(folder, name) for name in ("config.json", WEIGHTS)
        )


def _is_pinned(folder: Path, name: str) -> bool:
    path, [(size, sha256)] = folder / name, [pin[1:] for pin in CHANGE.files if pin[0] == name]
    return path.is_file() and path.stat().st_size == size and shelf.sha256(path) == sha256


def _install(role: Role, source: files.StrPath | None, name: str | None, progress: Progress | None) -> Model:
    offer = hub.offer(role, name)
    runtime.libraries()
    with files.named_os_errors():
        shelf.directory().mkdir(parents=True, exist_ok=True)
        with files.Lock(shelf.directory() / ".lock"):
            staging = shelf.directory() / ".partial"
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                folder = hub.fetch(offer, staging / "download", progress) if source is None else Path(source)
                try:
                    model = _prepare_change(folder, staging) if role == "change" else _prepare(folder, staging, role)
                except ModelUnavailable as error:
                    raise UnreadableFile(str(error)) from None
                except ValidationError as error:
                    first = error.errors()[0]
                    raise UnreadableFile(": ".join(map(str, (folder, *first["loc"], first["msg"]))) + ".") from None
                _switch(model, staging)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    return model


def remove(*, reranker: bool = False, change: bool = False) -> None:
    """Remove the embedding model, the reranker or the change model, even a damaged one."""
    role: Role = "reranker" if reranker else "change" if change else "embedder"
    if shelf.stamp(role) is None:
        raise NotFound(f"No {role}{' model' * change} is installed.")
    with files.named_os_errors(), files.Lock(shelf.directory() / ".lock"):
        shelf.record_path(role).unlink(missing_ok=True)
        _sweep(role)


def _prepare_change(source: Path, staging: Path) -> Model:
    # The publisher's own graph lacks our adapter.
    is_built = (source / GRAPH).exists() and Published(source).manifest().name == CHANGE.manifest.name
    for name in [TOKENIZER] if is_built else [name for name, _, _ in CHANGE.files]:
        if not _is_pinned(source, name):
            raise UnreadableFile(f"{source / name} is not that of {CHANGE.repository} at {CHANGE.revision}.")
    if is_built:
        Published(source).write_files(staging)
    else:
        from secure_memory.language.models import bert

        config = json.loads((source / "config.json").read_bytes())
        (staging / GRAPH).write_bytes(bert.change_graph(source / WEIGHTS, config))
        shutil.copyfile(source / TOKENIZER, staging / TOKENIZER)
    model = Model.model_validate(CHANGE.manifest.model_dump() | _digests(staging) | {"role": "change"})
    runtime.OnnxChangeModel(model, staging).chances(*["a " * model.max_tokens] * 2)
    return model


def _digests(folder: Path) -> dict[str, str]:
    return {"graph_sha256": shelf.sha256(folder / GRAPH), "tokenizer_sha256": shelf.sha256(folder / TOKENIZER)}


def _prepare(source: Path, staging: Path, role: Role) -> Model:
    """Put a folder's graph and tokenizer into `staging`, and try them."""
    published = Published(source)
    chosen = published.manifest().model_dump(exclude_unset=True)
    published.write_files(staging)
    digests = _digests(staging)
    # The default model is the same model when it is carried in by hand, so its vectors stay valid.
    is_default = DEFAULT.model_dump().items() >= digests.items()
    settings = (DEFAULT.model_dump() if is_default else published.settings()) | chosen | digests | {"role": role}
    model = Model.model_validate(settings)
    # The shortest and the longest input run now, so that neither can fail later in the background.
    extremes = ["", "a " * model.max_tokens]
    if role == "reranker":
        runtime.OnnxReranker(model, staging).scores("a", extremes)
        return model
    embedder = runtime.OnnxEmbedder(model, staging)
    published.require_cosine()
    if not embedder.is_complete:
        published.require_plain_pooling()
    embedder.embed(extremes)
    return Model.model_validate(calibrate(embedder.embed) | settings)


def _switch(model: Model, staging: Path) -> None:
    model.folder.mkdir(exist_ok=True)
    # With its manifest, the folder is the same model when it is installed on another machine.
    (staging / MANIFEST).write_text(model.model_dump_json(include=set(Manifest.model_fields), indent=2), "utf-8")
    for name in (GRAPH, TOKENIZER, MANIFEST):
        files.sync(staging / name)
        (staging / name).replace(model.folder / name)
    files.sync(model.folder)
    with files.replacing(shelf.record_path(model.role)) as record:
        # A model is no secret, and is often installed by another account than the one that serves.
        os.fchmod(record.fileno(), (model.folder / GRAPH).stat().st_mode & 0o666)
        record.write(model.model_dump_json(indent=2).encode())
    _sweep(model.role, keep=model.folder)


def _sweep(role: Role, keep: Path | None = None) -> None:
    for folder in shelf.directory().glob(f"{role}-{'[0-9a-f]' * 32}"):
        if folder != keep:
            shutil.rmtree(folder)


def calibrate(embed: Callable[..., NDArray[np.float32]]) -> dict[str, float]:
    """A model's floor and baseline, or nothing if it cannot tell these texts apart.

    Unrelated texts score about 0.05 with one model and 0.75 with another.
    """
    cosines = embed(list(_PAIRS), is_query=True) @ embed(list(_PAIRS.values())).T
    unrelated = cosines[~np.eye(len(_PAIRS), dtype=bool)]
    baseline = float(unrelated.mean())
    gap = float(cosines.diagonal().mean()) - baseline
    if gap < max(_LEAST_GAP, float(unrelated.std())):
        return {}
    return {"floor": round(baseline + _SHARE * gap, 3), "baseline": round(baseline, 3)}
