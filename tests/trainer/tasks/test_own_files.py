"""A user's file of questions: what is read from it, and the mistakes in it that are caught."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

from heldout.data.reading.revisions import Revisions
from tests.trainer.tasks.harness import write_jsonl
from tests.trainer.tasks.opened import QUIZ, SUMS, bytes_with, expected, opened, pairs, refusal

pytestmark = pytest.mark.slow

RECORDS = [
    {"q": "Sky?", "options": ["blue", "it's red"], "label": 0},
    {"q": "Grass, né?", "options": ["pink", "green"], "label": 1},
]
PAIRS = [
    ("Q: Sky?\nA:", " blue"),
    ("Q: Sky?\nA:", " it's red"),
    ("Q: Grass, né?\nA:", " pink"),
    ("Q: Grass, né?\nA:", " green"),
]
BY_TEXT = "(options | map('string') | list).index(label | string)"
BY_NAME = {"doc_to_text": "q", "doc_to_choice": "options", "doc_to_target": "label"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def file(*records):
    return write_jsonl("q.jsonl", records)


def second(**changes):
    """A file whose second question has these changes. A field set to `...` is left out."""
    return file(RECORDS[0], {k: v for k, v in (RECORDS[1] | changes).items() if v is not ...})


def as_json_cells():
    return pd.DataFrame([record | {"options": json.dumps(record["options"])} for record in RECORDS])


WRITERS = {
    "q.jsonl": (lambda p: Path(p).write_text("\n\n".join(map(json.dumps, RECORDS))), [1, 3]),
    "q.json.gz": (
        lambda p: Path(p).write_bytes(gzip.compress(json.dumps(RECORDS, indent=1).encode())),
        [2, 10],
    ),
    "q.parquet": (lambda p: pd.DataFrame(RECORDS).to_parquet(p), [1, 2]),
    "pandas.csv": (lambda p: pd.DataFrame(RECORDS).to_csv(p), [2, 3]),
    "excel.csv": (lambda p: as_json_cells().to_csv(p, sep=";", encoding="utf-8-sig"), [2, 3]),
    "upper.tsv": (lambda p: as_json_cells().rename(columns=str.upper).to_csv(p, sep="\t"), [2, 3]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_questions_with_their_lines(name):
    write, lines = WRITERS[name]
    write(name)
    task = opened(path=name, **QUIZ)
    assert pairs(task) == PAIRS
    assert [(q.excerpt, q.expected, q.file, q.line) for q in task.metrics[0].questions] == [
        ("Q: Sky?\nA:", "blue", name, lines[0]),
        ("Q: Grass, né?\nA:", "green", name, lines[1]),
    ]
    assert expected(opened(path=name, **BY_NAME)) == ["blue", "green"]


def test_the_reading_keys_reach_the_reader():
    Path("q.dat").write_text('q:a\n"1+1:2\n:\n')
    task = opened(path="q.dat", format="csv", delimiter=":", quoted=False, **SUMS)
    assert [(q.excerpt, q.expected) for q in task.metrics[0].questions] == [('"1+1 =', "2")]
    Path("t.txt").write_text("ab\ncd\n--\nef\n")
    keys = {"path": "t.txt", "output_type": "loglikelihood_rolling", "doc_to_target": "text"}
    assert [text for _, text in pairs(opened(**keys, separator="--"))] == ["ab\ncd", "ef"]
    assert [text for _, text in pairs(opened(**keys, documents="line"))] == ["ab", "cd", "--", "ef"]


def test_a_file_on_the_hub_is_read_at_the_commit_that_the_run_began_with(hub):
    def push(records):
        return hub.push("datasets/org/quiz", {"q.jsonl": "\n".join(map(json.dumps, records))})

    commit, revisions = push(RECORDS), Revisions()
    keys = {"path": "hf://datasets/org/quiz/q.jsonl", "revisions": revisions, **QUIZ}
    assert pairs(opened(**keys)) == PAIRS
    push(RECORDS[:1])
    assert pairs(opened(**keys)) == PAIRS
    assert list(revisions.commits.values()) == [commit]


@pytest.mark.parametrize("target", ["a", "{{a}}"])
def test_values_are_neither_changed_nor_refused_for_their_types(target):
    answers = [7, "007", "2024-01-02", 1.5, "NA", "[1, 2]", True]
    path = file(*({"q": answer, "a": answer} for answer in answers))
    task = opened(path=path, **SUMS | {"doc_to_target": target}, num_fewshot=1)
    texts = ["7", "007", "2024-01-02", "1.5", "NA", "[1, 2]", "True"]
    assert expected(task) == texts
    assert [q.excerpt for q in task.metrics[0].questions] == [f"{text} =" for text in texts]


def test_a_table_keeps_its_cells_and_a_column_of_whole_numbers_can_be_computed_with():
    Path("q.csv").write_text("q,x,y,label\n007,1,NA,1\n1984,2,1.50,2\n")
    keys = {"doc_to_text": "q", "doc_to_choice": "{{[x, y]}}", "doc_to_target": "{{label - 1}}"}
    task = opened(path="q.csv", **keys)
    assert pairs(task) == [("007", " 1"), ("007", " NA"), ("1984", " 2"), ("1984", " 1.50")]
    assert expected(task) == ["1", "1.50"]


def test_a_question_that_is_all_digits_is_still_text():
    path = file(RECORDS[0] | {"q": "1"}, RECORDS[1])
    assert pairs(opened(path=path, **QUIZ | {"doc_to_text": "{{q}}"}))[0] == ("1", " blue")


def test_a_field_that_only_some_questions_have_can_be_tested_for():
    path = file(RECORDS[0] | {"more": {}}, RECORDS[1] | {"hint": "a", "more": {"hint": "b"}})
    text = "{% if hint %}{{hint}}{% endif %}{% if more.hint %}{{more.hint}}{% endif %}?"
    assert pairs(opened(path=path, **QUIZ | {"doc_to_text": text}))[::2] == [
        ("?", " blue"),
        ("ab?", " pink"),
    ]


@pytest.mark.parametrize("label", ["1", "1.0", 1.0, True, "green"])
def test_a_label_may_be_an_index_of_any_type_or_the_text(label):
    assert expected(opened(path=second(label=label), **BY_NAME)) == ["blue", "green"]


@pytest.mark.parametrize("label", ["2", 2])
@pytest.mark.parametrize("keys", [QUIZ, BY_NAME])
def test_among_answers_that_are_texts_a_number_is_one_too(keys, label):
    path = file(RECORDS[0] | {"label": "blue"}, {"q": "?", "options": [2, 4, 6], "label": label})
    assert expected(opened(path=path, **keys)) == ["blue", "2"]


def test_numbers_that_could_be_indices_or_texts_must_be_told_apart():
    path = file(
        {"q": "a", "options": [1, 2, 3], "label": 1}, {"q": "b", "options": [2, 5, 6], "label": 2}
    )
    said = refusal(path=path, **QUIZ)
    assert 'every "label" is both an index and the text' in said and "{{label | int}}" in said
    for target, answers in (("label | int", ["2", "6"]), (BY_TEXT, ["1", "2"])):
        assert (
            expected(opened(path=path, **QUIZ | {"doc_to_target": f"{{{{{target}}}}}"})) == answers
        )


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"label": 2}, 'count from 1, write "{{label - 1}}"'),
        ({"label": -1}, "names none of the 2 choices"),
        ({"label": "B"}, "{{'AB'.index(label)}}"),
        ({"label": "Green"}, "gives 'Green', which names none of the 2 choices ['pink', 'green']"),
        ({"label": 40, "options": ["30", "40"]}, "a number is read as an index"),
        ({"label": [0, 5]}, "gives 5, which names none"),
        ({"label": []}, "gives an empty list"),
        ({"label": None}, 'doc_to_target uses the field "label", which is missing or null'),
        ({"q": ...}, 'doc_to_text uses the field "q", which is missing or null'),
        ({"q": "\ud83d"}, "half of a character"),
        ({"options": "pink|green"}, "options.split('|')"),
        ({"options": "['pink' 'green' 'red']"}, "doc_to_choice"),
        ({"options": ["pink", " "]}, "choice 2 is empty"),
        ({"options": ["pink", None]}, "choice 2 is empty"),
        ({"options": [True, False]}, "choice 1 is bool"),
        ({"options": []}, "needs two choices"),
        ({"options": ["pink", "g" * 600]}, "has 601 tokens"),
    ],
)
@pytest.mark.parametrize("keys", [QUIZ, BY_NAME])
def test_a_bad_question_is_refused_with_its_line(keys, changes, said):
    message = refusal(path=second(**changes), **keys)
    assert "q.jsonl:2: " in message and said in message


def test_a_bad_question_past_the_limit_is_refused_since_it_may_be_an_example():
    assert "q.jsonl:2: " in refusal(path=second(label=2), **QUIZ, limit=1)


def test_a_token_that_the_model_lacks_is_refused_with_its_line():
    said = refusal(bytes_with(vocab_size=257), path=second(q="<|eos|>"), **QUIZ)
    assert "q.jsonl:2: the token '<|eos|>' has the id 257" in said


@pytest.mark.parametrize("text", ["qq", "{{qq}}"])
def test_a_misspelt_field_is_not_taken_for_the_question(text):
    said = refusal(path=file(*RECORDS), **QUIZ | {"doc_to_text": text})
    assert said.endswith('field "qq", but the fields are "q", "options", "label"; did you mean q?')


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("q.jsonl", "\n", "q.jsonl holds no questions"),
        ("q.csv", "q,options,label\n", "q.csv holds no questions"),
        ("q.csv", "a,b\n1,2\n", 'q.csv:1: no column "q" (found: "a", "b"); name the column'),
        ("q.jsonl", '{"q": 1}\n{"q"\n', "q.jsonl:2: not valid JSON"),
        ("q.jsonl", '{"q": 1}\n"text"\n', "q.jsonl:2: expected an object"),
        ("q.csv", "q,options,label\n,,7\n", 'q.csv:2: doc_to_text uses the column "q", which is'),
        ("q.bin", "ab", "holds tokens"),
    ],
)
def test_a_file_that_holds_no_questions_is_refused(name, content, said):
    Path(name).write_text(content)
    message = refusal(path=name, **QUIZ)
    assert said in message and "text_field" not in message


def test_examples_are_other_questions_of_the_file_or_the_given_samples():
    path = file(*RECORDS)
    assert pairs(opened(path=path, **QUIZ, num_fewshot=1))[0][0] == (
        "Q: Grass, né?\nA: green\n\nQ: Sky?\nA:"
    )
    assert "only enough documents for 1" in refusal(path=path, **QUIZ, num_fewshot=2)
    examples = {"samples": [{"q": "Ice?", "options": ["hot", "cold"], "label": 1}]}
    task = opened(path=path, **QUIZ, num_fewshot=1, fewshot_config=examples)
    assert pairs(task)[0][0] == "Q: Ice?\nA: cold\n\nQ: Sky?\nA:"


def test_an_example_may_have_a_worked_answer_and_fields_of_its_own():
    examples = {"samples": [{"q": "2+3", "steps": "2, 3, so 5"}], "doc_to_target": "{{steps}}"}
    task = opened(path=file({"q": "1+1", "a": 2}), **SUMS, num_fewshot=1, fewshot_config=examples)
    assert bytes(task.prompts[0].tokens.tolist()) == b"2+3 = 2, 3, so 5\n\n1+1 ="


SHEET = "Question Text,Option A,Option-B,C,N,Letter\nUp?,sky,sea,mud,1,A\nWet?,sun,sea,ash,2,b\n"


def test_a_template_names_a_column_with_underscores_for_its_spaces(tmp_path, caplog):
    (path := tmp_path / "sheet.csv").write_text(SHEET)
    keys = {"doc_to_text": "{{Question_Text}}", "doc_to_choice": "{{[Option_A, option_b]}}"}
    task = opened(path=path, **keys, doc_to_target="{{N - 1}}")
    assert pairs(task) == [("Up?", " sky"), ("Up?", " sea"), ("Wet?", " sun"), ("Wet?", " sea")]
    assert expected(task) == ["sky", "sea"]
    assert not caplog.text
    assert "where Letter is 'b'" in refusal(
        path=path, **keys, doc_to_target="{{'AB'.index(Letter)}}"
    )


@pytest.mark.parametrize(
    ("choices", "target", "warning"),
    [
        ("{{[Option_A, Option_B, C]}}", "N", 'write doc_to_target: "{{N - 1}}"'),
        (["Option A", "C"], "{{N - 1}}", 'write doc_to_choice: "{{[Option_A, C]}}"'),
    ],
)
def test_a_likely_slip_in_a_sheets_keys_is_warned_of(tmp_path, caplog, choices, target, warning):
    (path := tmp_path / "sheet.csv").write_text(SHEET)
    opened(path=path, doc_to_text="Question Text", doc_to_choice=choices, doc_to_target=target)
    (record,) = caplog.records
    assert warning in record.message
