"""Recall and its speed, beside other local memory systems. Run: python tests/bench/recall.py [--help]

Recall@10 is the share of a question's evidence messages among the first 10 archive hits, averaged over questions.
docs/evaluate.md says what counts as inside a context. LoCoMo was collected and annotated by Maharana et al. (2024).
The assistant chats are BEAM's, which Tavakoli et al. built and labelled.
"""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from conversations import LOCOMO, assistant_chats, locomo
from harness import spread

from secure_memory.cli import evaluation
from secure_memory.language import models
from secure_memory.language.models.installing import DEFAULT

PEERS = Path(__file__).parent / "peers"
OURS = ("ours", "ours+model")
PRODUCTS = ("mem0", "mempalace")
SYSTEMS = (*OURS, "fts5", *PRODUCTS)
PARTS = ("quality", "speed", "large")
CONTEXT_CHARS = 8000
METHOD = """Every system with a model has the same int8 all-MiniLM-L6-v2, on one thread.
Stores are bulk-loaded with cached embeddings; timed calls run on a copy, in a new process, with no such cache.
Large stores repeat the LoCoMo messages under other session ids, each copy numbered but with the same vector.
Our times include encryption and the audit event. The peers have neither, and get "date, speaker: text".
mem0 and MemPalace find more when asked for more hits, of which the first 10 count. Timed recalls all ask for 10.
In the assistant chats the speaker is the role.
Our weights were fitted on these conversations: the cross-validated figures come from fit_ranker.py."""


def environment(peer, cache):
    """The Python of a peer's own environment, which is built when its requirements are new."""
    home, requirements = cache / peer, PEERS / f"{peer}.txt"
    python, built_from = home / "bin" / "python", home / "requirements.txt"
    if not built_from.exists() or built_from.read_text() != requirements.read_text():
        print(f"Building the environment of {peer} in {home}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", requirements], check=True)
        built_from.write_text(requirements.read_text())
    return python


