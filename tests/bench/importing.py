"""Memory used by a large import. Run: python tests/bench/importing.py"""

import json
import zipfile

from harness import fresh_vault, main, messages, peak_megabytes, seconds

EXPORT_BYTES, MOST_MEGABYTES = 500 * 2**20, 400


def conversations():
    """ChatGPT's shape, with 20 messages of about 250 kB in each conversation."""
    sentences = [message["content"] + "." for message in messages(3000)]
    for number in range(10**6):
        mapping = {}
        for turn in range(20):
            start = (number * 20 + turn) % 1500
            content = {"content_type": "text", "parts": [f"mark{number}x{turn} " + " ".join(sentences[start:][:1500])]}
            message = {"id": f"m{turn}", "author": {"role": ("user", "assistant")[turn % 2]}, "content": content}
            mapping[f"m{turn}"] = {"parent": f"m{turn - 1}", "children": [f"m{turn + 1}"], "message": message}
        yield {"mapping": mapping, "conversation_id": f"c{number}"}


def large_export():
    with fresh_vault() as vault:
        path, size, count = vault.path.parent / "export.zip", 0, 0
        with (
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
            archive.open("conversations.json", "w") as file,
        ):
            for conversation in conversations():
                size += file.write((("," if size else "[") + json.dumps(conversation)).encode())
                count += len(conversation["mapping"])
                if size >= EXPORT_BYTES:
                    break
            file.write(b"]")
        memory = vault.memory("acme", "alice")
        took, peak = seconds(memory.import_files, path), peak_megabytes()
        stored = sum(session.messages for session in memory.sessions())
    print(f"a zipped export of {size / 2**20:.0f} MB and {count:,} messages: {took:.0f} s, peak {peak:.0f} MB")
    assert stored == count and peak <= MOST_MEGABYTES


if __name__ == "__main__":
    main(large_export)
