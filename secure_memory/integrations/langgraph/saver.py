"""A LangGraph checkpointer whose threads lie in the state of the person whom they are about."""

import asyncio
import builtins
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from hashlib import sha256
from itertools import groupby, islice
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint import base
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR

from secure_memory._base import inputs
from secure_memory.client import Client
from secure_memory.errors import InvalidInput, NotFound
from secure_memory.integrations.handles import check_memory
from secure_memory.integrations.langgraph.kinds import Kinds
from secure_memory.integrations.langgraph.runs import Run, run_of
from secure_memory.integrations.langgraph.values import Numbering, Record, Text, Values
from secure_memory.integrations.wire.calls import AnyMemory
from secure_memory.records import State
from secure_memory.vault import Vault

# Both are followed by the namespace's hash and the checkpoint's id. Writes go on with the task's id and their index.
_CHECKPOINTS, _WRITES = "langgraph/checkpoint/", "langgraph/writes/"


class _ThreadId(Text):
    """A thread's id that knows whose it is. LangGraph passes on nothing else when it reads a subgraph's state."""

    user: str
    binding: str | None

    def __str__(self) -> Self:
        return self


class VaultSaver(base.BaseCheckpointSaver[int]):
    """LangGraph's checkpointer, on an embedded vault or a server. Threads may share it."""

    def __init__(
        self,
        source: AnyMemory | Vault | Client,
        tenant: str | None = None,
        *,
        user: str | Callable[[RunnableConfig], str | None] | None = None,
        purpose: str | None = None,
        classes: Iterable[type] = (),
    ) -> None:
        """Give one person's memory, or else a vault or client with a `tenant` and a `user` rule.

        `user` is the key of the user id in a run's `configurable`, or a function from the config to the user id.
        `classes` are your own pydantic models, dataclasses, named tuples and enums that the state may hold.
        """
        super().__init__()
        if isinstance(source, Vault | Client):
            self._tenant = inputs.check_name(tenant, "tenant")
            self._user = user if callable(user) else inputs.check_id(user, "key in `user`")
        elif check_memory(source) and not (tenant is user is purpose is None):
            raise InvalidInput("A memory already has its tenant, user and purpose.")
        self._source, self._purpose, self._kinds = source, purpose, Kinds(classes)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        run, namespace = run_of(config), _namespace(config)
        values = self._values(config, run)
        found = self._read(config, values, _find(values.memory, values.thread, namespace, _id(config), None, 1))
        if run.control and not values.memory.binding:
            # Only a handle that has met a store notices an erasure, and a run may save nothing until it ends.
            values.memory.save_state(values.thread, {"langgraph/begun": {}})
        run.saved_in = run.saved_in or values.memory
        return next(iter(found), None)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Newest first. Without a thread id, it lists all of the person's threads."""
        config = config or {}
        given, memory = config.get("configurable", {}), self._memory(config, run_of(config))
        end = _id(before or {})
        if limit is not None and not inputs.check_count(limit, "limit", least=0):
            return
        thread = None if given.get("thread_id") is None else _thread(config)
        namespace = None if given.get("checkpoint_ns") is None else _namespace(config)
        is_paged = thread and namespace and not filter
        records = _find(memory, thread, namespace, _id(config), end, limit if is_paged else None)
        records.sort(key=_id_of, reverse=True)
        plain = Values(memory, thread or "", self._kinds)

        def passes(record: State) -> bool:
            [metadata] = plain.load([record.value["metadata"]]) if filter else [{}]
            is_wanted = _id(config) in (None, _id_of(record)) and (not end or _id_of(record) < end)
            return is_wanted and all(metadata.get(name) == value for name, value in (filter or {}).items())

        for session, some in groupby(islice(builtins.filter(passes, records), limit), lambda record: record.session):
            values = self._values(config, run_of(config)) if thread else Values(memory, session, self._kinds)
            yield from self._read(config, values, [*some])

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        run, namespace, parent = run_of(config), _namespace(config), _id(config)
        values, name = self._values(config, run), config["configurable"].get("checkpoint_ns") or ""
        if parent and not run.control:
            # A run has met the parent's values already. Here they must be read, or they would be stored again.
            values.load(
                [one.value["values"] for one in _find(values.memory, values.thread, namespace, parent, None, 1)]
            )

        def records() -> dict[str, Record]:
            rest = {field: value for field, value in checkpoint.items() if field not in ("id", "channel_values")}
            record = {
                "namespace": name,
                "parent": parent,
                "checkpoint": values.encode(_with_numberings(rest)),
                "metadata": values.encode(_with_numberings(base.get_checkpoint_metadata(config, metadata))),
                "values": [_pair(values, *channel) for channel in checkpoint["channel_values"].items()],
            }
            return {f"{_CHECKPOINTS}{namespace}{_label(checkpoint['id'])}": record}

        values.save(records)
        return self._config(config, values, name, checkpoint["id"])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        values = self._values(config, run_of(config))
        start = f"{_WRITES}{_namespace(config)}{_label(_id(config))}/{task_id}/"

        def records(some: dict[int, tuple[str, Any]]) -> dict[str, Record]:
            return {f"{start}{at}": {"path": task_path, "write": _pair(values, *write)} for at, write in some.items()}

        placed = {base.WRITES_IDX_MAP.get(write[0], index): write for index, write in enumerate(writes)}
        # A task's result stays as first written. Its error, interrupt and resume values are replaced.
        for is_special in (False, True):
            if some := {index: write for index, write in placed.items() if (index < 0) == is_special}:
                values.save(partial(records, some), overwrite=is_special)

    def delete_thread(self, thread_id: str) -> None:
        config: RunnableConfig = {"configurable": {"thread_id": thread_id}}
        memory = self._memory(config, Run())
        try:
            memory.forget(state=_thread(config))
        except NotFound as error:
            # Its subclasses say that the tenant is unknown.
            if type(error) is not NotFound:
                raise

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        for found in await asyncio.to_thread(lambda: [*self.list(config, **options)]):
            yield found

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await asyncio.to_thread(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await asyncio.to_thread(self.put_writes, config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        await asyncio.to_thread(self.delete_thread, thread_id)

    def _user_of(self, config: RunnableConfig) -> str:
        given = config.get("configurable", {})
        try:
            user = self._user(config) if callable(self._user) else given[self._user]
        except KeyError:
            user = None
        if user is None and isinstance(thread := given.get("thread_id"), _ThreadId):
            user = thread.user
        if user is None:
            raise InvalidInput(
                "The config names no user under the saver's `user` rule. Where a call takes no config, as "
                "`delete_thread` does, use a VaultSaver on that person's memory."
            )
        return inputs.check_id(user, "user id")

    def _memory(self, config: RunnableConfig, run: Run) -> AnyMemory:
        if not isinstance(self._source, Vault | Client):
            return self._source
        user, thread = self._user_of(config), config.get("configurable", {}).get("thread_id")
        binding = thread.binding if isinstance(thread, _ThreadId) and thread.user == user else None
        return run.memory(self._source, self._tenant, self._purpose, user, binding)

    def _values(self, config: RunnableConfig, run: Run) -> Values:
        memory, thread = self._memory(config, run), _thread(config)
        return run.once((self._kinds, memory, thread), partial(Values, memory, thread, self._kinds))

    def _config(self, asked: RunnableConfig, values: Values, namespace: str, checkpoint_id: str) -> RunnableConfig:
        found: dict[str, Any] = {"thread_id": values.thread, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
        if isinstance(self._source, Vault | Client):
            found["thread_id"] = thread = _ThreadId(values.thread)
            thread.user, thread.binding = self._user_of(asked), values.memory.binding
            found |= {} if callable(self._user) else {self._user: thread.user}
        return {"configurable": found}

    def _read(self, asked: RunnableConfig, values: Values, records: Sequence[State]) -> Sequence[CheckpointTuple]:
        found = []
        stored = [[record.value, _writes_of(values, record)] for record in records]
        for record, (body, writes) in zip(records, values.load(stored), strict=True):
            config = partial(self._config, asked, values, body["namespace"])
            checkpoint = body["checkpoint"] | {
                "id": _id_of(record),
                "channel_values": dict(map(_unpair, body["values"])),
            }
            pending = [(task_id, *_unpair(write)) for task_id, write in writes]
            parent = config(body["parent"]) if body["parent"] else None
            found.append(CheckpointTuple(config(_id_of(record)), checkpoint, body["metadata"], parent, pending))
        return found


def _find(
    memory: AnyMemory, thread: str | None, namespace: str | None, wanted: str | None, end: str | None, limit: int | None
) -> list[State]:
    """Without a namespace, the keys cannot be narrowed down by id."""
    start = _CHECKPOINTS + (namespace or "")
    if namespace and wanted:
        return memory.state(thread, keys=[start + wanted])
    return memory.state(thread, prefix=start, before=start + end if namespace and end else None, limit=limit)


def _writes_of(values: Values, checkpoint: State) -> list[Any]:
    start, found = f"{_WRITES}{checkpoint.key.removeprefix(_CHECKPOINTS)}/", {}
    for record in values.memory.state(values.thread, prefix=start):
        task_id, _, index = record.key.removeprefix(start).rpartition("/")
        found[base.writes_sort_key(record.value["path"], task_id, int(index))] = [task_id, record.value["write"]]
    return [found[place] for place in sorted(found)]


def _with_numberings(fields: Mapping[str, Any]) -> Record:
    names = fields.keys() & {"channel_versions", "versions_seen", "parents"}
    return {**fields} | {name: Numbering(fields[name]) for name in names}


def _pair(values: Values, channel: str, value: Any) -> Any:
    """Under its channel's name, the policy knows a value for a secret. A name with `$` would pass for a tag."""
    is_failure = channel == ERROR and isinstance(value, BaseException)
    encoded = values.named(channel, repr(value) if is_failure else value)
    return [channel, encoded] if channel.startswith("$") else {channel: encoded}


def _unpair(pair: Any) -> tuple[str, Any]:
    [(channel, value)] = pair.items() if isinstance(pair, dict) else [pair]
    return channel, value


def _thread(config: RunnableConfig) -> str:
    thread = config.get("configurable", {}).get("thread_id")
    return inputs.check_id(None if thread is None else str.__str__(str(thread)), "thread id")


def _namespace(config: RunnableConfig) -> str:
    return _hashed(config.get("configurable", {}).get("checkpoint_ns") or "")


@lru_cache
def _hashed(namespace: str) -> str:
    """Those of nested subgraphs are longer than a key may be."""
    return sha256(namespace.encode()).hexdigest()[:24] + "/"


def _id(config: RunnableConfig) -> str | None:
    found = config.get("configurable", {}).get("checkpoint_id")
    return str(found) if found else None


def _id_of(checkpoint: State) -> str:
    return checkpoint.key.rpartition("/")[2]


def _label(checkpoint_id: str | None) -> str:
    if "/" in (label := inputs.check_id(checkpoint_id, "checkpoint id")):
        raise InvalidInput("A checkpoint id must not hold a slash.")
    return label
