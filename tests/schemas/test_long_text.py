"""Inputs on which a pattern that backtracks would run for hours."""

import pytest

import itercast
from itercast_schemas.anonymizer import anonymized
from itercast_schemas.units import parse_bytes
from sample_files import chakra_file, chakra_step


def test_a_group_named_by_many_digits_is_anonymized(tmp_path):
    for rank in range(2):
        content = chakra_file(chakra_step(pg_name="7" * 90 + "_secret"))
        (tmp_path / f"job.{rank}.et").write_bytes(content)
    trace = itercast.load(tmp_path)
    assert "secret" in str(trace.layout)
    assert "secret" not in str(anonymized(trace).layout)


def test_a_long_run_of_digits_is_no_quantity():
    with pytest.raises(itercast.ConfigError, match="not a number with a unit"):
        parse_bytes("7" * 500_000 + ",")
