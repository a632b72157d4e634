import pytest

from heldout.trainer.engine.config import OptimizerConfig
from heldout.trainer.training.schedule import learning_rate


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"schedule": "constant", "warmup_iters": 2}, [0.5, 1, 1, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "linear", "warmup_iters": 2, "min_lr": 0.2}, [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ({"schedule": "cosine"}, [1, 0.75, 0.25]),
        ({"schedule": "wsd", "warmup_iters": 1, "decay_iters": 4}, [1, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "wsd"}, [1] * 9 + [0.5]),
        ({"schedule": "cosine", "warmup_iters": 4}, [0.25, 0.5]),
    ],
)
def test_rate_of_each_update(options, rates):
    config, steps = OptimizerConfig(lr=1, **options), len(rates)
    assert [learning_rate(config, n + 1, steps) for n in range(steps)] == pytest.approx(rates)
