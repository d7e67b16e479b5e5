"""The Merkle tree of RFC 6962."""

from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256

from secure_memory.errors import VerificationFailed

HASH_BYTES = 32
EMPTY_ROOT = sha256(b"").digest()

# Gives the root of the complete subtree of 2**level leaves that ends just before leaf `end`.
Subtrees = Callable[[int, int], bytes]


def leaf_hash(line: bytes) -> bytes:
    return sha256(b"\x00" + line).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


def completed_by(index: int, leaf: bytes, subtrees: Subtrees) -> list[bytes]:
    """The roots of the subtrees that end with this leaf, by level. Storing them makes every proof O(log n)."""
    roots = [leaf]
    while index >> (level := len(roots) - 1) & 1:
        roots.append(node_hash(subtrees(level, index + 1 - (1 << level)), roots[-1]))
    return roots


def peaks(start: int, end: int, subtrees: Subtrees) -> list[bytes]:
    """The roots of the complete subtrees that cover a range of leaves, left to right."""
    found = []
    while start < end:
        level = (end - start).bit_length() - 1
        start += 1 << level
        found.append(subtrees(level, start))
    return found


def _fold(roots: Sequence[bytes]) -> bytes:
    folded = roots[-1] if roots else EMPTY_ROOT
    for left in reversed(roots[:-1]):
        folded = node_hash(left, folded)
    return folded


def root(size: int, subtrees: Subtrees) -> bytes:
    return _fold(peaks(0, size, subtrees))


class GrowingTree:
    """The root of a stream of leaves, in O(log n) memory."""

    def __init__(self, size: int = 0, known_peaks: Sequence[bytes] = ()) -> None:
        self.size = size
        self._peaks = list(known_peaks)

    def append(self, leaf: bytes) -> None:
        index = self.size
        while index & 1:
            leaf = node_hash(self._peaks.pop(), leaf)
            index >>= 1
        self._peaks.append(leaf)
        self.size += 1

    def root(self) -> bytes:
        return _fold(self._peaks)


def _descend(index: int, size: int) -> Iterator[tuple[range, range]]:
    """From the root towards a leaf: each subtree on the way, with its sibling."""
    here = range(size)
    while here.stop - here.start > 1:
        middle = here.start + (1 << (here.stop - here.start - 1).bit_length() - 1)
        left, right = range(here.start, middle), range(middle, here.stop)
        here, sibling = (left, right) if index < middle else (right, left)
        yield here, sibling


def _inclusion_path(index: int, size: int) -> list[range]:
    return [sibling for _, sibling in _descend(index, size)][::-1]


def _consistency_path(old_size: int, size: int) -> list[range]:
    """The subtree in which the old tree ends, then its siblings upwards."""
    siblings = []
    for here, sibling in _descend(old_size - 1, size):
        siblings.append(sibling)
        if here.stop == old_size:
            break
    return [here, *reversed(siblings)]


def inclusion_proof(index: int, size: int, subtrees: Subtrees) -> list[bytes]:
    return [_fold(peaks(part.start, part.stop, subtrees)) for part in _inclusion_path(index, size)]


def consistency_proof(old_size: int, size: int, subtrees: Subtrees) -> list[bytes]:
    if old_size in (0, size):
        return []
    path = _consistency_path(old_size, size)
    # The verifier has the old root, so a first subtree that is the whole old tree is left out.
    return [_fold(peaks(part.start, part.stop, subtrees)) for part in path[path[0].start == 0 :]]


def verify_inclusion(leaf: bytes, index: int, size: int, proof: Sequence[bytes], expected_root: bytes) -> None:
    path = _inclusion_path(index, size)
    _require(0 <= index < size and len(proof) == len(path) and _are_hashes(leaf, expected_root, *proof))
    for part, sibling in zip(path, proof, strict=True):
        leaf = node_hash(sibling, leaf) if part.stop <= index else node_hash(leaf, sibling)
    _require(leaf == expected_root)


def verify_consistency(old_size: int, old_root: bytes, size: int, new_root: bytes, proof: Sequence[bytes]) -> None:
    _require(0 < old_size <= size and _are_hashes(old_root, new_root, *proof))
    if old_size == size:
        _require(not proof and old_root == new_root)
        return
    path = _consistency_path(old_size, size)
    hashes = [old_root, *proof] if path[0].start == 0 else proof
    _require(len(hashes) == len(path))
    old = new = hashes[0]
    for part, sibling in zip(path[1:], hashes[1:], strict=True):
        if part.start < old_size:
            old, new = node_hash(sibling, old), node_hash(sibling, new)
        else:
            new = node_hash(new, sibling)
    _require(old == old_root and new == new_root)


def _are_hashes(*values: bytes) -> bool:
    return all(len(value) == HASH_BYTES for value in values)


def _require(holds: bool) -> None:
    if not holds:
        raise VerificationFailed("The proof does not lead to the root.", damage="bad_proof")