def write_pairs(conversations, folder):
    """As `secure-memory evaluate` reads them, so that every system gets the same files."""
    for name, messages, questions in conversations:
        for kind, lines in (("messages", messages), ("questions", questions)):
            Path(folder, f"{name}.{kind}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def scored(hits, folder):
    """A peer's figures, by the code that gives ours."""
    questions = [asked for conversation in evaluation.read_folder(Path(folder)) for asked in conversation.questions]
    answers = [
        evaluation.Answer(asked, [evaluation.Outcome(evidence, evidence.id in ids[:10]) for evidence in asked.evidence])
        for asked, ids in zip(questions, hits, strict=True)
    ]
    return asdict(evaluation.figures(answers))


def describe(result):
    def recalls(groups):
        return ", ".join(f"{name} {100 * of['recall']:.1f} (of {of['count']})" for name, of in groups.items())

    overall, authors = result["overall"], result.get("authors")
    yield f"Recall@10 {100 * overall['recall']:.1f} on {overall['count']} questions"
    yield f"by category: {recalls(result['by_category'])}"
    if has_assistant := "assistant" in result["by_role"]:
        yield f"of the evidence in each role's turns: {recalls(result['by_role'])}"
    if overall["in_context"] is not None:
        shares = f"{overall['in_context']:.1%}, and whole {overall['whole_in_context']:.1%}"
        yield f"evidence inside a context of {CONTEXT_CHARS:,} characters, given the question: {shares}"
    if has_assistant and authors:
        share = authors.count("assistant") / len(authors)
        yield f"derived entries that are the assistant's: {share:.1%} of {len(authors)}"
    yield result["about"]


class Bench:
    def __init__(self, options, stores):
        self.options, self.stores = options, stores
        self.pythons = {name: environment(name, options.cache) for name in PRODUCTS if name in options.systems}
        os.environ["SECURE_MEMORY_MODELS"] = str(options.cache / "models")
        if set(options.systems) & {"ours+model", *PRODUCTS} and models.installed() != [DEFAULT]:
            models.install(name="english")

    def run(self, system, step, home, data=LOCOMO, **job):
        """Take one step in a process of its own, and return what it measured."""
        job |= {"system": system, "home": str(home), "cache": str(self.options.cache), "data": str(data)}
        job |= {"model": str(DEFAULT.folder), "model_id": DEFAULT.id, "max_chars": CONTEXT_CHARS}
        settings = {"MEM0_TELEMETRY": "False", "ANONYMIZED_TELEMETRY": "False", "ORT_DISABLE_TELEMETRY": "1"}
        settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HOME": str(home), "MEM0_DIR": str(home)}
        if system == "ours":
            settings["SECURE_MEMORY_MODELS"] = str(home)
        command = [self.pythons.get(system, sys.executable), PEERS / "worker.py", step, json.dumps(job)]
        subprocess.run(command, env=os.environ | settings, check=True)
        return json.loads(Path(home, "result.json").read_text())

    def builder(self, system):
        """Our store is built once, with vectors if they are wanted. Recall without a model never reads them."""
        return "ours+model" if system == "ours" and "ours+model" in self.options.systems else system

    def store(self, system, size):
        home = self.stores / f"{self.builder(system)}-{size}"
        if not (home / "result.json").exists():
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir(parents=True)
            self.run(self.builder(system), "load", home, size=size)
        return home

    def quality(self):
        sets = {"LoCoMo": locomo()}
        if self.options.beam:
            sets["BEAM's assistant chats"] = assistant_chats(self.options.beam)
        else:
            print("\nThe assistant chats are left out, since --beam is not given.")
        for title, conversations in sets.items():
            print(f"\n{title}", flush=True)
            with tempfile.TemporaryDirectory() as data:
                write_pairs(islice(conversations, self.options.conversations), data)
                for system in self.options.systems:
                    start = time.monotonic()
                    lines = "\n    ".join(describe(self.figures(system, data)))
                    print(f"  {system}: {lines}; took {time.monotonic() - start:.0f} s", flush=True)

    def figures(self, system, data):
        with tempfile.TemporaryDirectory() as home:
            if system in OURS:
                return self.run(system, "evaluate", home, data)
            limit = self.options.peer_limit if system in PRODUCTS else 10
            result = self.run(system, "answer", home, data, limit=limit)
        return scored(result["hits"], data) | {"about": f"{result['about']}; asked for {limit} hits"}

    def timings(self, systems, size, adds):
        print(f"\nAt {size:,} messages", flush=True)
        results = {}
        for system in systems:
            # mem0 takes half a second a query.
            queries = min(self.options.queries, 40) if system == "mem0" else self.options.queries
            with tempfile.TemporaryDirectory() as home:
                shutil.copytree(self.store(system, size), home, dirs_exist_ok=True)
                # Otherwise the first timed fsync would pay for the copy.
                os.sync()
                result = results[system] = self.run(system, "time", home, queries=queries, adds=adds)
            print(f"  {system}: opening {result['open'] * 1e3:.0f} ms, first recall {result['first'] * 1e3:.0f} ms")
            for name, label in (("recall", "warm recall"), ("context", "context with a query"), ("add", "add")):
                if result.get(name):
                    print(f"    {label}, {len(result[name])} times: {spread(result[name])}")
                if result.get(name) and system in PRODUCTS:
                    print(f"      leaving out its embedding: {spread(result[f'{name}_without_model'])}")
            print(f"    peak memory {result['peak']:.0f} MB, {result['growth']:.0f} MB of it since opening", flush=True)
        return results


def compare(results, name, peers):
    def median(system, measure=name):
        return statistics.median(results[system][measure])

    if present := [peer for peer in peers if peer in results]:
        peer = min(present, key=median)
        for system in (system for system in OURS if system in results):
            whole, bare = median(peer) / median(system), median(peer, f"{name}_without_model") / median(system)
            print(f"  {name} at p50, {peer} / {system}: {whole:.1f} ({bare:.1f} leaving out {peer}'s embedding)")


def arguments():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "secure-memory-bench")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS, help="none only builds the environments")
    parser.add_argument("--size", type=int, default=16_000, help="messages for `speed`; `large` has ten times as many")
    parser.add_argument("--queries", type=int, default=200, help="timed recalls, contexts and adds")
    parser.add_argument("--peer-limit", type=int, default=50, help="hits asked of mem0 and MemPalace for `quality`")
    parser.add_argument("--conversations", type=int, help="ask only the first few of each kind")
    parser.add_argument("--beam", type=Path, help="a folder with BEAM's chats/100K/1 to 10, for `quality`")
    parser.add_argument("--cache", type=lambda path: Path(path).resolve(), default=cache, help=f"default: {cache}")
    parser.add_argument("--stores", type=Path, help="keep the loaded stores here, and reuse those that are there")
    options = parser.parse_args()
    if min(options.size, options.queries) < 2 or (options.conversations is not None and options.conversations < 1):
        parser.error("--size and --queries must be 2 or more, and --conversations 1 or more")
    if options.peer_limit < 10:
        parser.error("--peer-limit must be 10 or more")
    if not LOCOMO.is_dir():
        parser.error(f"the LoCoMo conversations are not in {LOCOMO}")
    if options.beam and not (options.beam / "chats" / "100K").is_dir():
        parser.error(f"{options.beam} does not hold chats/100K")
    return options


def main(options, stores):
    options.cache.mkdir(parents=True, exist_ok=True)
    bench, start, usual = Bench(options, stores), time.monotonic(), {}
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}\n{METHOD}", flush=True)
    at_size = options.systems if "speed" in options.parts else []
    at_large = [name for name in OURS if name in options.systems and "large" in options.parts]
    # Whatever is not timed runs two at a time, the longest first, and ends before any timing begins.
    with ThreadPoolExecutor(2) as pool:
        tasks = [pool.submit(bench.store, name, 10 * options.size) for name in set(map(bench.builder, at_large))]
        tasks += [pool.submit(bench.quality)] if "quality" in options.parts else []
        tasks += [pool.submit(bench.store, name, options.size) for name in set(map(bench.builder, at_size))]
    for task in tasks:
        task.result()
    if at_size:
        usual = bench.timings(at_size, options.size, adds=options.queries)
        compare(usual, "recall", PRODUCTS)
        compare(usual, "add", ["mem0"])
    if at_large:
        large = bench.timings(at_large, 10 * options.size, adds=0)
        for system in (system for system in large if system in usual):
            ratio = large[system]["peak"] / usual[system]["peak"]
            print(f"  {system}: {ratio:.1f} times its peak memory at {options.size:,} messages")
    print(f"\nTook {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    chosen = arguments()
    with tempfile.TemporaryDirectory() as scratch:
        main(chosen, chosen.stores or Path(scratch))
