"""Tasks, the questions that flipped and sample answers, as headless Chromium shows them."""

from dataclasses import replace

import pytest

from heldout.trainer.report.compare_page import write_comparison
from heldout.trainer.validation.comparison import ComparedSet
from heldout.trainer.validation.documents import DocumentStore
from heldout.trainer.validation.statistics import NO_SCORES, differences
from tests.trainer.report.screen import cut_off, drawn, names, rows, words
from tests.trainer.report.synthetic import append, shifted, write_run
from tests.trainer.report.synthetic_tasks import add_tasks, flipping, scored_task
from tests.trainer.tracking.task_records import AWKWARD, NOTE, PROMPT, corpus_metric, sample, task

pytestmark = pytest.mark.slow


def empty_run(run_dir):
    return write_run(run_dir, {}, train_steps=10)


def texts(locator):
    return locator.locator("blockquote").all_text_contents()


def test_each_metric_has_its_own_axis_and_is_judged_in_its_own_direction(tmp_path, show):
    run_dir = write_run(tmp_path / "run", {"wiki": shifted({0: 0, 10: 0.5})}, train_steps=10)
    add_tasks(run_dir, {"quiz/acc": flipping(0, 20), "sums/acc": flipping(20, 0)})
    add_tasks(run_dir, {"toxic/rate": flipping(0, 20)}, higher_is_better=False)
    group = task("all", step=10, kind="group", average="macro", metric="acc")
    append(run_dir, [corpus_metric("wmt/bleu", 0.5, step=10), group])
    page = show(run_dir)
    assert page.inner_text("h1") == "1 set improved, 3 got worse, 1 without an interval"
    assert "corrected for 5 comparisons" in page.inner_text("#overview .correction")
    # 20 changes of 1 among 100: the interval is 0.2 ± 1.9842 × √(0.16 / 99) = 0.2 ± 0.0798.
    assert rows(page, "overview") == [
        "wiki +0.5000 +0.5000 to +0.5000 worse 3.000 → 3.500",
        "sums/acc −0.2000 −0.2798 to −0.1202 worse 0.500 → 0.300",
        "quiz/acc +0.2000 +0.1202 to +0.2798 better 0.500 → 0.700",
        "all group +0.2500 +0.1250 to +0.3750 better 0.375 → 0.625",
        "toxic/rate +0.2000 +0.1202 to +0.2798 worse 0.500 → 0.700",
        f"wmt/bleu {NOTE} +0.5000 – 0.125 → 0.625",
    ]
    lower, higher = "← better worse →", "← worse better →"
    assert words(page.locator("#overview .axis")) == [lower, higher, lower, higher]
    losses, accuracies = map(drawn, page.locator(".overlay").all())
    assert losses == [["wiki", [0, 10], [0, 0.5]]]
    assert accuracies == [["sums/acc", [0, 10], [0, -0.2]], ["quiz/acc", [0, 10], [0, 0.2]]]
    chart = page.locator("#sets [data-set='quiz/acc'] .chart")
    assert drawn(chart) == [["run", [0, 10], [0.5, 0.7]]]
    assert rows(page, "coverage")[2] == "quiz/acc 10 0.7000 0.0461 100 100 2 0.50"
    assert names(page, "documents") == ["wiki"]
    assert names(page, "questions") == ["sums/acc", "quiz/acc", "toxic/rate"]


def test_a_task_s_budget_lies_below_its_baseline(tmp_path, show):
    tasks = {"lost/acc": flipping(20, 0), "gained/acc": flipping(0, 20)}
    page = show(add_tasks(empty_run(tmp_path / "run"), tasks, max_regression=0.1))
    assert page.inner_text("h1").endswith("1 set over budget")
    assert words(page.locator("#overview td.budget")) == ["over 0.1", "within 0.1"]
    limit, zero = (page.locator(part).first.bounding_box()["x"] for part in (".limit", ".zero"))
    assert limit < zero
    assert drawn(page.locator("#budgets .chart").first)[1] == ["budget", [0, 10], [-0.1, -0.1]]
    assert drawn(page.locator("#sets .chart").first)[1] == ["budget", [0, 10], [0.4, 0.4]]


def test_the_questions_that_flipped_are_quoted_with_both_answers(tmp_path, show):
    tasks = {"quiz/acc": flipping(1, 120, 300), "open/f1": {0: [0.5, 1, 0], 10: [0.25, 0, 0]}}
    page = show(add_tasks(empty_run(tmp_path / "run"), tasks, question=AWKWARD + "{}"))
    quiz = page.locator("#questions [data-set='quiz/acc']")
    assert words(quiz.locator("h3, h4, summary")) == [
        "quiz/acc 121 of 300 changed",
        "Right to wrong 1 question",
        "Wrong to right 120 questions, of which 100 are listed",
        "97 more",
    ]
    lost, gained = quiz.locator(".worse article"), quiz.locator(".better article").first
    assert words(lost.locator("p, dt")) == [
        "quiz.jsonl:1",
        "Expected",
        "Baseline",
        "Latest",
        "from",
    ]
    assert texts(lost) == [f"{AWKWARD}0", "yes", "yes", "no", "I think no"]
    assert texts(gained) == [f"{AWKWARD}180", "yes", "no", "I think no", "yes"]
    assert words(page.locator("#questions [data-set='open/f1'] .worse :is(h4, p)")) == [
        "Worse 2 questions",
        "1 → 0 open.jsonl:2",
        "0.5 → 0.25 open.jsonl:1",
    ]


