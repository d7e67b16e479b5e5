"""The models that can be installed by name, each pinned by revision and checksums, and their download."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path

from secure_memory.errors import InvalidInput, ModelUnavailable
from secure_memory.language.models import shelf
from secure_memory.language.models.shelf import MANIFEST, Manifest, Model, Role
from secure_memory.records import Progress

DEFAULT = Model(
    name="all-MiniLM-L6-v2",
    role="embedder",
    graph_sha256="afdb6f1a0e45b715d0bb9b11772f032c399babd23bfc31fed1c170afc848bdb1",
    tokenizer_sha256="da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0",
)


@dataclass(frozen=True)
class Offer:
    """Each of `files` is a path in the repository, its size in bytes and its SHA-256."""

    manifest: Manifest
    repository: str
    revision: str
    files: list[tuple[str, int, str]]


CHANGE = Offer(
    Manifest(name="nli-deberta-v3-xsmall-change", max_tokens=128),
    "cross-encoder/nli-deberta-v3-xsmall",
    "a150876415327c80daeff35ca6f68f5ed8cf5c24",
    [
        ("config.json", 1053, "8d9f07bf7ba54a6fc3b1962483056f94c39dcf188db4cf61843e1c88f94b2342"),
        ("tokenizer.json", 8_656_624, "5124ef2ead1a10a717703bc436de7f353da76d6340e4587719b42b1693707964"),
        ("model.safetensors", 283_353_172, "4e4fc4977f8d29d2a164255c8f69b9d6c158deeb309bb5e70445b94666ccd9e9"),
    ],
)
OFFERS: dict[Role, dict[str, Offer]] = {
    "embedder": {
        "english": Offer(
            Manifest(name=DEFAULT.name),
            "Xenova/all-MiniLM-L6-v2",
            "751bff37182d3f1213fa05d7196b954e230abad9",
            [
                ("tokenizer.json", 711_661, DEFAULT.tokenizer_sha256),
                ("onnx/model_quantized.onnx", 22_972_370, DEFAULT.graph_sha256),
            ],
        ),
        "multilingual": Offer(
            Manifest(name="paraphrase-multilingual-MiniLM-L12-v2", max_tokens=128),
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
            "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
            [
                ("config.json", 645, "6300193cb75e01cf80c96decef7187dfb33094d97cc1490b7ead6ff134476e4e"),
                ("tokenizer.json", 9_081_518, "2c3387be76557bd40970cec13153b3bbf80407865484b209e655e5e4729076b8"),
                ("model.safetensors", 470_641_600, "eaa086f0ffee582aeb45b36e34cdd1fe2d6de2bef61f8a559a1bbc9bd955917b"),
            ],
        ),
    },
    "reranker": {
        "english": Offer(
            Manifest(name="ms-marco-MiniLM-L6-v2", max_tokens=512),
            "cross-encoder/ms-marco-MiniLM-L6-v2",
            "233902d25c440f23af6f7d6e94d2946bac0bee0a",
            [
                ("config.json", 794, "380e02c93f431831be65d99a4e7e5f67c133985bf2e77d9d4eba46847190bacc"),
                ("tokenizer.json", 711_396, "d241a60d5e8f04cc1b2b3e9ef7a4921b27bf526d9f6050ab90f9267a1f9e5c66"),
                ("model.safetensors", 90_870_598, "821d1aa69520101d6e0737f78a042ae25b19e5cb9160701909d10434f4aeb0ae"),
            ],
        ),
    },
    "change": {"change": CHANGE},
}


def offer(role: Role, name: str | None) -> Offer:
    if found := OFFERS[role].get(next(iter(OFFERS[role])) if name is None else name):
        return found
    raise InvalidInput(f"No {role} has that name. Choose {' or '.join(OFFERS[role])}, or give a folder.")


def fetch(offer: Offer, folder: Path, progress: Progress | None) -> Path:
    """Download a model into a new folder, from which it can be installed."""
    import httpx2

    folder.mkdir()
    (folder / MANIFEST).write_text(offer.manifest.model_dump_json(exclude_unset=True), "utf-8")
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    done, total = 0, sum(size for _, size, _ in offer.files)
    try:
        # Without a bundle the client follows SSL_CERT_FILE and SSL_CERT_DIR. A mirror may be slow to its first byte.
        trust = ssl.create_default_context(cafile=bundle) if bundle else True
        client = httpx2.Client(verify=trust, follow_redirects=True, timeout=httpx2.Timeout(600, connect=30))
    except (OSError, ValueError, ImportError, httpx2.InvalidURL):
        raise ModelUnavailable("The CA certificates or the proxy that the environment names cannot be used.") from None
    try:
        with client:
            for remote, size, sha256 in offer.files:
                path = folder / Path(remote).name
                url = f"{endpoint}/{offer.repository}/resolve/{offer.revision}/{remote}"
                with client.stream("GET", url) as response, path.open("wb") as file:
                    if not response.is_success:
                        raise ModelUnavailable(f"The model hub answered {response.status_code} for {remote}.")
                    for chunk in response.iter_bytes():
                        done += file.write(chunk)
                        if file.tell() > size:
                            break
                        if progress:
                            progress(done, total)
                if shelf.sha256(path) != sha256:
                    raise ModelUnavailable(f"The hub's {remote} does not match its pinned checksum.")
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise ModelUnavailable(f"The model hub cannot be reached ({type(error).__name__}).") from None
    return folder
