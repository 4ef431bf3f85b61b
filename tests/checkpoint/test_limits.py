"""Indexes and configs that would take all memory are refused, with the file and the limit."""

import json
import os
import zlib

import pytest

from lightning_mixedprec import export
from lightning_mixedprec.checkpoint import CheckpointError
from lightning_mixedprec.cli.config.yaml_file import read_yaml
from tests.checkpoint.runs import fit

pytestmark = pytest.mark.cpu_only


def with_text(file, edit):
    """The index with other JSON, and a checksum that is right for it."""
    data = file.read_bytes()[:-43]
    start = data.rindex(b'\n{"lightning_mixedprec_format"') + 1
    body = data[:start] + (text := edit(data[start:]))
    file.write_bytes(body + b"\nmixedprec-index %016x %08x\n" % (len(text), zlib.crc32(body)))


def with_false_shape(text):
    document = json.loads(text)
    next(item for item in document["items"].values() if item["dtype"])["shape"] = [2**20, 2**20]
    return json.dumps(document, separators=(",", ":")).encode()


DAMAGE = {
    "huge": lambda file: os.truncate(file, 2**32),
    "nested": lambda file: with_text(file, lambda text: text[:-1] + b',"a":' + b"[" * 10**5 + b"]" * 10**5 + b"}"),
    "false shape": lambda file: with_text(file, with_false_shape),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_an_index(tmp_path, name):
    fit(limit_train_batches=1).save_checkpoint(tmp_path / "a")
    DAMAGE[name](tmp_path / "a" / ".metadata")
    with pytest.raises(CheckpointError, match=r"a/\.metadata .*past the limit of"):
        export(tmp_path / "a", tmp_path / "out")


@pytest.mark.parametrize(("first", "copies", "count", "unit"), [(500_000, 9, 4, "characters"), (1, 1, 300, "levels")])
def test_a_config(tmp_path, first, copies, count, unit):
    lines = [f"a0: {'x' * first}", *(f"a{i + 1}: '{f'${{a{i}}}' * copies}'" for i in range(count))]
    for order in (lines, lines[::-1]):
        (tmp_path / "run.yaml").write_text("\n".join(order))
        with pytest.raises(ValueError, match=rf"run\.yaml.*past the limit of [\d,]+ {unit}"):
            read_yaml(tmp_path / "run.yaml")