def test_a_renamed_task_is_paired_with_the_baseline_of_its_own_metric(tmp_path, show):
    run_dir = add_tasks(empty_run(tmp_path / "run"), {"q/acc": {0: [0, 0]}, "q/f1": {0: [1, 1]}})
    store = DocumentStore(run_dir)
    store.add("validation", 50, [replace(scored_task("q/f1", [0, 1]), name="renamed/f1")])
    append(run_dir, [task("renamed/f1", -0.5)])
    assert words(show(run_dir).locator("#questions h4")) == [
        "Right to wrong 1 question",
        "Wrong to right 0 questions",
    ]


def test_57_subtasks_show_both_ends_and_fit_a_phone(tmp_path, show, page):
    page.set_viewport_size({"width": 375, "height": 700})
    tasks = {f"mmlu/subject_{n}/acc": flipping(n, 28, 200) for n in range(57)}
    run_dir = add_tasks(empty_run(tmp_path / "run"), tasks, question="x" * 3000)
    append(run_dir, [sample(10, "y" * 300, baseline_text="z" * 300)])
    show(run_dir)
    ends = [f"mmlu/subject_{n}/acc" for n in [*range(56, 50, -1), *range(5, -1, -1)]]
    for section in ("overview", "sets", "coverage", "questions"):
        assert names(page, section) == ends
    assert cut_off(page) == []
    page.fill("#filter", "subject_30")
    assert names(page, "questions") == ["mmlu/subject_30/acc"]


def test_two_runs_are_compared_question_by_question(tmp_path, show):
    first = add_tasks(empty_run(tmp_path / "a"), {"quiz/acc": flipping(20, 0)})
    second = add_tasks(empty_run(tmp_path / "b"), {"quiz/acc": flipping(0, 0)})
    append(first, [corpus_metric("wmt/bleu", 1.0, value=20.0)])
    append(second, [corpus_metric("wmt/bleu", 3.0, value=22.0)])
    page = show(first, second)
    assert page.inner_text("h1") == "b is better on 1 set, a on none, 1 without an interval"
    assert rows(page, "comparison") == [
        "quiz/acc b +0.2000 +0.1202 to +0.2798 better 0.300 → 0.500",
        f"wmt/bleu b {NOTE} +2.0000 – 20.000 → 22.000",
    ]


def test_a_task_with_no_baseline_shows_its_value(tmp_path, show):
    page = show(add_tasks(empty_run(tmp_path / "run"), {"quiz/acc": {10: [0, 1] * 50}}))
    assert page.inner_text("h1") == "1 set scored"
    assert rows(page, "overview") == ["quiz/acc 0.5000 0.4003 to 0.5997"]
    assert "nats" not in page.inner_text("main") and page.locator("#questions").count() == 0


def test_each_round_s_answer_stands_beside_the_baseline_s_as_text(tmp_path, show):
    run_dir = empty_run(tmp_path / "run")
    answers = ["first", "first", "", "a\r\x00\u202e", AWKWARD]
    append(
        run_dir, [sample(step, text, baseline_text="first") for step, text in enumerate(answers)]
    )
    # A prompt was put before it, which has no baseline.
    append(
        run_dir, [sample(5, "new", prompt="Added"), sample(5, AWKWARD, 2, baseline_text="first")]
    )
    page = show(run_dir)
    kept, added = page.locator("#samples .card").all()
    assert texts(kept) == [PROMPT, "first", AWKWARD, r"a\r\x00\u202e", "", "first"]
    kept.locator("summary").click()
    assert words(kept.locator("h3, article p")) == [
        *("samples/2", "Baseline", "Steps 4 to 5", "Step 3", "Step 2"),
        "Steps 0 to 1 same as the baseline",
    ]
    baseline, latest = (kept.locator("article").nth(n).bounding_box() for n in (0, 1))
    assert baseline["x"] + baseline["width"] < latest["x"]
    assert words(added) == ["samples/1 Added Baseline It has no answer to this prompt. Step 5 new"]


def test_the_page_of_compare_has_each_metric_and_the_questions_that_differ(tmp_path, page):
    a, b = (scored_task("quiz/acc", values) for values in flipping(1, 21).values())
    shared = {"kind": "comparison", "higher_is_better": True, "documents": 100, "size": 100}
    ends = {"difference_stderr": 0.05, "difference_low": 0.1, "difference_high": 0.3}
    quiz = {"set": "quiz/acc", "unit": "acc", "metric": "acc", "a": 0.5, "b": 0.7} | ends
    bleu = {"set": "wmt/bleu", "unit": "bleu", "metric": "bleu", "a": 9.0, "b": 7.0, "note": NOTE}
    sets = [
        ComparedSet(
            shared | quiz | {"difference": 0.2, "verdict": "better"},
            differences(b.scores, a.scores),
            lambda number: ("quiz.jsonl", number + 1, f"<i>{number}"),
            (a, b),
        ),
        ComparedSet(
            shared | bleu | dict.fromkeys(ends) | {"difference": -2.0, "verdict": "unclear"},
            NO_SCORES,
            lambda number: (None, None, ""),
        ),
    ]
    write_comparison(tmp_path / "compare.html", ("base", "tuned"), sets)
    page.goto((tmp_path / "compare.html").as_uri())
    assert page.inner_text("h1") == "tuned is better on 1 set, base on none, 1 without an interval"
    assert words(page.locator(".axis"))[0] == "← A is better B is better →"
    assert rows(page, "comparison") == [
        "quiz/acc 100 questions +0.2000 +0.1000 to +0.3000 better 0.500 → 0.700",
        f"wmt/bleu 100 questions; {NOTE} −2.0000 – 9.000 → 7.000",
    ]
    assert words(page.locator("#questions .worse")) == [
        "Right in A, wrong in B 1 question quiz.jsonl:1 <i>0 "
        "Expected yes A yes B no from I think no"
    ]
    assert page.locator("#documents").count() == 0
