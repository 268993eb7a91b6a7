import contextlib
import json

import pytest

from crossrank.cli import prompt_file
from crossrank.cli.prompt_file import PromptFile

TEXTS = ["Grüße, мир 🙂", "一二三", "one\u2028line", '{"json": "as text"}']
RECORDS = [
    {"id": 7, "prompt": "two\nlines 世界 "},
    {"prompt": [1, 2]},
    {"messages": [{"role": "user", "content": "ü"}]},
]


def read(folder, name, content):
    (folder / name).write_bytes(content)
    with contextlib.closing(PromptFile(str(folder / name))) as file:
        return [record for _, record in file.records()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("between", "last"), [("\n", "\n"), ("\r\n", ""), ("\r", "\r"), (" \n\n\t\n\ufeff", "\n\n\x1a")]
)
def test_files_as_people_save_them(tmp_path, encoding, mark, between, last):
    def saved(lines):
        return (mark + between.join(lines) + last).encode(encoding)

    assert read(tmp_path, "a.txt", saved(TEXTS)) == [{"prompt": text} for text in TEXTS]
    for name in "a.jsonl", "a.txt":
        assert read(tmp_path, name, saved(json.dumps(record, ensure_ascii=False) for record in RECORDS)) == RECORDS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_a_single_line(tmp_path, encoding):
    assert read(tmp_path, "a", "Hello".encode(encoding)) == [{"prompt": "Hello"}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a"', "invalid JSON at column 15"),
        (b'"a"', "one JSON object"),
        (b'{"text": "a"}', 'either "prompt" or "messages"'),
        (b'{"prompt": "a", "messages": []}', "not both"),
        (b'{"prompt": ""}', "not empty"),
        (b'{"prompt": [1, true]}', "list of token ids"),
        (b'{"messages": "a"}', "must be a list"),
        (b'{"messages": [{"role": "user", "content": 1}]}', "message 1 needs"),
        (b'{"messages": [{"role": "User", "content": "a"}]}', "has the role 'User'"),
        (b'{"prompt": "a", "temperature": -1}', "temperature must be"),
        (b'{"prompt": "a", "max_tokens": "9"}', "must be an integer"),
        (b'{"prompt": "a", "tools": {}}', "tools must be a list"),
        (b'{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "a tool call without"),
        (b'{"prompt": "caf\xe9"}', "isn't UTF-8 text"),
        (b'{"prompt": "a\0b"}', "isn't UTF-8 text"),
        pytest.param(b"[" * 200_000, "nested too deeply", id="deep"),
        pytest.param(b'{"prompt": "%s"}' % (b"a" * (5 << 20)), "the limit is 4,194,304", id="long"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, message):
    with pytest.raises(ValueError, match=f"a.jsonl, line 3: .*{message}"):
        read(tmp_path, "a.jsonl", b'{"prompt": "a"}\r\n\r\n' + line + b'\n{"prompt": "b"}')


@pytest.mark.parametrize("line", [b"c\0\n", b"cc\0\n", b"c\n\0", b"cc\n\0"])
def test_a_zero_byte_beside_a_line_end_doesnt_make_utf_16(tmp_path, line):
    with pytest.raises(ValueError, match="line [34]: this isn't UTF-8 text"):
        read(tmp_path, "a.txt", b"first\nsecond\n" + line)


@pytest.mark.parametrize("text", ["你好", "上海的天气", "一二三", "мир"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_in_another_script_needs_its_mark(tmp_path, text, encoding):
    assert read(tmp_path, "a.txt", f"\ufeff{text}\n".encode(encoding)) == [{"prompt": text}]
    with pytest.raises(ValueError, match="save it as UTF-8, or with a byte-order mark"):
        read(tmp_path, "a.txt", f"{text}\n".encode(encoding))


def test_a_file_without_prompts(tmp_path):
    with pytest.raises(ValueError, match="holds no prompts"):
        read(tmp_path, "a.txt", b"\xef\xbb\xbf \n\n")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(prompt_file.MAX_FILE_BYTES << 6)
    with pytest.raises(ValueError, match="larger than the limit of 1,024 MiB"):
        PromptFile(file.name)
