"""An access export, and a search for mentions. Run: python tests/bench/privacy.py [NAME...]"""

import json
import zlib

from harness import fresh_vault, main, messages, peak_megabytes, seconds


def export():
    with fresh_vault() as vault:
        memory, batch = vault.memory("acme", "alice"), list(messages(16_000))
        for start in range(0, len(batch), 400):
            memory.add_many(f"s{start}", batch[start : start + 400])
        memory.flush()
        took, floor = seconds(vault.export, "acme", "alice"), seconds(lambda: zlib.compress(json.dumps(batch).encode()))
        print(f"export of 16,000 messages: {took:.1f} s, {took / floor:.0f} times compressing their JSON")


def mentions():
    batch, reports = list(messages(100)), []
    with fresh_vault() as vault:
        vault._background.close()
        for number in range(10_000):
            about = [{"role": "user", "content": "Marta Quill is on leave."}] * (number % 100 == 0)
            vault.memory("acme", f"user-{number}").add_many("s1", about + batch + batch[:1])
        case = vault.cases.open("acme", "marta", "access").id
        vault.cases.confirm_identity("acme", case, method="Passport shown.")
        before, terms = peak_megabytes(), ["Marta Quill", "marta@example.org"]
        took = seconds(vault.cases.search_mentions, "acme", case, terms, progress=lambda done, _: reports.append(done))
        found = vault.cases.get("acme", case).mentions
    print(f"mention search over 10,000 stores of 101 messages: {took:.1f} s, {found}, {len(reports)} progress reports")
    print(f"peak memory {before:.0f} MB before and {peak_megabytes():.0f} MB after")


if __name__ == "__main__":
    main(export, mentions)
