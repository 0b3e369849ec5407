import json
import os
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from safelaunch import documents
from safelaunch.documents import LimitError, parse_hjson, parse_json, parse_yaml, read_yaml
from safelaunch.errors import UsageError
from safelaunch.job.options import Options, split_arguments

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=8,
)
SYNTAX = st.lists(
    st.sampled_from(
        [*"[]{}:,-?#&*!|>'\"\\ \t\n\0a1.", "<<", "!!int ", "!!timestamp ", "/*", "'''"]
    ),
    max_size=14,
).map("".join)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_make_no_difference(tmp_path, encoding, newline):
    path = tmp_path / "a.yaml"
    path.write_bytes(f"a: 1{newline}b: é{newline}".encode(encoding))
    assert read_yaml(path) == {"a": 1, "b": "é"}


def test_yaml_in_utf_32_is_refused_as_its_own_tools_refuse_it(tmp_path):
    (tmp_path / "a.yaml").write_bytes("a: 1".encode("utf-32"))
    with pytest.raises(UsageError, match=r"a\.yaml, line 1: control character 0x00"):
        read_yaml(tmp_path / "a.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_json_and_hjson_in_any_encoding(encoding, newline):
    assert parse_json(f'{{{newline}"b": "é"}}'.encode(encoding), "x") == {"b": "é"}
    assert parse_hjson(f'{{// why{newline}"b": "é",}}'.encode(encoding), "x") == {"b": "é"}
    with pytest.raises(UsageError, match="x, line 2: Expecting"):
        parse_json(f"{{{newline}]".encode(encoding), "x")


def test_json_that_is_not_text_is_named_with_its_line():
    with pytest.raises(UsageError, match="x, line 2: not UTF-8 text"):
        parse_json(b'{\n"caf\xe9": 1}', "x")


def test_a_wrong_value_in_utf_16_is_named_with_its_line(tmp_path):
    (path := tmp_path / "a.yaml").write_text("a: 1\nb: many\n", encoding="utf-16")
    options = Options([]).add(read_yaml(path), path)
    assert options.count("b") is None
    assert options.problems == [f"{path}, line 2: b is 'many', not a number"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a: 1\nb: c: d\n", "line 2: mapping values are not allowed"),
        (b"a:\n\tb: 1\n", "line 2: .*cannot start any token"),
        (b"a: 1\n# caf\xe9\n", "line 2: not UTF-8 text"),
        (b"a: 1\nb: \0\n", "line 2: control character"),
        (b"a: 1\nb: 2024-13-45\n", "line 2: '2024-13-45' is not a valid timestamp"),
        (b"a: !!python/object/apply:os.getcwd []\n", "line 1: could not determine a constructor"),
    ],
)
def test_a_broken_file_is_named_with_line_and_cause(tmp_path, data, message):
    (tmp_path / "a.yaml").write_bytes(data)
    with pytest.raises(UsageError, match=rf"a\.yaml, {message}"):
        read_yaml(tmp_path / "a.yaml")


def _doubling(levels):
    lines = (f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(levels))
    return "\n".join(["a0: &a0 [x]", *lines])


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        pytest.param("#" * (documents.MAX_CONFIG_BYTES + 1), "256 KiB", id="size"),
        pytest.param("[" * 100_000, "32 levels", id="depth"),
        pytest.param("a: &a 1\nb: [" + "*a, " * 201 + "]", "200 aliases", id="aliases"),
        pytest.param(_doubling(40), "50,000 values", id="expansion"),
        pytest.param("a: &a [*a]", "contains itself", id="cycle"),
    ],
)
def test_yaml_past_a_limit_is_refused(tmp_path, text, limit):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(LimitError, match=limit):
        read_yaml(tmp_path / "a.yaml")


def test_json_depth_counts_brackets_outside_strings_only():
    assert parse_json(json.dumps({"a": "[" * 99}), "x") == {"a": "[" * 99}
    with pytest.raises(LimitError, match="x, line 2: nested deeper"):
        parse_json("\n" + "[" * 100_000, "x")


def test_a_pipe_is_left_unread(tmp_path):
    os.mkfifo(tmp_path / "a.yaml")
    with pytest.raises(UsageError, match="not a regular file"):
        read_yaml(tmp_path / "a.yaml")


def test_hjson_takes_comments_and_trailing_commas():
    assert parse_hjson('{\n// why\n"a": 2e8, # more\n}', "x") == {"a": 2e8}


@settings(max_examples=40)
@given(VALUES)
def test_what_the_libraries_write_is_read_back(value):
    assert parse_yaml(yaml.safe_dump(value), "x") == value
    assert parse_hjson(json.dumps(value), "x") == value


@given(
    SYNTAX | SYNTAX.map(str.encode) | st.binary(max_size=12),
    st.sampled_from([parse_yaml, parse_json, parse_hjson]),
)
def test_any_text_is_read_or_refused_in_one_line(text, parse):
    try:
        parse(text, "file")
    except UsageError as error:
        assert str(error).startswith("file") and "\n" not in str(error)


@given(SYNTAX)
def test_yaml_that_the_launcher_reads_is_never_called_broken(text):
    try:
        expected = yaml.safe_load(text)
    except Exception:
        return
    with suppress(LimitError):
        assert repr(parse_yaml(text, "x")) == repr(expected)


@given(
    st.dictionaries(
        st.sampled_from(["lr", "lora_r", "target_modules"]), st.sampled_from(["1", "a=b"])
    ),
    st.booleans(),
    st.booleans(),
)
def test_flags_read_the_same_however_they_are_spelled(flags, hyphens, equals):
    words = []
    for name, value in flags.items():
        flag = "--" + (name.replace("_", "-") if hyphens else name)
        words += [f"{flag}={value}"] if equals else [flag, value]
    assert split_arguments(words) == (flags, [])
