"""Measuring recall on conversations whose questions name the messages that answer them."""

import secrets
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

from secure_memory import formats
from secure_memory._base import inputs
from secure_memory.cli import output
from secure_memory.errors import InvalidInput, UnreadableFile
from secure_memory.formats import blobs
from secure_memory.formats.json_cursor import JsonCursor
from secure_memory.formats.text import TextFile, error_at, located
from secure_memory.language import models, reading
from secure_memory.memory.context.quoting import one_line
from secure_memory.memory.memory import Memory
from secure_memory.memory.search import reranking
from secure_memory.records import NewMessage
from secure_memory.vault import Vault

EXCERPT_CHARS = 200
_MESSAGES, _QUESTIONS = ".messages.jsonl", ".questions.jsonl"
_TENANT = "evaluation"


@dataclass(frozen=True, slots=True)
class Evidence:
    """`id` is as the question wrote it, and `stored_id` as `import` names the message."""

    id: str
    stored_id: str
    role: str
    text: str


@dataclass(frozen=True, slots=True)
class Question:
    file: str
    line: int
    text: str
    category: str | None
    evidence: list[Evidence]


@dataclass(frozen=True, slots=True)
class Conversation:
    """`left_out` counts the questions that have no evidence."""

    path: Path
    questions: list[Question]
    left_out: int


@dataclass(frozen=True, slots=True)
class Outcome:
    """What became of one evidence message. The last two are None where no context was built."""

    evidence: Evidence
    recalled: bool
    in_context: bool | None = None
    whole_in_context: bool | None = None


@dataclass(frozen=True, slots=True)
class Answer:
    question: Question
    outcomes: list[Outcome]


@dataclass(frozen=True, slots=True)
class Shares:
    """Shares from 0 to 1, averaged over `count` questions, or for a role over `count` evidence messages."""

    count: int
    recall: float
    in_context: float | None
    whole_in_context: float | None


@dataclass(frozen=True, slots=True)
class Figures:
    overall: Shares
    by_category: dict[str, Shares]
    by_role: dict[str, Shares]


def read_folder(folder: Path) -> list[Conversation]:
    """Every pair of NAME.messages.jsonl and NAME.questions.jsonl. Half of a pair is an error."""
    with blobs.readable(folder.name):
        files = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    names = sorted({file.removesuffix(end) for file in files for end in (_MESSAGES, _QUESTIONS) if file.endswith(end)})
    if not names:
        raise UnreadableFile(f"{folder.name or folder}: This holds no NAME{_MESSAGES} and NAME{_QUESTIONS}.")
    return [read_conversation(folder / (name + _MESSAGES), folder / (name + _QUESTIONS)) for name in names]


def read_conversation(path: Path, questions_path: Path) -> Conversation:
    """Check both files and find each question's evidence, so that a slip shows before the slow part begins."""
    file, asked = questions_path.name, list(_read_questions(questions_path))
    named: dict[str, list[NewMessage]] = {id: [] for *_, ids in asked for id in ids}
    if not named:
        raise error_at(file, 1, "The file holds no question with evidence.")
    for found in formats.read_file(path):
        if isinstance(found, formats.Found):
            message, stored_id = found.message, str(found.message.id)
            for id in {stored_id, stored_id.removeprefix(f"{found.session}/")} & named.keys():
                # `import` stores a repeated message once.
                if not any((other.id, other.raw) == (message.id, message.raw) for other in named[id]):
                    named[id].append(message)
    questions = []
    for line, text, category, ids in asked:
        with located(file, line):
            evidence = [_evidence(id, named[id], place, path.name) for place, id in enumerate(ids, 1)]
        if evidence:
            questions.append(Question(file, line, text, category, list({e.stored_id: e for e in evidence}.values())))
    return Conversation(path, questions, len(asked) - len(questions))


def _read_questions(path: Path) -> Iterator[tuple[int, str, str | None, list[str]]]:
    with blobs.open_file(path, path.name) as (blob, _):
        cursor = JsonCursor(TextFile(blob, lambda _: None))
        for _is_line in cursor.records():
            record = cursor.value()
            with located(path.name, cursor.record_line):
                fields = _fields(record)
            yield cursor.record_line, *fields


def _fields(record: object) -> tuple[str, str | None, list[str]]:
    if not isinstance(record, dict) or "question" not in record or "evidence" not in record:
        raise InvalidInput("This is not an object with `question` and `evidence`.")
    text = inputs.check_text(record["question"], "`question`", most=inputs.MAX_QUERY_CHARS)
    category, evidence = record.get("category"), record["evidence"]
    ids = [_as_text(id, "An evidence id") for id in (evidence if isinstance(evidence, list) else [evidence])]
    label = "" if category is None else _as_text(category, "The `category`")
    # Labels that look the same must not make two rows.
    return text, unicodedata.normalize("NFKC", label).strip() or None, ids


