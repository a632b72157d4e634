"""Records a run's metrics, and shows them on the console and on dashboards.

`metrics.jsonl` in the run's folder is the source of truth. Each dashboard (TensorBoard, W&B,
MLflow, Comet) is a mirror of that file, kept up to date by a separate process. Read `journal.py`
first, then `log.py` and `mirror.py`.
"""
