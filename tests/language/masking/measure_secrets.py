"""Miss and false-alarm rates of secret masking. Its arguments are `development` or `blind`, and `--show`."""

import json
import sys
from collections import Counter
from pathlib import Path

from secure_memory.language.masking import mask


def measure(name, show=lambda *_: None):
    """A secret is missed if any 6 of its characters in a row survive, or all of a shorter one."""
    counts = Counter()
    for case in map(json.loads, Path(__file__).with_name(f"{name}.jsonl").read_text().splitlines()):
        text, secrets = case["text"], case["secrets"]
        counts["secrets"] += len(secrets)
        counts["harmless"] += not secrets
        for use, result in (("shown", mask(text)), ("archive", mask(text, only_certain=True))):
            missed = [secret for secret in secrets if _survives(secret, text, result)]
            is_false_alarm = not secrets and result != text
            counts[f"{use}: missed"] += len(missed)
            counts[f"{use}: false alarms"] += is_false_alarm
            if is_false_alarm or (missed and use == "shown"):
                show(use, missed, repr(text if missed else result))
    return counts


def _survives(secret, text, result):
    pieces = {secret[start : start + 6] for start in range(max(1, len(secret) - 5))}
    rest = text.replace(secret, "")
    return any(result.count(piece) > rest.count(piece) for piece in pieces)


if __name__ == "__main__":
    found = measure(sys.argv[1], *[print] * ("--show" in sys.argv))
    for line, count in found.items():
        if ":" in line:
            total = found["secrets" if line.endswith("missed") else "harmless"]
            print(f"{line}: {count} of {total} ({count / total:.1%})")
