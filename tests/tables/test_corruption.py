"""A corrupt file of a format that has checksums raises an error that names it."""

import numpy as np
import pytest

from rbf_torch.tables import Schema, read_table, write_table

VALUES = np.random.default_rng(0).normal(size=(600, 2))


def test_a_flipped_bit_in_an_npz_header_raises_or_is_harmless(tmp_path):
    np.savez(path := tmp_path / "table.npz", X=VALUES)
    original, schema = path.read_bytes(), Schema.learn(read_table(path))
    bit_count = 8 * len(original)
    for bit in [*range(0, 8 * 200, 3), *range(bit_count - 8 * 100, bit_count, 3)]:
        contents = bytearray(original)
        contents[bit // 8] ^= 1 << bit % 8
        path.write_bytes(contents)
        try:
            table = read_table(path)
        except ValueError as error:
            assert "table.npz" in str(error)
        else:
            np.testing.assert_array_equal(schema.features(table), VALUES)


def test_a_changed_value_in_written_parquet_raises(tmp_path):
    write_table(path := tmp_path / "table.parquet", {"a": VALUES[:, 0]})
    contents = bytearray(path.read_bytes())
    contents[contents.index(VALUES[7, 0].tobytes())] ^= 1
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=r"table\.parquet is damaged"):
        read_table(path)
