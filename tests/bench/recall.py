"""Recall and its speed, beside other local memory systems. Run: python tests/bench/recall.py [--help]

Recall@10 is the share of a question's evidence messages among the first 10 archive hits, averaged over questions.
LoCoMo was collected and annotated by Maharana et al. (2024).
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
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import DATA, spread

from secure_memory import models
from secure_memory.models.installing import DEFAULT

PEERS = Path(__file__).parent / "peers"
OURS = ("ours", "ours+model")
PRODUCTS = ("mem0", "mempalace")
SYSTEMS = (*OURS, "fts5", *PRODUCTS)
PARTS = ("quality", "speed", "large")
METHOD = """Every system with a model has the same int8 all-MiniLM-L6-v2, on one thread.
Stores are bulk-loaded with cached embeddings; timed calls run on a copy, in a new process, with no such cache.
Large stores repeat the LoCoMo messages under other session ids, each copy numbered but with the same vector.
Our times include encryption and the audit event. The peers have neither, and get "date, speaker: text".
mem0 and MemPalace find more when asked for more hits, of which the first 10 count. Timed recalls all ask for 10.
Our weights were fitted on these conversations: fit_ranker.py gives the cross-validated Recall@10."""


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


class Bench:
    def __init__(self, options, stores):
        self.options, self.stores = options, stores
        self.pythons = {name: environment(name, options.cache) for name in PRODUCTS if name in options.systems}
        os.environ["SECURE_MEMORY_MODELS"] = str(options.cache / "models")
        if set(options.systems) & {"ours+model", *PRODUCTS} and models.installed() != [DEFAULT]:
            models.install()

    def run(self, system, step, home, **job):
        """Take one step in a process of its own, and return what it measured."""
        job |= {"system": system, "home": str(home), "cache": str(self.options.cache), "data": str(DATA / "locomo")}
        job |= {"model": str(DEFAULT.folder), "model_id": DEFAULT.id}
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
        print("\nRecall@10", flush=True)
        for system in self.options.systems:
            limit = self.options.peer_limit if system in PRODUCTS else 10
            with tempfile.TemporaryDirectory() as home:
                result = self.run(system, "answer", home, limit=limit, conversations=self.options.conversations)
            shares = defaultdict(list)
            for question, hits in result["answers"]:
                evidence = set(question["evidence"])
                shares[question["category"]].append(100 * len(evidence & set(hits[:10])) / len(evidence))
            everything = [share for values in shares.values() for share in values]
            parts = ", ".join(f"{name}: {statistics.fmean(values):.1f}" for name, values in sorted(shares.items()))
            overall = f"{statistics.fmean(everything):.1f} on {len(everything)} questions, asked for {limit} hits"
            print(f"  {system}: {overall} (by category {parts})\n    {result['about']}", flush=True)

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
            for name, label in (("recall", "warm recall"), ("add", "add")):
                if result[name]:
                    print(f"    {label}, {len(result[name])} times: {spread(result[name])}")
                if result[name] and system in PRODUCTS:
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
    parser.add_argument("--queries", type=int, default=200, help="timed recalls and adds")
    parser.add_argument("--peer-limit", type=int, default=50, help="hits asked of mem0 and MemPalace for `quality`")
    parser.add_argument("--conversations", type=int, help="ask only the first few")
    parser.add_argument("--cache", type=lambda path: Path(path).resolve(), default=cache, help=f"default: {cache}")
    parser.add_argument("--stores", type=Path, help="keep the loaded stores here, and reuse those that are there")
    options = parser.parse_args()
    if min(options.size, options.queries) < 2 or (options.conversations is not None and options.conversations < 1):
        parser.error("--size and --queries must be 2 or more, and --conversations 1 or more")
    if options.peer_limit < 10:
        parser.error("--peer-limit must be 10 or more")
    if not (DATA / "locomo").is_dir():
        parser.error(f"the LoCoMo conversations are not in {DATA / 'locomo'}")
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
