from contextlib import redirect_stdout
from io import StringIO

import pytest
import torch.nn.functional as F

from tests.ranks import run_ranks
from tests.runs import changed, evaluate, save, train
from tests.trainer.command import heldout
from tests.trainer.model.folders import starting_from, write_model
from tests.trainer.model.test_transformers_model import NO_DROPOUT
from tests.trainer.saving.events import said
from tests.trainer.test_own_model import recipe, seeded_model, trainer

pytestmark = pytest.mark.slow

WARNING = "results will depend on the layout and the micro-batch"


@pytest.mark.parametrize(
    ("family", "options", "warnings"),
    [("gpt2", {}, 1), ("gpt2", NO_DROPOUT, 0), ("olmo2", {"attention_dropout": 0.1}, 1)],
)
def test_training_and_check_warn_of_dropout_once(tmp_path, capsys, family, options, warnings):
    write_model(folder := tmp_path / "model", family, **options)
    values = starting_from(folder, training={"train_iters": 2})
    assert heldout("check", save(values, tmp_path / "recipe.yaml")) == 0
    assert said(capsys).count(WARNING) == warnings
    train(values)
    assert said(capsys).count(WARNING) == warnings
    evaluate(values)
    assert WARNING not in said(capsys)


def _said_with_dropout_in_the_last_stage(values):
    model = seeded_model()
    last = model.body.blocks["1"]
    last.register_forward_hook(lambda block, inputs, x: F.dropout(x, 0.1, block.training))
    with redirect_stdout(StringIO()) as output:
        trainer(values, model).train()
    return output.getvalue()


def test_dropout_that_no_layer_declares_is_noticed_on_any_rank(tmp_path):
    values = changed(recipe(tmp_path), parallelism={"pp": 2})
    assert run_ranks(2, _said_with_dropout_in_the_last_stage, values)[0].count(WARNING) == 1
