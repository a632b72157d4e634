import pytest

from heldout.data.errors import DataError
from tests.data.helpers import corpus_of, read, texts_of

TEXTS = ["# A heading", "text", "a, b\n# c"]
TABLES = {
    "commas.csv": 'id,text\n1,# A heading\n2,text\n3,"a, b\n# c"\n',
    "semicolons.csv": 'text;id;kind\n# A heading;1;x\ntext;2;y\n"a, b\n# c";3;z\n',
    "tabs.tsv": 'id\ttext\n1\t# A heading\n2\ttext\n3\t"a, b\n# c"\n',
}
PREAMBLES = [
    "Customer reviews\n",
    "Customer reviews,,\n,,\n",
    '"Reviews, by region"\nDraft\n\n',
    "Reviews, by region\n",
    'Reviews of 12" records\n',
    '"A title on\ntwo lines"\n',
    "Exported,2024-03-01\n",
    "Source,Web,Public\nOwner,Ann,Sales\n\n",
    "# written by export.py\n#\n",
    '# "unclosed, and; with | every\tdelimiter\n',
    "# columns: id,text\n# more\n",
    "# licence\n" * 500,
    "Reviews\n# version 2\n",
]


def table(tmp_path, content, name="a.csv", **options):
    (tmp_path / name).write_text(content)
    return read(tmp_path / name, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("preamble", PREAMBLES, ids=lambda preamble: preamble[:25])
def test_a_table_below_a_title_or_comments_equals_the_clean_file(tmp_path, name, preamble):
    corpus = table(tmp_path, preamble + TABLES[name], name)
    assert texts_of(corpus) == TEXTS
    assert corpus.fingerprint == corpus_of(tmp_path, TEXTS).fingerprint
    assert corpus.origins([0])[1] == [preamble.count("\n") + 2]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("Reviews\ntext\na\n#b\n", ["a", "#b"]),
        ("Text,,\nid,text,kind\n1,a,x\n", ["a"]),
        ("Reviews\ntext,2023,2024\na,1,2\n", ["a"]),
        ("# by hand\nsep=:\nid:text\n1:a,b\n", ["a,b"]),
        ("#,text\na,text\nb,c\n", ["text", "c"]),
        ("# id,text\n1,text\n2,c\n", ["text", "c"]),
        ('text\n"# a\nb, text\n"\n', ["# a\nb, text\n"]),
        ('id,"a wrapped\nname",text\n1,x,a\n', ["a"]),
        ('Reviews\nid;"a wrapped\nname";text\n1;x;a\n', ["a"]),
        ("text\na|text\nsep=;\n", ["a|text", "sep=;"]),
    ],
)
def test_the_header_is_told_from_titles_and_rows_that_resemble_it(tmp_path, content, texts):
    assert texts_of(table(tmp_path, content)) == texts


def test_a_named_column_and_delimiter_are_found_below_a_title(tmp_path):
    corpus = table(tmp_path, "Reviews\nid:body\n1:a\n", text_field="body", delimiter=":")
    assert texts_of(corpus) == ["a"]


@pytest.mark.parametrize(
    "content",
    [
        "body,kind\nhello,image\nworld,text\nagain,image\n",
        "body,kind\n\nworld,text\n\nagain,image\n",
        "body,kind,note\nworld,text,\nagain,image,\n",
        "body;id\nhello, text\n",
        'body,id\n"one\ntext\nthree",1\n',
        "body\none\ntwo\nthree\ntext\nfive\n",
    ],
)
def test_a_row_that_holds_the_word_text_is_not_taken_for_the_header(tmp_path, content):
    with pytest.raises(DataError, match=r':1: no column "text" \(found: "body"'):
        table(tmp_path, content)


@pytest.mark.parametrize("content", ["", "\n,,\n", "Reviews\ntext\n"])
def test_a_table_with_no_rows_is_refused(tmp_path, content):
    with pytest.raises(DataError, match="no documents"):
        table(tmp_path, content)


def test_a_markdown_fence_is_no_title(tmp_path):
    with pytest.raises(DataError, match=r':1: no column "text" \(found: "```csv"\)'):
        table(tmp_path, "```csv\ntext\na\n```\n")


def test_a_missing_column_is_reported_at_the_header_below_the_title(tmp_path):
    with pytest.raises(DataError, match=r':3: no column "text" \(found: "id", "body"\)'):
        table(tmp_path, "# note\nReviews\nid,body\n1,a\n2,b\n")
