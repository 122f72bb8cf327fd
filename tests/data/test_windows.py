import importlib
import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import moequant.data
from moequant.checkpoint.reader import Checkpoint
from moequant.data.documents import read_documents
from moequant.data.windows import WindowReader
from moequant.errors import MoequantError
from moequant.models.stored import StoredModel

TURNS = [
    {"role": "user", "content": "Why is the sky blue? 为什么"},
    {"role": "assistant", "content": "Scattering.\nMostly."},
]
ROWS = [{"text": "First line.\nSecond line, a little longer."}, {"messages": TURNS}] * 3
CLEAN = "".join(json.dumps(row) + "\n" for row in ROWS)
SHAREGPT = [{"from": who, "value": turn["content"]} for who, turn in zip(("human", "gpt"), TURNS, strict=True)]


def reader_for(folder):
    return WindowReader(StoredModel(Checkpoint(folder)), torch.device("cpu"))


@pytest.fixture(scope="module")
def reader(source):
    return reader_for(source())


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder / name)


def test_documents_are_joined_and_cut_into_windows(reader, tmp_path):
    ids = reader.read(write(tmp_path, "a.jsonl", CLEAN), 4, 32).ids
    assert ids.shape == (4, 32)
    expected = f"{ROWS[0]['text']}\n\n<user>{TURNS[0]['content']}</s><assistant>{TURNS[1]['content']}</s>First"
    assert reader.tokenizer.decode(ids.flatten()).startswith(expected)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.jsonl", "\ufeff" + CLEAN),
        ("crlf.jsonl", CLEAN.replace("\n", "\r\n")),
        ("blank.jsonl", "\n" + CLEAN.replace("\n", "\n \n") + '{"text": ""}'),
        ("array.json", json.dumps(ROWS, indent=2, ensure_ascii=False)),
        ("array.jsonl", json.dumps(ROWS)),
        ("lines.json", CLEAN),
        ("no-suffix", CLEAN),
        ("sharegpt.jsonl", "\n".join(map(json.dumps, [ROWS[0], {"conversations": SHAREGPT, "id": 1}] * 3))),
        (
            "nulls.jsonl",
            "\n".join(json.dumps({"text": None, "messages": None, "input_ids": None} | row) for row in ROWS),
        ),
    ],
)
def test_files_as_people_save_them(reader, tmp_path, name, content):
    expected = reader.read(write(tmp_path, "clean.jsonl", CLEAN), 99, 16)
    assert torch.equal(reader.read(write(tmp_path, name, content), 99, 16).ids, expected.ids)


def test_a_text_file_saved_on_windows(reader, tmp_path):
    text = '["Quoted", he wrote]\nand went on.\n' * 9
    saved = write(tmp_path, "saved.txt", "\ufeff" + text.replace("\n", "\r\n"))
    assert text.startswith(reader.tokenizer.decode(reader.read(saved, 8, 16).ids.flatten()))


def test_ids_are_used_verbatim(reader, tmp_path):
    rows = [[5, 6, 7], [8, 9, 10, 11, 12, 13]]
    path = write(tmp_path, "ids.jsonl", "\n".join(json.dumps({"input_ids": row}) for row in rows))
    assert reader.read(path, 9, 4).ids.tolist() == [[5, 6, 7, 8], [9, 10, 11, 12]]


def test_padding_is_dropped_and_reasoning_is_kept(reader, tmp_path):
    padded = json.dumps({"input_ids": [0, 0, 5, 6, 7, 8], "attention_mask": [0, 0, 1, 1, 1, 1]})
    assert reader.read(write(tmp_path, "a.jsonl", padded), 9, 2).ids.tolist() == [[5, 6], [7, 8]]
    turns = json.dumps({"messages": [{"role": "assistant", "reasoning_content": "Hm \ud83d.", "content": "Four."}]})
    ids = reader.read(write(tmp_path, "b.jsonl", turns), 1, 23).ids
    assert reader.tokenizer.decode(ids[0]) == "<assistant>Hm ?.\n\nFour."


