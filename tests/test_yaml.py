import json
import math

import pytest

import tfrl
from tfrl.configs import plain, text
from tfrl.storage import migrations

CLEAN = "algo: ppo\nlr: 0.0003\ntrain_batch_size: 10000\nmodel:\n  name: gru\n  units: 10\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("0.0003", "3e-4").replace("10000", "10_000").encode(),
        CLEAN.replace("10000", "1e4").replace("units: 10", "units: 010").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("# Caf\xe9\n" + CLEAN).encode("cp1252"),
        b'{"lr": 3e-4, "train_batch_size": 10000, "model": {"name": "gru", "units": 10}}',
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(data, tmp_path):
    (tmp_path / "c.yaml").write_bytes(data)
    config = plain.from_plain(text.read(tmp_path / "c.yaml"))
    assert (config.lr, config.train_batch_size, config.model.units) == (3e-4, 10_000, 10)


def test_a_value_that_is_not_utf_8_is_refused(tmp_path):
    (tmp_path / "c.yaml").write_bytes(
        "env_config: {city: \u041e\u043c\u0441\u043a}".encode("cp1251")
    )
    with pytest.raises(tfrl.ConfigError, match="Save the file as UTF-8"):
        text.read(tmp_path / "c.yaml")


def test_text_that_looks_like_something_else_stays_text():
    words = ["0o17", "0x10", "2024-01-01", "=", "09_", "1:30", "y", "Infinity"]
    assert text.parse(f"[{', '.join(words)}]", "it") == words
    words += ["no", "oN", "09", ".5e3", "", "~", "<<", "a\x85b", "? a", ": a", "a  b " * 40]
    values = {"list": words, "tuple": (1e-7, ()), **{word: word for word in words}}
    assert list(text.parse(text.dump(values), "it").items()) == list(values.items())
    assert text.dump({"lr": 1e-5, "a": {"b": [1]}}) == "lr: 1.0e-05\na:\n  b: [1]\n"


def test_yes_no_on_and_off_are_booleans_in_any_case():
    assert text.parse("[no, No, NO, nO, off, oFF, yes, ON, tRUE]", "it") == [False] * 6 + [True] * 3
    assert text.parse("no", "--set") is False
    assert text.parse("{on: 'no', true: off}", "it") == {"on": "no", True: False}


def test_text_that_the_first_release_stored_stays_text(tmp_path):
    stored = "format_version: 1\nenv_config:\n  a: ['no', 'On', 'YES', nO, oFf, tRUE, false]\n"
    expected = ["no", "On", "YES", "nO", "oFf", "tRUE", False]
    (tmp_path / "c.yaml").write_text(stored)
    assert migrations.read_config(tmp_path / "c.yaml")["env_config"]["a"] == expected
    (tmp_path / "c.yaml").write_text(stored.replace("1", "2"))
    assert migrations.read_config(tmp_path / "c.yaml")["env_config"]["a"][3:] == [0, 0, 1, 0]


def test_json_means_what_it_means_to_python():
    values = {"env_config": {"name": "\U0001f600", "limit": -math.inf}}
    assert text.parse(json.dumps(values, indent="\t"), "it") == values


BOMB = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "lr: 1\n", "'lr' is on line 2 and again on line 7"),
        (CLEAN.replace("  ", "\t"), "line 5.*tabs"),
        ("<<: {b: 1}\na: 1\na: 2", "'a' is on line 2 and again on line 3"),
        ("- 1\n", "`key: value`"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: " + "[" * 5000, "nested more than"),
        ("a: " + "9" * 400, "999... is too large"),
        ('{"a": ' + "9" * 400 + "}", "999... is too large"),
        ('{"a": 1,\n "a": 2}', "'a' is on line 1 and again on line 2"),
        ('{"a": ' + "[" * 40 + "]" * 40 + "}", "32 levels"),
        ('{"a": ' + "[" * 5000, "nested more than"),
        ('// Mine\n{\n"a": 1}', "Line 1 has a // comment"),
        (CLEAN.replace("lr: ", "lr:\xa0"), "Line 2 has a no-break space"),
        ("a: !!int []", "cannot be read"),
        (r'a: "\UFFFFFFFF"', "cannot be read"),
        ("a: &a [*a]", "expands to more than"),
        (BOMB, "expands to more than"),
        ("#" * (2 << 20), "larger than"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_is_refused_with_its_cause(content, message, tmp_path):
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(tfrl.ConfigError, match=message):
        text.read(tmp_path / "c.yaml")


def test_a_retired_setting_is_dropped_from_a_stored_config_and_refused_in_a_written_one():
    old = {"format_version": 1, "join_fragments": False}
    stored = plain.to_plain(tfrl.PPOConfig(lr=0.5)) | old
    assert plain.from_plain(migrations.config(stored)).lr == 0.5
    with pytest.raises(tfrl.ConfigError, match=r"`join_fragments` is no longer.*Remove it"):
        plain.from_plain(migrations.config(old))
