"""A file of JSON values. Each is a record or an array of records, and a record's shape tells its format."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress

from secure_memory.errors import LimitExceeded, UnreadableFile
from secure_memory.formats import accounts, chat, listings
from secure_memory.formats.chat import Record, word
from secure_memory.formats.json_cursor import JsonCursor
from secure_memory.formats.naming import Found, FoundEntry, Namer, Notice, Reading
from secure_memory.formats.text import TextFile
from secure_memory.formats.times import seconds_of
from secure_memory.formats.transcripts import Transcript, shows_transcript

Item = Found | FoundEntry
_ReadMany = Callable[[Record, JsonCursor, Namer, Reading], Iterator[Item]]

# Records that hold any number of others: under which key, as what, and who reads them.
_HOLDERS: dict[str, tuple[type, _ReadMany]] = {
    "mapping": (dict, accounts.read_chatgpt),
    "chat_messages": (list, accounts.read_claude),
    **dict.fromkeys(chat.LIST_KEYS, (list, chat.read_conversation)),
    "results": (list, listings.read_mem0_page),
}
_WRAPPER = "conversations"
_HELD_CHARS = 64 * 2**20
_UNKNOWN = "This is neither a message with a `role`, nor a conversation, transcript or listing of a known format."


def read_json(file: TextFile, namer: Namer, reading: Reading, *, is_optional: bool) -> Generator[Item, None, bool]:
    """Return whether the file has a known format. One that has not is an error, unless it is optional."""
    reader = _Reader(file, namer, reading)
    yield from reader.read()
    if reader.unknown_line and (reader.is_known or not is_optional):
        raise file.error(reader.unknown_line, _UNKNOWN)
    if not reader.is_known and not is_optional:
        raise file.error(1, "The file holds no messages.")
    return reader.is_known


class _Reader:
    def __init__(self, file: TextFile, namer: Namer, reading: Reading) -> None:
        self.is_known = False
        self.unknown_line = 0
        self._file, self._namer, self._reading = file, namer, reading
        # A conversation may name its session after its messages. So one cursor reads each record's outline,
        # and a second follows it into the conversations.
        self._leader, self._follower = JsonCursor(file), JsonCursor(file)
        self._transcript: Transcript | None = None
        self._early_events = 0
        self._pages = _Pages(namer, reading)
        self._inner: _Reader | None = None

    def read(self) -> Iterator[Item]:
        yield from self._read(self._leader.records(), _WRAPPER)

    def _read(self, records: Iterable[bool | None], wrapper: str | None) -> Iterator[Item]:
        leader = self._leader
        for is_line in records:
            offset = leader.offset
            try:
                record = leader.outline(_HOLDERS, wrapper)
            except UnreadableFile:
                if not (is_line and self._transcript and leader.is_unfinished):
                    raise
                self._reading.counts[Notice.UNFINISHED] += 1
                break
            if self._pages.has_more and not _is_page(record):
                yield from self._pages.flush()
            items = self._items(record, offset, wrapper) if isinstance(record, dict) else None
            if items is None:
                self.unknown_line = self.unknown_line or leader.record_line
                return
            yield from items
            if self._inner and self._inner.unknown_line:
                return
        yield from self._pages.flush()

    def _items(self, record: Record, offset: int, wrapper: str | None) -> Iterable[Item] | None:
        """What the record holds, or None if it has no known shape."""
        line, namer, reading = self._leader.record_line, self._namer, self._reading
        is_event = not word(record, "role") and bool(word(record, "type"))
        if is_event and wrapper and not self._transcript and shows_transcript(record):
            self._transcript, self.unknown_line = Transcript(namer, reading, self._events()), 0
            reading.counts[Notice.EVENTS] += self._early_events
        items: Iterable[Item]
        if is_event and self._transcript:
            found = self._transcript.read(self._whole(record, offset), offset, line)
            items = [found] if found else []
        elif listings.is_mem0(record):
            items = listings.read_mem0(self._whole(record, offset), namer, reading, line)
        elif listings.is_ours(record):
            items = listings.read_ours(self._whole(record, offset), namer, reading, line)
        elif chat.is_message(record):
            items = [chat.read_message(self._whole(record, offset), namer, line)]
        elif read_many := next((read for k, (kind, read) in _HOLDERS.items() if isinstance(record.get(k), kind)), None):
            # Elsewhere an `id` may be that of one response.
            if not wrapper and read_many is chat.read_conversation:
                record["session"] = chat.first(record, (*chat.SESSION_KEYS, "id", "uuid"))
            return self._held(read_many, record, offset)
        elif chat.is_completion(record):
            items = chat.read_completion(record, namer, reading, line)
        elif _is_page(record):
            self._follower.skip_to(offset)
            items = self._pages.read(record, self._follower)
        elif wrapper and isinstance(record.get(wrapper), list):
            return self._wrapped(record, offset)
        elif is_event and not self.is_known:
            # A later line may yet show that this was a transcript's.
            self.unknown_line = self.unknown_line or line
            self._early_events += 1
            return []
        else:
            return None
        self.is_known = True
        self._file.report(self._leader.bytes_read)
        return items

    def _events(self) -> Iterator[tuple[int, Record, None]]:
        """The file up to its first fault, which the leader raises once it has read what comes before."""
        cursor = JsonCursor(self._file)
        with suppress(UnreadableFile, LimitExceeded):
            for _ in cursor.records():
                offset, record = cursor.offset, cursor.outline(_HOLDERS, _WRAPPER)
                if isinstance(record, dict):
                    yield offset, record, None

    def _wrapped(self, outline: Record, offset: int) -> Iterator[Item]:
        chat.count_fields(outline, [_WRAPPER], self._reading)
        inner = self._inner = self._inner or _Reader(self._file, self._namer, self._reading)
        inner._leader.skip_to(offset)
        for _ in inner._leader.under([_WRAPPER]):
            yield from inner._read(inner._leader.items(), None)
            self.is_known |= inner.is_known
            if inner.unknown_line:
                self.unknown_line = self.unknown_line or inner.unknown_line
                return

    def _held(self, read_many: _ReadMany, outline: Record, offset: int) -> Iterator[Item]:
        self._follower.skip_to(offset)
        for item in read_many(outline, self._follower, self._namer, self._reading):
            self.is_known = True
            self._file.report(self._follower.bytes_read)
            yield item

    def _whole(self, outline: Record, offset: int) -> Record:
        if _HOLDERS.keys().isdisjoint(outline) and _WRAPPER not in outline:
            return outline
        self._follower.skip_to(offset)
        record: Record = self._follower.value()
        return record


def _is_page(record: object) -> bool:
    return isinstance(record, dict) and word(record, "object") == "list" and isinstance(record.get("data"), list)


class _Pages:
    """The list pages of OpenAI's APIs, held until the last, since they come newest first unless asked otherwise."""

    def __init__(self, namer: Namer, reading: Reading) -> None:
        self._namer, self._reading = namer, reading
        self._items: list[tuple[Record, int, object]] = []
        self._chars, self.has_more = 0, False

    def read(self, page: Record, cursor: JsonCursor) -> Iterator[Found]:
        start, session = cursor.offset, chat.first(page, chat.SESSION_KEYS)
        for _, item in chat.listed(cursor, ["data"]):
            if not (chat.is_message(item) or chat.is_completion(item) or word(item, "type")):
                raise cursor.error("This is not a message with a `role`.")
            self._items.append((item, cursor.record_line, session))
        self._chars += cursor.offset - start
        if self._chars > _HELD_CHARS:
            raise cursor.error(LimitExceeded("These pages are too long to put in order. Save their items as lines."))
        self.has_more = page.get("has_more") is True
        if not self.has_more:
            yield from self.flush()

    def flush(self) -> Iterator[Found]:
        items, has_more = self._items, self.has_more
        self._items, self._chars, self.has_more = [], 0, False
        self._reading.counts[Notice.MORE_PAGES] += has_more
        if items and not _is_oldest_first([item for item, _, _ in items], has_more):
            items.reverse()
        for item, line, session in items:
            if chat.is_completion(item):
                yield from chat.read_completion(item, self._namer, self._reading, line)
            else:
                yield chat.read_message(item, self._namer, line, session)


def _is_oldest_first(items: list[Record], has_more: bool) -> bool:
    """A page does not say so. The surest sign decides, and without any the API's default."""
    times = [seconds for item in items if (seconds := seconds_of(chat.time_of(item)))]
    if times and times[0] != times[-1]:
        return times[0] < times[-1]
    calls: dict[str, bool] = {}
    for item in items:
        is_output = word(item, "type").endswith("_output")
        if (call := word(item, "call_id")) and calls.setdefault(call, is_output) != is_output:
            return is_output
    opening, closing = word(items[0], "role"), word(items[-1], "role")
    if (opening in ("system", "developer")) != (closing in ("system", "developer")):
        return opening in ("system", "developer")
    # A listing that is cut off may end anywhere.
    if not has_more and {opening, closing} == {"user", "assistant"}:
        return opening == "user"
    return word(items[0], "id").startswith("chatcmpl")
