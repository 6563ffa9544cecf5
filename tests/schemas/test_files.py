import pytest

from itercast import ConfigError, load_system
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


@pytest.mark.parametrize("start", ["", "base: dgx-a100\n"])
@pytest.mark.parametrize("comment", ["Größe ÄÖÜ", "日本語のコメント", "Размер узла", "µ"])
@pytest.mark.parametrize("encoding", UNICODE)
def test_a_short_file_in_unicode_is_read_exactly(tmp_path, start, comment, encoding):
    text = f"{start}# {comment}"
    (path := tmp_path / "s.yaml").write_bytes(text.encode(encoding))
    assert read_text(path, 1000, ConfigError) == (text, [])


@pytest.mark.parametrize(
    ("comment", "encoding"),
    [
        ("Größe ÄÖÜ", "cp1252"),
        ("日本語のコメントです、これは", "shift_jis"),
        ("这是一个中文注释", "gbk"),
        ("Размер узла и сети", "cp1251"),
    ],
)
def test_a_short_file_that_is_mostly_a_foreign_comment_is_read(tmp_path, comment, encoding):
    (path := tmp_path / "s.yaml").write_bytes(f"base: dgx-a100\n# {comment}\n".encode(encoding))
    assert load_system(path).dimensions == load_system("dgx-a100").dimensions
