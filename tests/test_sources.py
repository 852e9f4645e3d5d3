import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pyarrow.parquet
import pytest
import tiny
from hypothesis import example, given
from hypothesis import strategies as st

from mmretrieval import Skips, UserError, pack
from mmretrieval.data.sources import EmptySourceError, read_samples
from mmretrieval.data.tables import read_rows
from mmretrieval.data.text import decode, read_lines


def described(source, skips=None):
    return [
        (Path(sample.path).name, sample.captions, sample.label) for sample in read_samples(source, skips or Skips())
    ]


def test_a_folder_gives_captions_and_classes(photos):
    for name, folder in (("00", "cat"), ("01", "dog/2020")):
        (photos / "pets" / folder).mkdir(parents=True)
        shutil.move(photos / f"{name}.jpg", photos / "pets" / folder / f"{name}.v2.JPG")
    (photos / "pets/cat/00.v2.TXT").write_bytes("un café\r\n\r\nsecond\r\n".encode("utf-16"))
    assert described(photos / "pets") == [("00.v2.JPG", ("un café", "second"), "cat"), ("01.v2.JPG", (), "dog")]


def test_litter_and_link_loops_are_left_out(photos):
    (photos / "@eaDir").mkdir()
    for litter in ("._00.jpg", "@eaDir/00.jpg", "notes.doc"):
        shutil.copy(photos / "00.jpg", photos / litter)
    (photos / "loop").symlink_to(photos)
    (photos / "again").symlink_to(photos)
    assert len(described(photos)) == len(described(f"{photos}/**/*.jpg")) == 12


def test_a_folder_that_the_shell_has_expanded(photos):
    (photos / "00.txt").write_text("a caption")
    (photos / "Thumbs.db").write_text("litter")
    assert described(sorted(photos.iterdir())) == described(photos)


def test_a_pattern_takes_the_jpeg_of_a_raw_pair(photos):
    for name in ("00.NEF", "alone.NEF"):
        (photos / name).write_bytes(b"raw")
    assert [name for name, _, _ in described(f"{photos}/*") if name.endswith("NEF")] == ["alone.NEF"]


def test_patterns_and_literal_names(photos, tmp_path):
    odd = photos.rename(tmp_path / "a [1] {x,y} #?")
    (odd / "03.txt").write_text("a caption")
    assert len(described(odd)) == len(described(f"{odd}/*")) == 12
    names = [name for name, _, _ in described(f"{odd}/{{00..02}}.jpg::{odd}/1?.jpg::{odd}/00.jpg")]
    assert names == ["00.jpg", "01.jpg", "02.jpg", "10.jpg", "11.jpg"]
    with pytest.raises(UserError, match=r"12\.jpg does not exist"):
        described(f"{odd}/{{10..12}}.jpg")


