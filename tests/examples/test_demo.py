"""The demo and the modules that the examples share."""

import copy
import gzip
import importlib
import re
import subprocess
import sys
import unicodedata
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks.race import contenders, records
from benchmarks.race.tasks import TASKS
from tests.models import assert_identical, flat

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = "Un café, s'il vous plaît.\nMerci.\n\nÇa coûte £3.\n"


def example(name):
    # Examples are scripts, so they import their siblings as top-level modules.
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module(name)


corpus, byte_model = map(example, ["corpus", "byte_model"])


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
def test_wide_encodings_are_refused(file, encoding, order, bom, text):
    file.write_bytes((bom + text).encode(f"{encoding}-{order}"))
    with pytest.raises(corpus.TextError, match="save it as UTF-8"):
        corpus.read_text(file)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(None, "cannot read .*No such file", id="missing"),
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(b"\xef\xbb\xbf \r\n", "is empty", id="blank"),
        pytest.param(gzip.compress(TEXT.encode()), "is not UTF-8", id="gzip"),
        pytest.param(bytes(4096), "NUL bytes", id="zeros"),
        pytest.param(TEXT.encode("latin-1"), "not UTF-8 .*0xe9 on line 1", id="latin-1"),
        pytest.param("a\r\n“b”".encode("cp1252"), "not UTF-8 .*0x93 on line 2", id="cp1252"),
        pytest.param(TEXT.encode(), "too short", id="short"),
        pytest.param(TEXT.encode() * 500, "too short.*without repeats", id="repeated"),
    ],
)
def test_an_unusable_file_exits_with_its_cause(file, monkeypatch, data, cause):
    if data is not None:
        file.write_bytes(data)
    monkeypatch.setattr(sys, "argv", ["demo.py", "--text", str(file)])
    with torch.random.fork_rng(), pytest.raises(SystemExit, match=cause):
        example("demo").main()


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


def test_the_demos_rival_is_the_best_adamw_that_the_race_found():
    task, rival = TASKS["demo"], example("tuned_adamw")
    assert (task.steps, task.batch) == (rival.TUNED_STEPS, example("demo").BATCH)
    assert repr(task.model(task.width, task.depth)) == repr(byte_model.ByteModel())
    stored = partial(contenders.adamw, records.load(task).best("adamw").setting)

    first = byte_model.ByteModel(width=8, depth=1, context=8)
    models = [first, copy.deepcopy(first)]
    for model, build in zip(models, [rival.tuned_adamw, stored], strict=True):
        update = build(model, 20)
        for _ in range(20):
            byte_model.summed_loss(model, corpus.pad([b"some", b"bytes"]))[0].backward()
            update()
    assert_identical(*map(flat, models))


@pytest.mark.parametrize(("loss", "verdict"), [(1.9, "at a lower loss"), (2.1, "no lower")])
def test_the_summary_says_who_won(loss, verdict):
    demo = example("demo")
    curves = {"tuned AdamW": [demo.Point(10, 8.0, 2.0)], "gradweld": [demo.Point(5, 6.0, loss)]}
    assert re.search(f"{verdict}.* 75% of the time", demo.summary(curves))


@pytest.mark.lengthy
def test_a_short_race_trains_both_and_draws_the_plot(file, tmp_path):
    file.write_text(corpus.read_text()[:8000], encoding="utf-8-sig", newline="\r\n")
    command = [sys.executable, EXAMPLES / "demo.py", "--text", file, "--steps", "8", "--seed", "3"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stderr) == (0, "")

    rows = re.findall(r"^(tuned AdamW|gradweld) +(\d+) +\S+ +(\S+)$", run.stdout, re.MULTILINE)
    assert [row[:2] for row in rows] == [("tuned AdamW", "8"), ("gradweld", "4")]
    # Guessing gives 5.55.
    assert all(float(loss) < 4.5 for *_, loss in rows)
    assert "not for this run" in run.stdout
    assert (tmp_path / "build" / "demo.png").read_bytes().startswith(b"\x89PNG")
