import base64
import json
from hashlib import sha256

import pytest
from made_logs import MadeLog
from support import DATA, needs_data

from secure_memory.errors import VerificationFailed
from secure_memory.verify import merkle

VECTORS = DATA / "vectors" / "rfc6962"
LOG = MadeLog(40)


def holds(verify, *arguments):
    try:
        verify(*arguments)
    except VerificationFailed:
        return False
    return True


def vectors(kind):
    paths = sorted((VECTORS / kind).rglob("*.json"))
    assert len(paths) == 98
    for path in paths:
        case = json.loads(path.read_text())
        hashes = {name: base64.b64decode(case[name] or "") for name in case if name.startswith(("root", "leafHash"))}
        yield path.name, case | hashes | {"proof": [base64.b64decode(step) for step in case["proof"] or []]}


@needs_data
def test_published_inclusion_cases():
    for name, case in vectors("inclusion"):
        arguments = case["leafHash"], case["leafIdx"], case["treeSize"], case["proof"], case["root"]
        assert holds(merkle.verify_inclusion, *arguments) != case["wantErr"], name


@needs_data
def test_published_consistency_cases():
    for name, case in vectors("consistency"):
        arguments = case["size1"], case["root1"], case["size2"], case["root2"], case["proof"]
        # One case expects roots of 12 bytes to pass.
        expected = not case["wantErr"] and len(case["root1"]) == 32
        assert holds(merkle.verify_consistency, *arguments) == expected, name


@needs_data
def test_published_roots():
    published, tree = json.loads((VECTORS / "roots.json").read_text()), merkle.GrowingTree()
    roots = [tree.root().hex()]
    for leaf in published["leaf_inputs_hex"]:
        tree.append(merkle.leaf_hash(bytes.fromhex(leaf)))
        roots.append(tree.root().hex())
    assert roots == published["root_hex_by_tree_size"]


def split(lines):
    middle = max(2**power for power in range(8) if 2**power < len(lines))
    return lines[:middle], lines[middle:]


def naive_root(lines):
    if len(lines) < 2:
        return sha256(b"\0" + lines[0] if lines else b"").digest()
    return sha256(b"\1" + b"".join(map(naive_root, split(lines)))).digest()


def naive_inclusion(index, lines):
    if len(lines) == 1:
        return []
    left, right = split(lines)
    if index < len(left):
        return [*naive_inclusion(index, left), naive_root(right)]
    return [*naive_inclusion(index - len(left), right), naive_root(left)]


def naive_consistency(old_size, lines, is_whole=True):
    if old_size == len(lines):
        return [] if is_whole else [naive_root(lines)]
    left, right = split(lines)
    if old_size <= len(left):
        return [*naive_consistency(old_size, left, is_whole), naive_root(right)]
    return [*naive_consistency(old_size - len(left), right, False), naive_root(left)]


def altered(proof):
    yield [*proof, bytes(32)]
    for place in range(len(proof)):
        yield proof[:place] + proof[place + 1 :]
        yield [*proof[:place], bytes(32), *proof[place + 1 :]]


def test_every_small_proof_is_that_of_the_rfcs_recursion_and_no_altered_one_holds():
    for size in range(1, len(LOG.lines) + 1):
        lines, root = LOG.lines[:size], naive_root(LOG.lines[:size])
        assert merkle.root(size, LOG.subtree) == root
        for index, line in enumerate(lines):
            leaf, proof = merkle.leaf_hash(line), merkle.inclusion_proof(index, size, LOG.subtree)
            assert proof == naive_inclusion(index, lines)
            merkle.verify_inclusion(leaf, index, size, proof, root)
            assert not any(holds(merkle.verify_inclusion, leaf, index, size, bad, root) for bad in altered(proof))

            old = index + 1, naive_root(lines[: index + 1])
            proof = merkle.consistency_proof(index + 1, size, LOG.subtree)
            assert proof == naive_consistency(index + 1, lines)
            merkle.verify_consistency(*old, size, root, proof)
            assert not any(holds(merkle.verify_consistency, *old, size, root, bad) for bad in altered(proof))
            assert not holds(merkle.verify_consistency, index + 1, bytes(32), size, root, proof)


def test_a_tree_resumed_from_its_peaks_reaches_the_same_root():
    for first in range(len(LOG.lines) + 1):
        tree = merkle.GrowingTree(first, merkle.peaks(0, first, LOG.subtree))
        for line in LOG.lines[first:]:
            tree.append(merkle.leaf_hash(line))
        assert tree.root() == naive_root(LOG.lines)


@pytest.mark.parametrize("size", [0, 1])
def test_consistency_with_the_empty_tree_is_refused_because_it_proves_nothing(size):
    assert not holds(merkle.verify_consistency, 0, merkle.EMPTY_ROOT, size, merkle.root(size, LOG.subtree), [])
