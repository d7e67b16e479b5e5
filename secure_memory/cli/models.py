"""The local models that let recall match by meaning."""

from pathlib import Path
from typing import Annotated

import typer

from secure_memory.cli import output
from secure_memory.cli.options import group
from secure_memory.errors import ExtraMissing, ModelUnavailable

commands = typer.Typer()
model = group(commands, "model", "Local models, which let recall match by meaning. They lie in SECURE_MEMORY_MODELS.")

IsReranker = Annotated[bool, typer.Option("--reranker", help="The cross-encoder, not the embedding model.")]


@model.command()
def install(
    source: Annotated[
        Path | None,
        typer.Option("--from", help="A folder with an ONNX model and its tokenizer.json.", metavar="DIR"),
    ] = None,
    reranker: IsReranker = False,
) -> None:
    """Download the default embedding model (24 MB, pinned by checksum), or install a model from a folder.

    Recall then uses it with no further setting. HF_ENDPOINT names a mirror of the hub. The folder may hold a
    manifest.json with name, pooling (mean, cls or last), query_prefix, passage_prefix, max_tokens and floor.
    """
    from secure_memory import models

    try:
        models.runtime.libraries()
    except ModelUnavailable as error:
        # Its hint would be to run this command again.
        raise ExtraMissing(str(error)) from None
    with output.progress("Installing the model") as progress:
        new = models.install(source, reranker=reranker, progress=progress)
    document = new.model_dump() | {"id": new.id, "folder": new.folder}
    output.report(document, output.marked("ok", f"Installed {new.name} in {new.folder.parent}."))


@model.command("list")
def list_models() -> None:
    """List the installed models, and check that each can be loaded."""
    from secure_memory import models

    found = []
    for each in models.installed():
        try:
            models.embedder() if each.role == "embedder" else models.reranker()
            fault = None
        except ModelUnavailable as error:
            fault = str(error)
        found.append(each.model_dump() | {"id": each.id, "folder": each.folder, "fault": fault})
    shown = output.table(found, "role", "id", "folder", "fault")
    output.report({"models": found}, shown, passed=not any(row["fault"] for row in found))


@model.command()
def remove(reranker: IsReranker = False) -> None:
    """Remove the embedding model. Recall goes on by keywords."""
    from secure_memory import models

    models.remove(reranker=reranker)
    role = "reranker" if reranker else "embedder"
    output.report({"removed": role}, f"Removed the {role}.")
