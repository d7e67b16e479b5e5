"""Making files to import, and reading back what they became."""

import io
import json
import zipfile

from secure_memory.formats import Notice


def lines(*values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def zipped(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def archived(memory):
    return [message for session in memory.sessions() for message in memory.messages(session.id)]


def notices(**counts):
    return [f"{notice}: {counts[notice.name]}." for notice in Notice if notice.name in counts]


def node(name, parent, text, children=(), role="user"):
    message = {"id": name, "author": {"role": role}, "content": {"content_type": "text", "parts": [text]}}
    return {"id": name, "parent": parent, "children": list(children), "message": message}


def chatgpt(*nodes, **fields):
    return {"mapping": {each["id"]: each for each in nodes}} | fields


def claude_code(uuid, text, **fields):
    return {"type": "user", "uuid": uuid, "sessionId": "s1", "message": {"role": "user", "content": text}} | fields