@pytest.mark.parametrize(
    ("source", "cause"),
    [("{}/missing", "does not exist"), ("{}", "no pictures"), ("", "blank"), ("pipe:touch {}/ran", "not a local path")],
)
def test_sources_without_pictures_are_refused(source, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        described(source.format(tmp_path))
    assert not list(tmp_path.iterdir())


ROWS = [("00.jpg", "un café, noir", "007"), ("01.jpg", "two", "NA"), ("00.jpg", "again", "007")]
EXPECTED = [("00.jpg", ("un café, noir", "again"), "007"), ("01.jpg", ("two",), "NA")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252", "gb18030"])
@pytest.mark.parametrize(
    ("above", "header", "separator"),
    [
        ("", "filepath,title,label", ","),
        ("Export, June\r\n\r\n", " Image ;CAPTION;Class", ";"),
        ("Photo,,\r\nFile,export.xlsx,\r\n,,\r\n", "image, caption, label", ", "),
        ("", "File Name\ttext\tcategory\t", "\t"),
    ],
)
def test_tables_as_people_save_them(above, header, separator, encoding, photos, monkeypatch):
    monkeypatch.setenv("MMRETRIEVAL_ENCODING", "" if encoding.startswith("utf") else encoding)
    body = "".join(separator.join([f"photos\\{name}", f'"{text}"', label]) + "\r\n\r\n" for name, text, label in ROWS)
    table = photos.parent / "table.CSV"
    table.write_bytes(f"{above}{header}\r\n{body}{separator * 2}\r\n".encode(encoding))
    assert described(table) == EXPECTED


@given(text=st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Cf"])), other=st.sampled_from(["", "gbk"]))
@example(text="Vaë Gôfé-Suçsörö", other="gbk")
@example(text="a.jpg,€5", other="windows-1252")
def test_utf8_is_never_taken_for_another_encoding(text, other):
    with mock.patch.dict(os.environ, MMRETRIEVAL_ENCODING=other):
        assert decode(text.encode()) == text


@pytest.mark.parametrize(
    ("label", "encoding"),
    [
        ("café", "windows-1252"),
        ("苹果", "gb18030"),
        ("kuş", "windows-1254"),
        ("кот", "koi8-r"),
        ("りんご", "shift_jis"),
    ],
)
def test_another_encoding_is_read_only_once_it_is_named(label, encoding, tmp_path, monkeypatch):
    (tmp_path / "labels.txt").write_bytes(f"dog\r\n{label}".encode(encoding))
    with pytest.raises(UserError, match=r"labels\.txt: line 2 is not UTF-8 text; .* MMRETRIEVAL_ENCODING"):
        read_lines(tmp_path / "labels.txt")
    monkeypatch.setenv("MMRETRIEVAL_ENCODING", encoding)
    assert read_lines(tmp_path / "labels.txt") == ["dog", label]


def test_mixed_encodings_are_refused_at_their_line():
    with pytest.raises(ValueError, match="line 3 is not UTF-8"):
        decode("café\ncrème\n".encode("utf-8-sig") + "Käse\n".encode("cp1252"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.txt", "007 \r\rNA\0\r\n\ufeffcafe\u0301,\xa0noir\nname"),
        ("l.csv", '007\nNA\n"café, noir"\nname\n'),
        ("l.CSV", "My labels;\r\n;\r\nClass Name;\r\n007;\r\nNA;\r\ncafé, noir;\r\nname;\r\n"),
        ("l.csv", "sep=;\n# Exported\nlabel\n007\nNA\ncafé, noir\nname\n"),
        ("l.tsv", "id\tLabel\n0\t007\n1\tNA\n2\tcafé, noir\n3\tname\n"),
        ("l.json", '[\n "007",\n "NA",\n "caf\\u00e9, noir",\n "name"\n]'),
    ],
)
def test_label_lists_as_people_save_them(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_lines(tmp_path / name) == ["007", "NA", "café, noir", "name"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [("l.csv", "0;cat\n1;dog", "several columns"), ("l.json", '{"0": "cat"}', "list of strings"), ("l", " ", "empty")],
)
def test_ambiguous_label_lists_name_the_cause(name, text, cause, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        read_lines(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "Good\n\nQUERY ;Query Image;Good;bad;My Note\n007;; NA;1e3\n"),
        ("t.jsonl", '{"Query": "007", "query-image": "", "GOOD": "NA", "bad": "1e3", "My Note": ""}'),
    ],
)
def test_any_table_is_read_by_the_columns_that_its_caller_expects(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert read_rows(tmp_path / name, ("query", "query_image", "good", "bad")) == [
        {"query": "007", "query_image": "", "good": "NA", "bad": "1e3", "My Note": ""}
    ]


def test_a_row_is_not_taken_for_the_header(photos):
    (photos / "t.csv").write_text("path,kind,shows\n00.jpg,photo,text\n01.jpg,image,title\n")
    assert len(described(photos / "t.csv")) == 2


def test_identities_arrive_as_written_even_after_packing(photos, tmp_path):
    (photos / "t.csv").write_text("Image,Label,Person ID,class_name\n00.jpg,1,007,fruit\n01.jpg,2,NA,fruit\n")
    pack(photos / "t.csv", tmp_path / "out")
    for source in (photos / "t.csv", tmp_path / "out"):
        first, second = sorted(read_samples(source, Skips()), key=lambda sample: sample.key)
        assert (first.label, first.metadata) == ("1", {"Person ID": "007", "class_name": "fruit"})
        assert [second.value(name) for name in ("person_id", "Person ID", "LABEL", "age")] == ["NA", "NA", "2", ""]


@pytest.mark.parametrize(("on_disk", "in_table"), [("caf\xe9", "cafe\u0301"), ("cafe\u0301", "caf\xe9")])
def test_accents_match_however_they_are_spelled(on_disk, in_table, photos):
    (photos / "00.jpg").rename(photos / f"{on_disk}.jpg")
    (photos / "t.csv").write_text(f"image,label\n{in_table}.jpg,{in_table}\n", "utf-8")
    (sample,) = read_samples(photos / "t.csv", Skips())
    assert (Path(sample.path).exists(), sample.label) == (True, "caf\xe9")


def test_labels_that_pandas_made_floats(photos):
    (photos / "rows.jsonl").write_text('{"image": "00.jpg", "label": 3.0}\n{"image": "01.jpg", "label": NaN}')
    assert [label for _, _, label in described(photos / "rows.jsonl")] == ["3", None]


def test_json_lines_and_parquet(photos):
    rows = [{"image": name, "caption": text, "label": label, "shop": 3} for name, text, label in ROWS]
    (photos / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), photos / "rows.parquet")
    assert described(photos / "rows.jsonl") == described(photos / "rows.parquet") == EXPECTED
    assert read_samples(photos / "rows.parquet", Skips())[0].metadata == {"shop": 3}


def test_coco_captions_as_a_file_or_in_their_folder(photos):
    images = [{"id": 7, "file_name": "03.jpg"}]
    annotations = [{"image_id": "7", "caption": text} for text in ("one\n", "two")]
    (photos.parent / "captions.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    assert described(photos.parent / "captions.json") == [("03.jpg", ("one", "two"), None)]
    assert described(photos.parent)[2:4] == [("02.jpg", (), None), ("03.jpg", ("one", "two"), None)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n00.jpg,x\n", "no header names"),
        ("image,caption\n00.jpg,red, round\n", "line 2 has more cells"),
        ('image,caption\n00.jpg,"open\n01.jpg,swallowed\n', "quotes"),
        ("image,caption\nelsewhere.jpg,x\n", "Cannot find the pictures"),
    ],
)
def test_ambiguous_tables_name_the_cause(text, cause, photos):
    (photos / "table.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        described(photos / "table.csv")


@pytest.mark.parametrize(("name", "fix"), [("t.XLSX", "save it as CSV"), ("t.csv.gz", "unpack"), ("t.zip", "unpack")])
def test_files_that_must_be_converted_say_so(name, fix, tmp_path):
    (tmp_path / name).write_bytes(b"PK\3\4")
    with pytest.raises(UserError, match=fix):
        described(tmp_path / name)


def test_an_archive_among_photos_is_named_and_not_read(photos):
    tiny.write_colour_shard(photos / "backup.tar", 2)
    skips = Skips()
    assert len(described(photos, skips)) == 12
    assert list(skips.reasons) == [os.fspath(photos / "backup.tar")]


def test_a_folders_tables_add_to_its_caption_files(photos):
    (photos / "00.txt").write_text("from the file")
    (photos / "01.jpg").rename(photos / "cafe\u0301.jpg")
    (photos / "lone.JXL").write_bytes(b"raw")
    (photos / "captions.csv").write_text("image,caption\n00.jpg,from the table\ncaf\xe9.jpg,x\ngone.jpg,y\n", "utf-8")
    (photos / "metadata.csv").write_text("file_name,licence\n00.jpg,CC0\n")
    skips = Skips()
    first, *_, last = read_samples(photos, skips)
    assert (first.captions, first.metadata, last.captions) == (
        ("from the file", "from the table"),
        {"licence": "CC0"},
        ("x",),
    )
    assert sorted(map(os.path.basename, skips.reasons)) == ["gone.jpg", "lone.JXL"]


def test_a_table_never_borrows_a_sibling_folders_pictures(photos):
    for place in ("train", "annotations"):
        (photos.parent / place).mkdir()
        (photos.parent / place / "list.csv").write_text("image\n00.jpg\n")
    with pytest.raises(UserError, match="Cannot find"):
        described(photos.parent / "train/list.csv")
    assert len(described(photos.parent / "annotations/list.csv")) == 1


def test_quotes_in_an_unquoted_tsv_swallow_no_rows(photos):
    (photos / "rows.tsv").write_text('image\tcaption\n00.jpg\t"Sunset\n01.jpg\ta dog\n02.jpg\ta pizza of 12"\n')
    assert [captions for _, captions, _ in described(photos / "rows.tsv")] == [
        ('"Sunset',),
        ("a dog",),
        ('a pizza of 12"',),
    ]


def test_a_link_does_not_rename_a_class(photos):
    for name in ("best", "dog"):
        (photos / name).mkdir()
    (photos / "00.jpg").rename(photos / "dog/00.jpg")
    (photos / "best/dogs").symlink_to(photos / "dog")
    assert described(photos)[-1] == ("00.jpg", (), "dog")


def test_a_table_pasted_with_its_markdown_fence(photos):
    (photos / "list.csv").write_text("```csv\nimage,caption\n00.jpg,a cat\n```\n")
    assert described(photos / "list.csv") == [("00.jpg", ("a cat",), None)]


def test_coco_without_captions_names_the_missing_key(tmp_path):
    (tmp_path / "instances.json").write_text(json.dumps({"images": [], "annotations": [{"image_id": 1}]}))
    with pytest.raises(UserError, match="the key 'caption'"):
        described(tmp_path / "instances.json")


def test_an_unplugged_windows_drive_is_an_empty_source():
    with mock.patch("os.path.lexists", return_value=False), pytest.raises(EmptySourceError, match="drive"):
        described("photos")