def _as_text(value: object, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InvalidInput(f"{what} must be a string or a number.")
    # Tools that pass through a table write 7 as 7.0, and `import` reads ids the same way.
    return value if isinstance(value, str) else str(value).removesuffix(".0")


def _evidence(id: str, messages: list[NewMessage], place: int, file: str) -> Evidence:
    if not messages:
        raise InvalidInput(f"Its evidence id number {place} matches no message in {file}.")
    if len(messages) > 1:
        advice = "Write it as SESSION/ID, or give each message an id of its own."
        raise InvalidInput(f"Its evidence id number {place} matches {len(messages)} messages in {file}. {advice}")
    said = reading.read(messages[0].raw)
    return Evidence(id, str(messages[0].id), said.role, one_line(said.text))


@contextmanager
def loaded(conversation: Conversation) -> Iterator[Memory]:
    """The conversation as one person's memory, in a vault that is removed however the block ends."""
    with (
        tempfile.TemporaryDirectory(prefix="secure-memory-evaluate-") as folder,
        # Nobody knows the passphrase, so what a killed process leaves behind cannot be read.
        Vault.create(Path(folder, "vault"), keyring=Path(folder, "keys"), passphrase=secrets.token_hex()) as vault,
    ):
        vault.create_tenant(_TENANT)
        memory = vault.memory(_TENANT, "person")
        memory.import_files(conversation.path)
        memory.flush()
        # Recall goes on without a broken model, which must not be measured as recall with one.
        models.embedder()
        yield memory


def ask(
    memory: Memory, question: Question, *, limit: int = 10, max_chars: int | None = None, rerank: bool = False
) -> Answer:
    """Look for the evidence among the first archive hits and, with `max_chars`, in the context of a new session."""
    hits = memory.recall(question.text, limit=limit, layers=["archive"], rerank=rerank)
    recalled = {id for hit in hits for id in hit.message_ids}
    if max_chars is None:
        return Answer(question, [Outcome(e, e.stored_id in recalled) for e in question.evidence])
    context = memory.context(secrets.token_hex(), query=question.text, max_chars=max_chars).text
    return Answer(question, [Outcome(e, e.stored_id in recalled, *inside(e.text, context)) for e in question.evidence])


def inside(text: str, context: str) -> tuple[bool, bool]:
    """Whether the context has the text or EXCERPT_CHARS of it in a row, and whether it has all of it."""
    is_whole = bool(text) and text in context
    starts = range(len(text) - EXCERPT_CHARS + 1)
    return is_whole or any(text[start : start + EXCERPT_CHARS] in context for start in starts), is_whole


def figures(answers: list[Answer]) -> Figures:
    categories, roles = defaultdict(list), defaultdict(list)
    for answer in answers:
        if answer.question.category is not None:
            categories[answer.question.category].append(answer.outcomes)
        for outcome in answer.outcomes:
            roles[outcome.evidence.role].append([outcome])
    by_category, by_role = ({name: _shares(groups[name]) for name in sorted(groups)} for groups in (categories, roles))
    return Figures(_shares([answer.outcomes for answer in answers]), by_category, by_role)


def _shares(groups: list[list[Outcome]]) -> Shares:
    def mean(name: str) -> float:
        return fmean(fmean(getattr(outcome, name) for outcome in group) for group in groups)

    if groups[0][0].in_context is None:
        return Shares(len(groups), mean("recalled"), None, None)
    return Shares(len(groups), mean("recalled"), mean("in_context"), mean("whole_in_context"))


def _worst_first(answers: Iterable[Answer]) -> list[Answer]:
    """Those that missed evidence: the lowest recall first, and among equals those that missed most."""
    missed = [answer for answer in answers if not all(outcome.recalled for outcome in answer.outcomes)]
    return sorted(missed, key=lambda answer: (_shares([answer.outcomes]).recall, -len(answer.outcomes)))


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
    conversations = [read_conversation(path, questions)] if questions else read_folder(path)
    # A model that is missing or broken should stop the command before the slow part.
    models.embedder()
    if rerank:
        reranking.require_model()
    installed = {model.role: model.id for model in models.installed()}
    answers: list[Answer] = []
    with output.progress("Evaluating") as progress:
        for conversation in conversations:
            with loaded(conversation) as memory:
                for question in conversation.questions:
                    answers.append(ask(memory, question, limit=limit, max_chars=max_chars, rerank=rerank))
                    if progress:
                        progress(len(answers), sum(len(each.questions) for each in conversations))
    about = {
        "conversations": len(conversations),
        "questions": len(answers),
        "without_evidence": sum(conversation.left_out for conversation in conversations),
        "model": installed.get("embedder"),
        "reranker": installed["reranker"] if rerank else None,
    }
    found, missed = figures(answers), [_missed(answer) for answer in _worst_first(answers)[: worst or 0]]
    output.report(
        about | {"limit": limit, "max_chars": max_chars} | output.as_dict(found) | {"worst": missed},
        output.fields(about | {"model": about["model"] or "none, so words alone rank"}),
        _table({"all": found.overall}, "overall", "questions", limit),
        _table(found.by_category, "category", "questions", limit),
        _table(found.by_role, "role", "evidence", limit),
        ["", output.table(missed, "file", "line", "found", "missed", "question")] if missed else [],
    )


def _missed(answer: Answer) -> dict[str, Any]:
    question = answer.question
    return {
        "file": question.file,
        "line": question.line,
        "question": question.text,
        "category": question.category,
        "found": [outcome.evidence.id for outcome in answer.outcomes if outcome.recalled],
        "missed": [outcome.evidence.id for outcome in answer.outcomes if not outcome.recalled],
    }


def _table(groups: dict[str, Shares], heading: str, counted: str, limit: int) -> list[output.Shown]:
    rows = []
    for name, of in groups.items():
        shares = {f"recall@{limit}": of.recall, "in_context": of.in_context, "whole": of.whole_in_context}
        shown = {column: f"{share:.1%}" for column, share in shares.items() if share is not None}
        rows.append({heading: name, counted: of.count} | shown)
    return ["", output.table(rows, *rows[0])] if rows else []
