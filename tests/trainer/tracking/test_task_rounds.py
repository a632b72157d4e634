"""A round's tasks and sample answers, on the console and in the journal."""

import math

import pytest

from heldout.trainer.state import TrainState
from heldout.trainer.tracking.console import Console
from heldout.trainer.tracking.journal import Journal
from heldout.trainer.tracking.measure import LOSS, Measure, regression, value_of, within_budget
from tests.trainer.tracking.task_records import NOTE, corpus_metric, sample, task
from tests.trainer.tracking.test_console import scored

pytestmark = pytest.mark.usefixtures("redirected")


@pytest.fixture
def shown(capsys):
    def shown(*records):
        Console().round(records)
        return [line.rstrip() for line in capsys.readouterr().out.splitlines()]

    return shown


def test_a_measure_is_read_from_a_record_and_says_which_way_is_worse():
    accuracy, loss = task("quiz/acc", -0.25), scored("wiki", -0.25)
    assert Measure.of(accuracy) == Measure.of(Measure.of_metric("acc", True).labels())
    assert Measure.of(loss) == LOSS and LOSS.labels() == {}
    assert (value_of(accuracy), regression(accuracy)) == (0.625, 0.25)
    assert (value_of(loss), regression(loss)) == (2.5, -0.25)


@pytest.mark.parametrize(
    ("delta", "higher_is_better", "within"),
    [
        (0.5, True, True),
        (-0.25, True, True),
        (-0.5, True, False),
        (0.5, False, False),
        (-0.5, False, True),
        (math.nan, True, False),
    ],
)
def test_a_budget_limits_only_the_worse_direction(delta, higher_is_better, within):
    record = task("t/m", delta, higher_is_better=higher_is_better, max_regression=0.25)
    assert within_budget(record) is within


def test_tasks_have_their_own_table_and_are_judged_in_their_own_direction(shown):
    assert shown(
        scored("wiki"),
        task("quiz/acc"),
        task("sums/f1", -0.25, max_regression=0.125, cut_documents=7),
        task("last/perplexity", higher_is_better=False),
        corpus_metric("wmt/bleu", 3.0),
        task("all", kind="group", average="macro", metric="acc"),
    ) == [
        "Validation at step 50",
        "set     loss    ppl     bpb     change ± 95%  verdict   docs     tokens",
        "wiki  2.5000  12.18  0.8750  -0.2500 ±0.1250  better   1,200  1,234,567",
        "task              value  stderr     change ± 95%  verdict  budget      questions  cut",
        "quiz/acc         0.6250  0.0125  +0.2500 ±0.1250  better   -               1,200    0",
        "sums/f1          0.6250  0.0125  -0.2500 ±0.1250  worse    0.125 over      1,200    7",
        "last/perplexity  0.6250  0.0125  +0.2500 ±0.1250  worse    -               1,200    0",
        "wmt/bleu         0.6250       -          +3.0000  -        -               1,200    0",
        "all (macro)      0.6250  0.0125  +0.2500 ±0.1250  better   -               1,200    0",
        f"wmt/bleu: {NOTE}",
        "3 better, 2 worse. Verdicts are corrected for 5 comparisons and for skew; "
        "each ± is a plain 95% interval.",
    ]


def subjects():
    records = [task(f"mmlu/s{n}/acc", (n - 28) / 1000, margin=0.1) for n in range(57)]
    records[20] |= {"max_regression": 0.001}
    records[30] = task("mmlu/s30/acc", 0.004, margin=0.001)
    return [*records, task("mmlu/acc", kind="group", average="micro"), task("quiz/acc")]


def test_of_57_subtasks_the_ends_the_verdicts_and_those_over_budget_are_shown(shown):
    _, _, *rows, note, summary = shown(*subjects())
    names = [f"mmlu/s{n}/acc" for n in (0, 1, 2, 20, 30, 55, 56)]
    assert [row.split()[0] for row in rows] == [*names, "mmlu/acc", "quiz/acc"]
    assert note.startswith("mmlu: 50 more (50 unclear)")
    assert summary.startswith("3 better, 56 unclear. Verdicts are corrected for 59 comparisons")


def test_every_subtask_is_shown_where_no_log_holds_them(capsys):
    Journal(Console(), run_log=None).write(subjects())
    assert capsys.readouterr().out.count("mmlu/s") == 57


def test_sample_answers_take_a_line_each_and_cannot_drive_the_terminal(shown):
    texts = [" a\n\x1b[2J[red]\u202e", "x" * 500, "", "d", "e", "f", "g"]
    lines = shown(*(sample(3, text, n, prompt="Hi\t") for n, text in enumerate(texts, 1)))
    assert lines[:4] == [
        "Validation at step 3",
        r'samples/1  "Hi\t" → " a\n\x1b[2J[red]\u202e"',
        r'samples/2  "Hi\t" → "' + "x" * 160 + '"…',
        r'samples/3  "Hi\t" → ""',
    ]
    assert lines[6:] == ["and 2 more prompts"]


def test_the_journal_keeps_the_latest_of_each_task_and_prompt():
    journal = Journal(Console(enabled=False), run_log=None)
    journal.write([task("quiz/acc", step=0), task("sums/f1", step=0), sample(0, "old")])
    journal.write([task("quiz/acc"), sample(50, "new")])
    assert journal.results == [task("quiz/acc"), task("sums/f1", step=0), sample(50, "new")]


def test_a_finished_run_gives_back_the_tasks_and_prompts_that_are_unchanged(caplog):
    kept = [task("quiz/acc"), sample(50, "kept")]
    now = {"quiz/acc": "abc", "samples/1": "abc", "sums/f1": "edited", "samples/2": "edited"}
    journal = Journal(Console(enabled=False), run_log=None)
    records = [sample(0, "old"), *kept, task("sums/f1"), sample(50, "stale", 2)]
    journal.show_recorded(records, TrainState(step=50, set_fingerprints=now))
    assert journal.results == kept
    assert "other contents of sums/f1, samples/2" in caplog.text
