"""The local models that let recall match by meaning, and tell what has changed."""

from pathlib import Path
from typing import Annotated

import typer

from secure_memory.cli import output
from secure_memory.cli.options import group
from secure_memory.errors import ExtraMissing, InvalidInput, ModelUnavailable

commands = typer.Typer()
model = group(commands, "model", "Local models, for meaning and for change. They lie in SECURE_MEMORY_MODELS.")

IsReranker = Annotated[bool, typer.Option("--reranker", help="The cross-encoder, not the embedding model.")]


@model.command()
def install(
    name: Annotated[str | None, typer.Argument(help="english, multilingual or change.", metavar="[NAME]")] = None,
    source: Annotated[
        Path | None,
        typer.Option("--from", help="A folder with a model and its tokenizer.json.", metavar="DIR"),
    ] = None,
    reranker: IsReranker = False,
) -> None:
    """Download models that are pinned by checksum, or install one from a folder.

    With no argument it installs english, which lets recall match by meaning, and change, which tells when a statement
    outdates an earlier one. They are then used with no further setting. The downloads are 24 MB for english, 292 MB for
    change (86 MB once installed), 480 MB for multilingual and 92 MB for the reranker. HF_ENDPOINT names a mirror of the
    hub.

    A folder holds an ONNX graph or a BERT model's safetensors; its own pooling, prompts and maximum length are used.
    The change model is recognised in its publisher's folder, and in a copy of an installed one.
    """
    from secure_memory.language import models

    try:
        models.runtime.libraries()
    except ModelUnavailable as error:
        # Its hint would be to run this command again.
        raise ExtraMissing(str(error)) from None
    with output.progress("Installing the model") as progress:
        new = models.install(source, name=name, reranker=reranker, progress=progress)
    document = new.model_dump() | {"id": new.id, "folder": new.folder}
    both = [new, None if source or name or reranker else models.shelf.read("change")]
    output.report(document, (output.marked("ok", f"Installed {m.name} in {m.folder.parent}.") for m in both if m))


@model.command("list")
def list_models() -> None:
    """List the installed models, and check that each can be loaded."""
    from secure_memory.language import models

    found = []
    for each in models.installed():
        try:
            {"embedder": models.embedder, "reranker": models.reranker, "change": models.change_model}[each.role]()
            fault = None
        except ModelUnavailable as error:
            fault = str(error)
        found.append(each.model_dump() | {"id": each.id, "folder": each.folder, "fault": fault})
    shown = output.table(found, "role", "id", "folder", "fault")
    output.report({"models": found}, shown, passed=not any(row["fault"] for row in found))


@model.command()
def remove(
    reranker: IsReranker = False,
    change: Annotated[bool, typer.Option("--change", help="The change model, not the embedding model.")] = False,
) -> None:
    """Remove a model. Without the embedding model recall goes on by keywords, and links that were made stay."""
    from secure_memory.language import models

    if reranker and change:
        raise InvalidInput("Give --reranker or --change, not both.")
    models.remove(reranker=reranker, change=change)
    role = "reranker" if reranker else "change" if change else "embedder"
    output.report({"removed": role}, f"Removed the {role}{' model' * change}.")
