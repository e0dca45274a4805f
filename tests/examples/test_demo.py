"""The demo and the modules that the examples share."""

import gzip
import importlib
import re
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = "Un café, s'il vous plaît.\nMerci.\n\nÇa coûte £3.\n"


def example(name):
    # Examples are scripts, so they import their siblings as top-level modules.
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module(name)


corpus, byte_model, demo = map(example, ["corpus", "byte_model", "demo"])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "text.txt"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_bom_and_line_ends_do_not_change_the_text(file, encoding, line_end):
    file.write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert corpus.read_text(file) == TEXT


def test_decomposed_accents_do_not_change_the_text(file):
    file.write_bytes(unicodedata.normalize("NFD", TEXT).encode())
    assert corpus.read_text(file) == TEXT


@pytest.mark.parametrize("encoding", ["UTF-16", "UTF-32"])
@pytest.mark.parametrize("order", ["LE", "BE"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("text", [TEXT, "plain words", "日本語の文章。\n"])
def test_wide_encodings_are_named(file, encoding, order, bom, text):
    file.write_bytes((bom + text).encode(f"{encoding}-{order}"))
    with pytest.raises(corpus.TextError, match=f"is {encoding}, not UTF-8"):
        corpus.read_text(file)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(None, "cannot read .*No such file", id="missing"),
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(b"\xef\xbb\xbf \r\n", "is empty", id="blank"),
        pytest.param(gzip.compress(TEXT.encode()), "is binary", id="gzip"),
        pytest.param(bytes(4096), "is binary", id="zeros"),
        pytest.param(TEXT.encode("latin-1"), "0xe9 on line 1.*Latin-1", id="latin-1"),
        pytest.param("a\r\n“b”".encode("cp1252"), "0x93 on line 2.*Windows-1252", id="cp1252"),
        pytest.param(TEXT.encode(), "too short", id="short"),
        pytest.param(TEXT.encode() * 500, "too short.*without repeats", id="repeated"),
    ],
)
def test_an_unusable_file_exits_with_its_cause(file, monkeypatch, data, cause):
    if data is not None:
        file.write_bytes(data)
    monkeypatch.setattr(sys, "argv", ["demo.py", "--text", str(file)])
    with torch.random.fork_rng(), pytest.raises(SystemExit, match=cause):
        demo.main()


def test_passages_are_distinct_paragraphs_cut_between_words():
    text = "one two\n  three four\n \nfive\n\n\nfive\n\nabcdefghijkl"
    expected = [b"one two", b"three four", b"five", b"abcdefghij", b"kl"]
    assert corpus.passages(text, 10) == expected


@pytest.mark.parametrize("separator", ["\n", " ", ""])
def test_text_without_paragraphs_is_used_in_full(separator):
    text = separator.join(f"word{number}" for number in range(2000))
    train, held_out = corpus.split(text, 64)
    assert held_out
    assert max(map(len, train + held_out)) <= 64
    assert b"".join(train + held_out).count(b"w") == 2000


def test_held_out_text_is_nowhere_in_the_training_text():
    train, held_out = corpus.split(corpus.read_text(), 64)
    seen = b"\n".join(train)
    assert len(held_out) > 100
    assert not any(passage in seen for passage in held_out)


def test_windows_are_ragged_and_follow_the_seed():
    train, _ = corpus.split(corpus.read_text(), 64)
    first, again, other = (
        [batch.targets.tolist() for batch in next(corpus.windows(train, seed))]
        for seed in (0, 0, 1)
    )
    assert first == again != other
    assert len({byte_model.count_tokens(torch.tensor(targets)) for targets in first}) > 1


def test_targets_are_the_next_bytes():
    batch = corpus.pad([b"abc", b"d"])
    assert batch.inputs.tolist() == [list(b"\nab"), list(b"\n\n\n")]
    assert batch.targets.tolist() == [list(b"abc"), [ord("d"), corpus.IGNORED, corpus.IGNORED]]


def test_the_loss_does_not_depend_on_batching():
    model = byte_model.ByteModel(width=16, depth=1, context=16).double()
    rows = [b"a", b"ragged", b"batch of bytes"]
    apart, together = (byte_model.evaluate(model, corpus.batches(rows, size)) for size in (1, 3))
    assert apart == pytest.approx(together, rel=1e-12)


@pytest.mark.lengthy
def test_a_short_run_lowers_the_held_out_loss(file):
    file.write_text(corpus.read_text()[:8000], encoding="utf-8-sig", newline="\r\n")
    command = [sys.executable, EXAMPLES / "demo.py", "--text", file, "--steps", "6"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stderr) == (0, "")

    first, *_, last = re.findall(r"^ +\d+ +(\d\.\d+) +(\d\.\d+)$", run.stdout, re.MULTILINE)
    assert float(last[0]) < float(first[0]) - 1
    assert float(last[1]) < float(first[1])
    # The race is fair only if torch made the same update.
    assert float(re.search(r"differ by at most (\S+)\.", run.stdout)[1]) < 1e-5
