import subprocess
import sys

import pytest

from itercast import ConfigError
from itercast_schemas.files import read_text
from small_traces import EXAMPLE_SYSTEM

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_text_reads_the_same_in_every_encoding(tmp_path, encoding):
    text = "base: dgx-a100\nlaunch_overhead: 10 µs  # “Größe”, 5 €, encoding: latin-1\n"
    (path := tmp_path / "s.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    found, warnings = read_text(path, 1000, ConfigError)
    assert (found, bool(warnings)) == (text, encoding not in UNICODE)


def test_a_comment_in_another_code_page_does_no_harm(tmp_path):
    # Its comma has a byte that Windows-1252 lacks.
    (path := tmp_path / "s.yaml").write_bytes(f"{EXAMPLE_SYSTEM}# 一、二\n".encode("shift_jis"))
    assert read_text(path, 1000, ConfigError)[0].startswith(EXAMPLE_SYSTEM)


def test_a_preset_needs_no_guessing():
    code = "import sys, itercast; itercast.load_system('dgx-a100'); print(*sys.modules)"
    assert "charset_normalizer" not in subprocess.check_output(
        [sys.executable, "-c", code], text=True
    )
