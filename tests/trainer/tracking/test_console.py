import logging
import math
import re

import pytest

from heldout.trainer.tracking.console import Console, show_warnings
from tests.trainer.tracking.records import train

pytestmark = pytest.mark.usefixtures("redirected")


def scored(name, delta=-0.25, margin=0.125, **fields):
    return {
        "kind": "validation",
        "step": 50,
        "set": name,
        "loss": 2.5,
        "perplexity": 12.182,
        "bits_per_byte": 0.875,
        "delta": delta,
        "delta_low": delta - margin,
        "delta_high": delta + margin,
        "documents": 1200,
        "tokens": 1_234_567,
    } | fields


@pytest.fixture
def terminal(redirected, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    return lambda: re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", capsys.readouterr().out)


def test_table_gives_each_set_s_change_and_verdict_in_order(capsys):
    group = scored("all", kind="group", average="macro", delta_low=None, delta_high=None)
    del group["bits_per_byte"]
    broken = scored("nan", math.nan, loss=math.nan, perplexity=math.inf)
    Console().round([scored("wiki"), scored("code", 0.5), scored("news", 0.1), broken, group])
    assert capsys.readouterr().out.splitlines() == [
        "Validation at step 50",
        "set            loss    ppl     bpb     change ± 95%  verdict   docs     tokens",
        "wiki         2.5000  12.18  0.8750  -0.2500 ±0.1250  better   1,200  1,234,567",
        "code         2.5000  12.18  0.8750  +0.5000 ±0.1250  worse    1,200  1,234,567",
        "news         2.5000  12.18  0.8750  +0.1000 ±0.1250  unclear  1,200  1,234,567",
        "nan             nan    inf  0.8750        +nan ±nan  unclear  1,200  1,234,567",
        "all (macro)  2.5000  12.18       -          -0.2500  unclear  1,200  1,234,567",
        "1 better, 1 worse, 3 unclear. Verdicts are corrected for 3 comparisons and for skew; "
        "each ± is a plain 95% interval.",
    ]


def test_a_verdict_is_corrected_for_the_other_sets_and_its_interval_is_not(capsys):
    slight = scored("slight", 0.16)  # 2.5 standard errors
    Console().round([slight])
    assert "+0.1600 ±0.1250  worse" in capsys.readouterr().out
    Console().round([slight, *(scored(f"level-{n}", 0.01) for n in range(19))])
    shown = capsys.readouterr().out
    assert "+0.1600 ±0.1250  unclear" in shown
    assert "20 unclear. Verdicts are corrected for 20 comparisons" in shown


def test_escape_characters_in_a_name_are_shown_as_text(capsys):
    Console().round([scored("a\x1b[2Jb")])
    assert "a\\x1b[2Jb" in capsys.readouterr().out


def test_a_log_file_keeps_a_long_name_whole_and_as_text(capsys):
    name = "[bold]:smile:[/oops]" + "x" * 200
    Console().round([scored(name)])
    row = capsys.readouterr().out.splitlines()[2]
    assert row.startswith(name) and row.endswith("1,234,567")


def test_a_narrow_terminal_folds_the_name_and_keeps_the_numbers(terminal):
    Console().round([scored("Q" * 50)])
    lines = terminal().splitlines()
    assert max(map(len, lines)) == 80 and "".join(lines).count("Q") == 50
    assert lines[2].endswith("2.5000  12.18  0.8750  -0.2500 ±0.1250  better   1,200  1,234,567")


def test_a_log_file_gets_plain_lines_and_few_about_scoring(capsys, monkeypatch):
    clock = [1000.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    console = Console()
    console.start_training(0, 10)
    console.train(train(1))
    for done in range(40):
        console.scoring("wiki", done, 40)
        clock[0] += 1
    console.train(train(2))
    console.close()
    assert capsys.readouterr().out.splitlines() == [
        "step 1/10  loss 3.8750  grad norm 1  lr 0.5  1,234 tokens/s",
        "scoring wiki  30/40 samples",
        "step 2/10  loss 3.7500  grad norm 1  lr 0.5  1,234 tokens/s  0:05:20 left",
    ]


def test_a_terminal_gets_bars_for_training_and_for_each_set(terminal):
    console = Console()
    console.start_training(0, 10)
    console.train(train(1))
    console.train(train(2))
    console.scoring("wiki", 1, 4)
    console.scoring("[/code]", 3, None)
    console.close()
    shown = terminal()
    assert re.search(r"step +[━╸╺]+ 2/10  loss 3.7500  1,234 tokens/s  0:00:\d\d left", shown)
    assert re.search(r"\[/code\] +[━╸╺]+ 3 samples", shown)


def test_warnings_follow_the_console(capsys):
    logger = logging.getLogger("heldout.data")
    for console in (Console(stderr=True), Console(enabled=False)):
        with show_warnings(console):
            logger.info("ready")
            logger.warning("skipped [%d]", 2)
    assert capsys.readouterr() == ("", "ready\nwarning: skipped [2]\n")


def test_a_disabled_console_shows_nothing(terminal):
    console = Console(enabled=False)
    console.start_training(0, 10)
    console.train(train(1))
    console.scoring("wiki", 1, 4)
    console.round([scored("wiki")])
    console.close()
    assert terminal() == ""


def test_step_zero_shows_a_change_only_from_an_earlier_baseline(capsys):
    Console().round([scored("code", 0.0, 0.0, step=0)])
    assert "change" not in capsys.readouterr().out
    Console().round([scored("code", 0.5, step=0)])
    assert "+0.5000 ±0.1250  worse" in capsys.readouterr().out


def test_table_gives_each_budget_and_says_which_are_passed(capsys):
    deltas = {"at": 0.25, "past": 0.5, "nan": math.nan}
    budgeted = [scored(name, delta, max_regression=0.25) for name, delta in deltas.items()]
    Console().round([*budgeted, scored("free")])
    header, *rows = capsys.readouterr().out.splitlines()[1:-1]
    at = header.index("budget")
    assert [row[at : at + 9].strip() for row in rows] == ["0.25", "0.25 over", "0.25 over", "-"]


def test_the_train_line_gives_each_auxiliary_loss_apart(capsys):
    Console().train(train(1) | {"aux": {"z_loss": 0.003125}})
    assert capsys.readouterr().out.startswith("step 1  loss 3.8750  z_loss 0.00313  grad norm 1")


def test_the_train_line_counts_skipped_updates_once_there_are_any(capsys):
    Console().train(train(1) | {"skipped": 0})
    Console().train(train(2) | {"skipped": 3, "loss": math.nan, "grad_norm": math.inf})
    assert capsys.readouterr().out.splitlines() == [
        "step 1  loss 3.8750  grad norm 1  lr 0.5  1,234 tokens/s",
        "step 2  loss nan  grad norm inf  lr 0.5  1,234 tokens/s  3 skipped",
    ]
