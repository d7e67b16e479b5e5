"""Measuring recall on a user's own conversations and questions."""

from pathlib import Path
from typing import Annotated, Any

import typer

from secure_memory._base import inputs
from secure_memory.cli import evaluation, output
from secure_memory.errors import InvalidInput
from secure_memory.language import models
from secure_memory.memory.search import reranking

commands = typer.Typer()


@commands.command()
def evaluate(
    path: Annotated[
        Path,
        typer.Argument(
            help="A folder of NAME.messages.jsonl and NAME.questions.jsonl pairs, or with --questions a conversation.",
            metavar="PATH",
        ),
    ],
    questions: Annotated[
        Path | None, typer.Option(help="The conversation's questions, as JSON Lines or a JSON array.", metavar="FILE")
    ] = None,
    limit: Annotated[
        int, typer.Option(help="The k of Recall@k: how many hits count.", metavar="N", min=1, max=inputs.MAX_HITS)
    ] = 10,
    max_chars: Annotated[
        int | None, typer.Option(help="Also look for the evidence in a context of this size.", metavar="N", min=1)
    ] = None,
    rerank: Annotated[bool, typer.Option("--rerank", help="Recall with the installed reranker.")] = False,
    worst: Annotated[
        int | None, typer.Option(help="List this many of the questions that missed most.", metavar="N", min=1)
    ] = None,
) -> None:
    """Measure how much of the evidence for your own questions is recalled from your own conversations.

    A conversation is anything that `import` reads. A question is an object with `question`, `evidence` (the ids of the
    messages that answer it) and optionally `category`. Each conversation goes into a temporary vault, which is removed
    afterwards. Your own vault is not used.
    """
    if questions is None and path.is_file():
        raise InvalidInput("A single conversation needs --questions FILE.")
    conversations = [evaluation.read_conversation(path, questions)] if questions else evaluation.read_folder(path)
    # A model that is missing or broken should stop the command before the slow part.
    models.embedder()
    if rerank:
        reranking.require_model()
    installed = {model.role: model.id for model in models.installed()}
    answers: list[evaluation.Answer] = []
    with output.progress("Evaluating") as progress:
        for conversation in conversations:
            with evaluation.loaded(conversation) as memory:
                for question in conversation.questions:
                    answers.append(evaluation.ask(memory, question, limit=limit, max_chars=max_chars, rerank=rerank))
                    if progress:
                        progress(len(answers), sum(len(each.questions) for each in conversations))
    about = {
        "conversations": len(conversations),
        "questions": len(answers),
        "without_evidence": sum(conversation.left_out for conversation in conversations),
        "model": installed.get("embedder"),
        "reranker": installed["reranker"] if rerank else None,
    }
    figures, missed = (
        evaluation.figures(answers),
        [_missed(answer) for answer in evaluation.worst(answers)[: worst or 0]],
    )
    output.report(
        about | {"limit": limit, "max_chars": max_chars} | output.as_dict(figures) | {"worst": missed},
        output.fields(about | {"model": about["model"] or "none, so words alone rank"}),
        _table({"all": figures.overall}, "overall", "questions", limit),
        _table(figures.by_category, "category", "questions", limit),
        _table(figures.by_role, "role", "evidence", limit),
        ["", output.table(missed, "file", "line", "found", "missed", "question")] if missed else [],
    )


def _missed(answer: evaluation.Answer) -> dict[str, Any]:
    question = answer.question
    return {
        "file": question.file,
        "line": question.line,
        "question": question.text,
        "category": question.category,
        "found": [outcome.evidence.id for outcome in answer.outcomes if outcome.recalled],
        "missed": [outcome.evidence.id for outcome in answer.outcomes if not outcome.recalled],
    }


def _table(groups: dict[str, evaluation.Shares], heading: str, counted: str, limit: int) -> list[output.Shown]:
    rows = []
    for name, of in groups.items():
        shares = {f"recall@{limit}": of.recall, "in_context": of.in_context, "whole": of.whole_in_context}
        shown = {column: f"{share:.1%}" for column, share in shares.items() if share is not None}
        rows.append({heading: name, counted: of.count} | shown)
    return ["", output.table(rows, *rows[0])] if rows else []
