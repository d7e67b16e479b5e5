"""A model's folder as its publisher laid it out, with the settings of transformers and sentence-transformers."""

import json
import shutil
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from secure_memory.errors import UnreadableFile
from secure_memory.language.models.shelf import GRAPH, MANIFEST, TOKENIZER, WEIGHTS, Manifest

Content = TypeVar("Content")

# A sum over the root of the length points where the mean does.
_POOLINGS = {"mean": "mean", "mean_sqrt_len": "mean", "max": "max", "cls": "cls", "lasttoken": "last"}
_QUERY_PROMPTS = ("query", "search_query", "retrieval.query")
_PASSAGE_PROMPTS = ("document", "passage", "corpus", "search_document", "retrieval.passage")
_POSITIONS_START_AT_TWO = ("roberta", "xlm-roberta", "camembert", "mpnet")
# Attention needs memory by the square of the length: gigabytes at 8,192 tokens.
_MOST_TOKENS = 2048
# transformers writes a huge number where it knows no limit.
_NO_LIMIT = 10**9


class _Module(BaseModel):
    type: str
    path: str = ""


class _Usage(BaseModel):
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: str | None = None


class _Transformer(BaseModel):
    max_seq_length: int | None = None
    model_max_length: float | None = None
    max_position_embeddings: int | None = None
    model_type: str | None = None
    do_lower_case: bool | None = None


def _read(path: Path, shape: type[Content], absent: str = "{}") -> Content:
    try:
        return TypeAdapter(shape).validate_json(path.read_bytes() if path.exists() else absent)
    except ValidationError as error:
        first = error.errors()[0]
        raise UnreadableFile(": ".join(map(str, (path, *first["loc"], first["msg"]))) + ".") from None


class Published:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # A repository's onnx folder often has a tokenizer of its own, but not the settings.
        self._root = root = (
            folder.parent if folder.name == "onnx" and (folder.parent / "modules.json").exists() else folder
        )
        modules = _read(root / "modules.json", list[_Module], absent="[]")
        self._modules = {module.type.rpartition(".")[2]: module.path for module in modules}
        self._pooling = _read(root / self._modules.get("Pooling", "1_Pooling") / "config.json", dict[str, Any])
        self._usage = _read(root / "config_sentence_transformers.json", _Usage)
        self._sentences = _read(root / "sentence_bert_config.json", _Transformer)

    def manifest(self) -> Manifest:
        return _read(self._folder / MANIFEST, Manifest)

    def write_files(self, target: Path) -> None:
        """Write the graph and the tokenizer."""
        graphs = [*self._folder.glob("*.onnx")] or [*self._folder.glob("onnx/*.onnx")]
        graphs = [graph for graph in graphs if graph.name == GRAPH] or graphs or [self._folder / WEIGHTS]
        if len(graphs) != 1 or not graphs[0].is_file() or not (self._folder / TOKENIZER).is_file():
            raise UnreadableFile(
                f"{self._folder} must hold {TOKENIZER}, and {GRAPH}, just one other .onnx file or {WEIGHTS}."
            )
        if graphs[0].name == WEIGHTS:
            try:
                from secure_memory.language.models import bert
            except ImportError:
                raise UnreadableFile("This model needs an extra: pip install 'secure-memory[embeddings]'.") from None
            (target / GRAPH).write_bytes(bert.graph(graphs[0], _read(self._root / "config.json", dict[str, Any])))
        else:
            shutil.copyfile(graphs[0], target / GRAPH)
        shutil.copyfile(self._folder / TOKENIZER, target / TOKENIZER)
        if self._sentences.do_lower_case:
            tokenizer = _read(target / TOKENIZER, dict[str, Any])
            steps = filter(None, [{"type": "Lowercase"}, tokenizer.get("normalizer")])
            tokenizer["normalizer"] = {"type": "Sequence", "normalizers": [*steps]}
            (target / TOKENIZER).write_text(json.dumps(tokenizer))

    def settings(self) -> dict[str, Any]:
        """What the folder declares, in the terms of a manifest."""
        network = _read(self._root / "config.json", _Transformer)
        longest = (
            self._sentences.max_seq_length or _read(self._root / "tokenizer_config.json", _Transformer).model_max_length
        )
        longest = int(longest) if longest and 0 < longest < _NO_LIMIT else Manifest().max_tokens
        first_position = 2 if network.model_type in _POSITIONS_START_AT_TWO else 0
        positions = network.max_position_embeddings or _NO_LIMIT
        return {
            "pooling": _POOLINGS.get(self._pooling_mode(), "mean"),
            "query_prefix": self._prompt(_QUERY_PROMPTS),
            "passage_prefix": self._prompt(_PASSAGE_PROMPTS),
            "max_tokens": min(longest, positions - first_position, _MOST_TOKENS),
            "first_position": first_position,
        }

    def require_plain_pooling(self) -> None:
        """Raise unless pooling the graph's output gives the vectors that the publisher meant."""
        mode = self._pooling_mode()
        has_prompt = self._prompt(_QUERY_PROMPTS) or self._prompt(_PASSAGE_PROMPTS)
        needs = [f"a {name} module" for name in self._modules if name not in ("Transformer", "Pooling", "Normalize")]
        if mode not in _POOLINGS:
            needs.append(f"{mode} pooling")
        if has_prompt and mode != "lasttoken" and not self._pooling.get("include_prompt", True):
            needs.append("pooling that leaves out the prompt")
        if needs:
            raise UnreadableFile(
                f"The model needs {needs[0]}, which its graph lacks. Export it with a sentence_embedding output."
            )

    def require_cosine(self) -> None:
        if self._usage.similarity_fn_name not in (None, "cosine") and "Normalize" not in self._modules:
            raise UnreadableFile(
                f"The model compares vectors by {self._usage.similarity_fn_name}, not by their cosine."
            )

    def _pooling_mode(self) -> str:
        # Older versions of sentence-transformers write a flag for each mode, such as pooling_mode_cls_token.
        modes = self._pooling.get("pooling_mode") or [
            flag.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
            for flag, is_on in self._pooling.items()
            if flag.startswith("pooling_mode_") and is_on
        ]
        return (" and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)) or "mean"

    def _prompt(self, names: tuple[str, ...]) -> str:
        prompts = self._usage.prompts
        return next(
            (prompts[name] for name in (*names, self._usage.default_prompt_name) if name and prompts.get(name)), ""
        )
