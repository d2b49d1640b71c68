"""A second reader, written from docs/deltas.md, so that the format cannot change unnoticed."""

import io
import itertools
import json
import struct

import xxhash
import zstandard

import qexport
from tests.support.deltas import TENSORS, Trainer

MIB = 1 << 20


def take(file, layout):
    return struct.unpack("<" + layout, file.read(struct.calcsize("<" + layout)))


def groups_of(trainer):
    """Each group's names and padded bytes."""
    for _, members in itertools.groupby(TENSORS, lambda tensor: tensor[3]):
        names = [name for name, *_ in members]
        raws = [trainer.raw[name].numpy().tobytes() for name in names]
        yield names, b"".join(raw + bytes(-len(raw) % 64) for raw in raws)


def blocks_of(groups):
    return [
        memoryview(group)[at : at + MIB] for group in groups for at in range(0, len(group), MIB)
    ]


def apply_patch(data, groups, manifest):
    assert take(io.BytesIO(data[-8:]), "Q") == (xxhash.xxh3_64_intdigest(data[:-8]),)
    file = io.BytesIO(data[:-8])
    *header, first, last = take(file, "4sIQ16sQII")
    base = [manifest["base_version"], bytes.fromhex(manifest["base_hash"])]
    assert header == [b"QXDP", 1, *base, manifest["version"]]
    blocks = blocks_of(groups[first:last])
    while blocks:
        length, size = take(file, "II")
        counts = take(file, f"{length}i")
        runs = zstandard.decompress(file.read(size)) if size else b""
        third = len(runs) // 3
        changes = zip(runs[:third], runs[third : 2 * third], runs[2 * third :], strict=True)
        for count in counts:
            block, position = blocks.pop(0), -1
            if count == -1:
                block[:] = file.read(len(block))
            for low, high, bits in itertools.islice(changes, max(count, 0)):
                position += low + 256 * high + 1
                block[position] ^= bits
    assert not file.read()


def test_the_files_are_as_documented(tmp_path):
    trainer, directory = Trainer(), qexport.VersionDirectory(tmp_path)
    groups, kinds = [bytearray(len(data)) for _, data in groups_of(trainer)], set()
    for name in ("00000001-v1.snapshot", "00000002-v2.delta", "00000003-v3.delta"):
        trainer.step(1e-5).step(1, ["down"]).raw["embed"][2 * MIB :] ^= 1
        trainer.send(directory)
        manifest = json.loads((tmp_path / name / "manifest.json").read_text())
        file = io.BytesIO((tmp_path / name / "data.bin").read_bytes())
        while file.tell() < len(file.getvalue()):
            first, last, size = take(file, "IIQ")
            kinds.add((name.partition(".")[2], "whole" if last else "patch"))
            if not last:
                apply_patch(file.read(size), groups, manifest)
            for group in groups[first:last]:
                file.readinto(group)

        names, expected = zip(*groups_of(trainer), strict=True)
        assert groups == list(expected)
        key = xxhash.xxh3_128_digest(json.dumps([trainer.plan.fingerprint, names]).encode())
        hashes = (struct.pack("<Q", xxhash.xxh3_64_intdigest(it)) for it in blocks_of(groups))
        assert manifest["hash"] == xxhash.xxh3_128_hexdigest(key + b"".join(hashes))
    assert kinds == {("snapshot", "whole"), ("delta", "whole"), ("delta", "patch")}