def test_every_window_opens_with_one_start_token(source, tmp_path):
    from tokenizers import Tokenizer, processors

    file = str(shutil.copytree(source(), tmp_path / "model") / "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(file)
    ids = reader_for(tmp_path / "model").read(write(tmp_path, "a.txt", "tides " * 40), 4, 16).ids
    assert (ids[:, 0] == 0).all()
    assert (ids[:, 1:] != 0).all()


def test_a_short_source_leaves_its_share_to_the_others(reader, tmp_path):
    short, long = write(tmp_path, "short.txt", "a" * 40), write(tmp_path, "long.txt", "b" * 900)
    assert [len(windows.ids) for windows in reader.mix([short, long], 10, 16)] == [2, 8]
    assert [len(windows.ids) for windows in reader.mix([long, "bundled"], 10, 16)] == [5, 5]


def test_the_model_writes_its_own(reader):
    first, second = (reader.read("self", 3, 200).ids for _ in range(2))
    assert first.shape == (3, 200)
    assert torch.equal(first, second)
    assert all("<assistant>" in reader.tokenizer.decode(row) for row in first)
    assert len(first[:, -20:].unique()) > 20


def test_a_hub_data_set_is_read_from_its_training_split(monkeypatch, tmp_path):
    import datasets

    splits = {
        "test": write(tmp_path, "t.jsonl", '{"text": "held out"}'),
        "train": write(tmp_path, "r.jsonl", '{"text": "seen"}'),
    }
    real, asked = datasets.load_dataset, []

    def load_dataset(name, config, **options):
        asked.append((name, config))
        return real("json", data_files=splits, cache_dir=tmp_path, **options)

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert [document.text for document in read_documents("owner/set")] == ["seen"]
    assert [document.text for document in read_documents("owner/set:en:test")] == ["held out"]
    assert asked == [("owner/set", None), ("owner/set", "en")]
    with pytest.raises(MoequantError, match="no split dev"):
        next(read_documents("owner/set::dev"))
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(MoequantError, match="cannot be read as a Hub data set"):
        next(read_documents("owner/set"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "is empty"),
        ("a.jsonl", "\n\n", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.txt", "short", "only 7 tokens"),
        ("a.txt", "café au lait".encode("cp1252"), "not UTF-8"),
        ("a.txt", "tides".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n\n{"body": "b"}', "line 3: expected .* the keys body"),
        ("a.jsonl", '{"input_ids": [1, 288]}', "line 1: a token id lies outside"),
        ("a.jsonl", '{"input_ids": [1.5]}', "whole numbers"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "needs a `role` and a text `content`"),
    ],
)
def test_bad_data_is_named(reader, tmp_path, name, content, message):
    with pytest.raises(MoequantError, match=message):
        reader.read(write(tmp_path, name, content), 4, 16)


def test_the_bundled_corpus_is_broad_and_apart_from_the_held_out_text():
    folder = Path(moequant.data.__file__).parent
    corpus, held_out = ((folder / name).read_bytes().splitlines() for name in ("corpus.jsonl", "held_out.jsonl"))
    kinds = Counter(json.loads(line)["kind"] for line in corpus[:80])
    assert {"chat", "prose", "code", "maths", "reasoning", "Chinese"} <= kinds.keys()
    assert sum(kind.istitle() for kind in kinds) >= 8
    assert held_out
    assert not set(corpus) & set(held_out)


def test_indented_objects_are_read_like_lines(reader, tmp_path):
    expected = reader.read(write(tmp_path, "clean.jsonl", CLEAN), 99, 16).ids
    indented = "\n".join(json.dumps(row, indent=2) for row in ROWS)
    assert torch.equal(reader.read(write(tmp_path, "a.json", indented), 99, 16).ids, expected)
    one = json.dumps({"input_ids": [5, 6]}, indent=2)
    assert reader.read(write(tmp_path, "b.json", one), 9, 2).ids.tolist() == [[5, 6]]
    with pytest.raises(MoequantError, match="line 8: not valid JSON"):
        reader.read(write(tmp_path, "c.json", one + '\n{\n  "text": ,\n}'), 9, 2)


@pytest.mark.parametrize(("module", "kind"), [("gzip", "gzip"), ("bz2", "bzip2"), ("lzma", "xz")])
def test_a_compressed_file_is_called_what_it_is(tmp_path, module, kind):
    (tmp_path / "a.jsonl").write_bytes(importlib.import_module(module).compress(CLEAN.encode()))
    with pytest.raises(MoequantError, match=f"{kind} file, .* unpack it"):
        next(read_documents(str(tmp_path / "a.jsonl")))


@pytest.mark.parametrize(
    "template",
    [
        {"tool_use": "{{ tools[0].name }}", "chat": "{% for m in messages %}[{{ m.content }}]{% endfor %}"},
        "{% for m in messages %}[{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}]{% endfor %}",
        "{% for m in messages if m['from'] in ('human', 'gpt') %}[{{ m['value'] }}]{% endfor %}",
    ],
    ids=["several and no default", "content in parts", "ShareGPT's keys"],
)
def test_odd_templates_print_the_conversation(source, tmp_path, template):
    reader = reader_for(source())
    reader.tokenizer.chat_template = template
    row = json.dumps({"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]})
    assert reader.tokenizer.decode(reader.read(write(tmp_path, "a.jsonl", row), 1, 11).ids[0]) == "[Why?][So.]"


@pytest.mark.parametrize(
    "template", ["{{ raise_exception('No system turn') }}", "{{ 1 // 0 }}", "{# nothing #}", "{{ messages[0].role }}"]
)
def test_a_template_that_fails_spoils_only_the_users_own_conversations(source, tmp_path, template):
    reader, plain = reader_for(source()), reader_for(source())
    reader.tokenizer.chat_template, plain.tokenizer.chat_template = template, None
    with pytest.warns(UserWarning, match="read as plain text"):
        assert torch.equal(reader.read("bundled", 16, 512).ids, plain.read("bundled", 16, 512).ids)
    with pytest.raises(MoequantError, match="line 1: the model's chat template"):
        reader.read(write(tmp_path, "a.jsonl", json.dumps({"messages": [{"role": "user", "content": "Hi"}]})), 1, 2)
