"""Putting a model on the shelf, from a hub or a folder, and taking it off."""

import hashlib
import os
import shutil
import ssl
from pathlib import Path

from pydantic import ValidationError

from secure_memory import files
from secure_memory.errors import InvalidInput, ModelUnavailable, NotFound, UnreadableFile
from secure_memory.models import runtime, shelf
from secure_memory.models.shelf import GRAPH, TOKENIZER, Manifest, Model, Role
from secure_memory.records import Progress

DEFAULT = Model(
    name="all-MiniLM-L6-v2",
    role="embedder",
    graph_sha256="afdb6f1a0e45b715d0bb9b11772f032c399babd23bfc31fed1c170afc848bdb1",
    tokenizer_sha256="da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0",
)
MANIFEST = "manifest.json"

_REVISION = "Xenova/all-MiniLM-L6-v2/resolve/751bff37182d3f1213fa05d7196b954e230abad9"
_DOWNLOADS = {
    TOKENIZER: ("tokenizer.json", 711_661, DEFAULT.tokenizer_sha256),
    GRAPH: ("onnx/model_quantized.onnx", 22_972_370, DEFAULT.graph_sha256),
}


def install(source: files.StrPath | None = None, *, reranker: bool = False, progress: Progress | None = None) -> Model:
    """Install the default embedding model from the hub, or the model in a folder, in place of the present one.

    The model is tried first. If anything fails, the present one stays.
    """
    role: Role = "reranker" if reranker else "embedder"
    if reranker and source is None:
        raise InvalidInput("There is no default reranker: name a folder that holds one.")
    runtime.libraries()
    with files.named_os_errors():
        shelf.directory().mkdir(parents=True, exist_ok=True)
        with files.Lock(shelf.directory() / ".lock"):
            staging = shelf.directory() / ".partial"
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                model = _fetch(staging, progress) if source is None else _copy(Path(source), staging, role)
                _try(model, staging)
                _switch(model, staging)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    return model


def remove(*, reranker: bool = False) -> None:
    """Remove the embedding model or the reranker, even a damaged one."""
    role: Role = "reranker" if reranker else "embedder"
    if shelf.stamp(role) is None:
        raise NotFound(f"No {role} is installed.")
    with files.named_os_errors(), files.Lock(shelf.directory() / ".lock"):
        shelf.record_path(role).unlink(missing_ok=True)
        _sweep(role)


def _fetch(staging: Path, progress: Progress | None) -> Model:
    import httpx2

    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    done, total = 0, sum(size for _, size, _ in _DOWNLOADS.values())
    try:
        # Without a bundle the client follows SSL_CERT_FILE and SSL_CERT_DIR. A mirror may be slow to its first byte.
        trust = ssl.create_default_context(cafile=bundle) if bundle else True
        client = httpx2.Client(verify=trust, follow_redirects=True, timeout=httpx2.Timeout(600, connect=30))
    except (OSError, ValueError, ImportError, httpx2.InvalidURL):
        raise ModelUnavailable("The CA certificates or the proxy that the environment names cannot be used.") from None
    try:
        with client:
            for name, (remote, size, sha256) in _DOWNLOADS.items():
                with (
                    client.stream("GET", f"{endpoint}/{_REVISION}/{remote}") as response,
                    (staging / name).open("wb") as file,
                ):
                    if not response.is_success:
                        raise ModelUnavailable(f"The model hub answered {response.status_code} for {remote}.")
                    for chunk in response.iter_bytes():
                        done += file.write(chunk)
                        if file.tell() > size:
                            break
                        if progress:
                            progress(done, total)
                if _sha256(staging / name) != sha256:
                    raise ModelUnavailable(f"The hub's {remote} does not match its pinned checksum.")
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise ModelUnavailable(f"The model hub cannot be reached ({type(error).__name__}).") from None
    return DEFAULT


def _copy(source: Path, staging: Path, role: Role) -> Model:
    graphs = [*source.glob("*.onnx")] or [*source.glob("onnx/*.onnx")]
    graphs = [graph for graph in graphs if graph.name == GRAPH] or graphs
    if len(graphs) != 1 or not graphs[0].is_file() or not (source / TOKENIZER).is_file():
        raise UnreadableFile(f"{source} must hold {TOKENIZER}, and {GRAPH} or just one other .onnx file.")
    manifest = _manifest(source / MANIFEST)
    shutil.copyfile(graphs[0], staging / GRAPH)
    shutil.copyfile(source / TOKENIZER, staging / TOKENIZER)
    digests = {"graph_sha256": _sha256(staging / GRAPH), "tokenizer_sha256": _sha256(staging / TOKENIZER)}
    # The default model is the same model when it is carried in by hand, so its vectors stay valid.
    named = {"name": DEFAULT.name} if DEFAULT.model_dump().items() >= digests.items() else {}
    return Model.model_validate(named | manifest.model_dump(exclude_unset=True) | digests | {"role": role})


def _manifest(path: Path) -> Manifest:
    try:
        return Manifest.model_validate_json(path.read_bytes()) if path.exists() else Manifest()
    except ValidationError as error:
        first = error.errors()[0]
        raise UnreadableFile(": ".join(map(str, (path, *first["loc"], first["msg"]))) + ".") from None


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _try(model: Model, folder: Path) -> None:
    """Run the shortest and the longest input, so that neither can fail later in the background."""
    texts = ["", "a " * model.max_tokens]
    try:
        if model.role == "embedder":
            runtime.OnnxEmbedder(model, folder).embed(texts)
        else:
            runtime.OnnxReranker(model, folder).scores("a", texts)
    except ModelUnavailable as error:
        raise UnreadableFile(str(error)) from None


def _switch(model: Model, staging: Path) -> None:
    model.folder.mkdir(exist_ok=True)
    for name in (GRAPH, TOKENIZER):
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
