import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from heldout.data.errors import DataError
from tests.data.helpers import read, texts_of, write_jsonl


def test_globs_and_folders_are_sorted_and_a_file_named_twice_is_read_once(tmp_path, caplog):
    for name in ("b.jsonl", "a.jsonl", "sub/c.jsonl", ".hidden/d.jsonl"):
        write_jsonl(tmp_path / name, [name])
    (tmp_path / "README.md").write_text("about")
    (tmp_path / "make.py").write_text("code")
    assert texts_of(read(tmp_path)) == ["a.jsonl", "b.jsonl", "sub/c.jsonl"]
    assert f"not reading {tmp_path / 'make.py'}, which is of another kind" in caplog.text
    assert texts_of(read(f"{tmp_path}/**/*.jsonl")) == ["a.jsonl", "b.jsonl", "sub/c.jsonl"]
    assert texts_of(read([tmp_path / "b.jsonl", tmp_path / "*.jsonl"])) == ["b.jsonl", "a.jsonl"]


def test_a_name_with_glob_characters_is_taken_literally(tmp_path):
    assert texts_of(read(write_jsonl(tmp_path / "set [v2].jsonl", ["a"]))) == ["a"]


def test_a_folder_of_code_is_read_as_text_when_asked(tmp_path):
    (tmp_path / "a.py").write_text("x = 1")
    (tmp_path / "test.h").write_text("int x;")
    with pytest.raises(DataError, match=r"such as a\.py, set format"):
        read(tmp_path)
    with pytest.raises(DataError, match="cannot tell the format"):
        read(tmp_path / "a.py")
    assert texts_of(read(tmp_path, format="text")) == ["x = 1", "int x;"]


def test_no_match_says_where_it_looked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError) as error:
        read("code/*.jsonl")
    assert str(error.value) == f'set: no file matches "code/*.jsonl" (looked in {tmp_path})'


def test_an_option_that_cannot_apply_is_refused(tmp_path):
    with pytest.raises(DataError, match="documents does not apply to format json"):
        read(write_jsonl(tmp_path / "a.jsonl", ["a"]), documents="line")


def test_a_folder_of_mixed_formats_needs_a_choice(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["a"])
    (tmp_path / "a.csv").write_text("text\nb\n")
    with pytest.raises(DataError, match=r"several formats \(csv, json\)"):
        read(tmp_path)
    assert texts_of(read(tmp_path, format="csv")) == ["b"]


def test_a_downloaded_dataset_is_read_but_its_splits_are_never_mixed(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("README.md", ".gitattributes", "dataset_infos.json"):
        (tmp_path / name).write_text("about")
    for k in range(2):
        pq.write_table(pa.table({"text": [f"t{k}"]}), tmp_path / f"data/train-{k}-of-2.parquet")
    assert texts_of(read(tmp_path)) == ["t0", "t1"]
    pq.write_table(pa.table({"text": ["v"]}), tmp_path / "data/validation-0-of-1.parquet")
    with pytest.raises(DataError, match="several splits"):
        read(tmp_path)
    assert texts_of(read(tmp_path / "data/validation-*")) == ["v"]


@pytest.mark.slow
def test_a_save_to_disk_folder_reads_as_it_is(tmp_path):
    import datasets

    texts = ["a", "b", "c"]
    part = datasets.Dataset.from_dict({"text": texts})
    datasets.DatasetDict(first=part, second=part).save_to_disk(tmp_path, num_shards={"first": 2})
    datasets.load_from_disk(tmp_path / "first").map(lambda row: {"text": "mapped"})
    assert list((tmp_path / "first").glob("cache-*.arrow"))
    assert texts_of(read(tmp_path / "first")) == texts
    with pytest.raises(DataError, match=r"several splits \(first, second\)"):
        read(tmp_path)


def test_only_a_readme_or_licence_that_is_prose_is_left_out(tmp_path, caplog):
    names = ["code.jsonl", "license.jsonl", "readme.jsonl"]
    for name in names:
        write_jsonl(tmp_path / name, [name])
    (tmp_path / "LICENSE.txt").write_text("terms")
    assert texts_of(read(tmp_path)) == texts_of(read(tmp_path / "*")) == names
    assert f"not reading {tmp_path / 'LICENSE.txt'}" in caplog.text
    assert texts_of(read(tmp_path / "LICENSE.txt")) == ["terms"]


def test_a_misspelt_file_gets_the_nearest_name(tmp_path):
    write_jsonl(tmp_path / "wiki.jsonl", ["a"])
    with pytest.raises(DataError, match=r"did you mean .*/wiki\.jsonl\?"):
        read(tmp_path / "wikki.jsonl")
