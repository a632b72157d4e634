"""Lets a run go on as it began, whatever a later version of heldout would do differently.

A checkpoint records the run's behaviour as a number, the commits of what it read from the Hub, and
whether it is compiled. Every difference between behaviours is decided here.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice, permutations
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from ...checkpointing.checkpoint import Checkpoint
from ...data.config import Source
from ...data.errors import DataError
from ...data.reading.revisions import Revisions
from ...data.rows import buckets
from ...data.rows.batch import KEYS, Batch
from ...data.rows.blend import TrainingRows
from ...data.rows.segments import shares_of
from ...data.tokens.corpus import Corpus
from ...data.tokens.released import ReaderOfText, open_as_released
from ...data.tokens.sources import open_corpus
from ...data.tokens.tokenizer import Tokenizer
from ..errors import RunError
from ..model.generation import after_training, of_pretrained
from ..model.hf.configs import USES_TRANSFORMERS
from ..model.hf.kind import ModelRules
from ..model.hf.longrope import original_context
from ..model.pretrained import read_config, text_part
from ..model.saved import MODEL_FOLDER, Generation, is_own_module
from ..model.spec import ModelSpec, saved_tokenizer
from ..recipe.yaml_text import read_recipe
from ..saving.saver import read_run
from ..state import TrainedSource, TrainState

# 1 recorded no number. 2 reads conversations whole, and chooses LongRoPE's factors for each window.
# 3 packs any transformers model that the probe allows, trains its routers' balancing loss,
# and reads images and a loader's further tensors. 4 shuffles a large source in buckets, and puts
# its fingerprint together from its files'.
BEHAVIOUR = 4
_PACKED_BEFORE_3 = {
    *("gemma", "gemma2", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "qwen2", "qwen3")
}
_GOES_ON = "This run began under an earlier heldout, and goes on as it began."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Precedent:
    """What a run's first start settled. The defaults are those of a new run."""

    behaviour: int = BEHAVIOUR
    revisions: Revisions = field(default_factory=Revisions)
    packs_sets: bool | None = None  # whether validation rows hold several windows
    # What `compile: auto` came to on each kind of device that has trained the run. None if the run
    # began before a CPU could choose.
    compiles: Mapping[str, bool] | None = field(default_factory=dict)
    _differences: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Precedent":
        run = read_run(checkpoint)
        if (behaviour := run.get("behaviour", 1)) > BEHAVIOUR:
            raise RunError(f"{checkpoint.path} was written by a later heldout; upgrade heldout")
        revisions = Revisions(run.get("revisions"))
        return cls(behaviour, revisions, run.get("packs_sets"), run.get("compiles"))

    def record(self) -> dict[str, Any]:
        """Returns the values for a checkpoint's run.json."""
        return {
            "behaviour": self.behaviour,
            "revisions": self.revisions.commits,
            "packs_sets": self.packs_sets,
            "compiles": self.compiles,
        }

    @property
    def predates_choice_of_compiling(self) -> bool:
        return self.compiles is None

    def compiles_on(self, kind: str) -> bool | None:
        """Returns the run's choice for this kind of device, or None if it has yet to make one."""
        return False if self.compiles is None else self.compiles.get(kind)

    def with_compiling(self, kind: str, choice: bool) -> "Precedent":
        return replace(self, compiles={**(self.compiles or {}), kind: choice})

    @property
    def model_rules(self) -> ModelRules:
        if self.behaviour >= 3:
            return ModelRules()
        return ModelRules(self.behaviour >= 2, False, _PACKED_BEFORE_3)

    def settled_for(self, model: ModelSpec) -> "Precedent":
        """Fixes the validation rows for good, as another transformers may pass another probe."""
        packs, config = model.isolates_documents, model.config
        if self.behaviour < 3 and config.get(USES_TRANSFORMERS):
            packs = self.model_rules.packs(config)
        return replace(self, packs_sets=packs) if self.packs_sets is None else self

    def open_corpus(self, source: Source, tokenizer: Tokenizer, **options: Any) -> Corpus:
        source = self.revisions.source(source)
        difference = None
        if self.behaviour >= 3 or (self.behaviour == 2 and not tokenizer.image_processor):
            corpus = open_corpus(source, tokenizer, **options)
        else:
            reader = ReaderOfText if self.behaviour == 2 else None
            corpus, difference = open_as_released(source, tokenizer, reader=reader, **options)
        if difference:
            self._differences.append(f"For {corpus.label}, a new run would {difference}")
        is_trained_on = corpus.label.startswith("data.train")
        if self.behaviour < 4 and is_trained_on and len(corpus) > buckets.BUCKET_DOCUMENTS:
            self._differences.append(
                f"A new run would shuffle {corpus.label} in another order, and in less memory"
            )
        return self.as_in_the_run(corpus)

    def as_in_the_run(self, corpus: Corpus) -> Corpus:
        """Returns the corpus with the order and the fingerprint that it has in this run."""
        return replace(corpus, in_one_piece=self.behaviour < 4)

    def batch_reader(self, model: ModelSpec) -> Callable[[Any], Batch]:
        """Returns what makes a `Batch` of each thing that a user's loader yields."""
        if self.behaviour >= 3:
            token = model.config.get("image_token_id", model.config.get("image_token_index"))
            return partial(Batch.of, image_token_id=token)

        @cache
        def warn(keys: str) -> None:
            log.warning(f"{_GOES_ON} A new run could use the %s in its batches", keys)

        def read(value: Any) -> Batch:
            if not isinstance(value, Mapping):
                return Batch.of(value)
            if others := [k for k, v in value.items() if k not in KEYS and isinstance(v, Tensor)]:
                warn(" and ".join(map(str, others)))
            return Batch.of({key: value[key] for key in KEYS & value.keys()} or value)

        return read

    def warn_of_differences(self, model: ModelSpec, seq_len: int, repays_compiling: bool) -> None:
        """Says what a new run would do differently. Call it once the corpora are open."""
        differences = list(self._differences)
        rules = self.model_rules
        if not rules.rope_per_window and seq_len > (original_context(model.config) or seq_len):
            differences.append("A new run would choose LongRoPE's factors by each window's length")
        if model.isolates_documents and not self.packs_sets:
            differences.append("A new run would pack several documents into a validation row")
        if not rules.balances_experts and text_part(model.config).get("router_aux_loss_coef"):
            differences.append("A new run would train on the routers' balancing loss")
        if repays_compiling and self.predates_choice_of_compiling:
            differences.append(
                "Given a C++ compiler, a new run would be compiled, as with training.compile: true"
            )
        if differences:
            log.warning(f"{_GOES_ON} %s", ". ".join(differences))


def identity_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns what a resume must keep. Before blends could change, it had their digest too."""
    identity = dict(read_run(checkpoint)["identity"])
    return identity | {"data.train": "loader" if identity["data.train"] == "loader" else "files"}


def recover_blend(
    checkpoint: Checkpoint,
    corpora: Mapping[str, Corpus],
    now: Mapping[str, TrainedSource],
    state: TrainState,
) -> None:
    """Fills in the sources and the one segment of a run that stored only a digest of them.

    The weights are in the checkpoint's recipe, and the digest shows which corpus was which source.
    """
    identity, recipe = (
        read_run(checkpoint)["identity"],
        read_recipe(checkpoint.path / "recipe.yaml"),
    )
    if not (sources := recipe["data"]["train"]):
        return
    weights = {name: source.get("weight") for name, source in sources.items()}
    gone, new = ([n for n in a if n not in b] for a, b in ((sources, corpora), (corpora, sources)))
    for renamed in islice(permutations(new, len(gone)), 1000):
        names = dict(zip(gone, renamed, strict=True))
        then = {name: corpora[names.get(name, name)] for name in sources}
        seq_len = identity["data.seq_len"]
        blend = TrainingRows(then, weights, seq_len=seq_len, seed=0, mask_documents=True).blend
        shares = shares_of(blend.segments[0].weights)
        listed = json.dumps([(n, then[n].fingerprint, str(share)) for n, share in shares.items()])
        if hashlib.sha256(listed.encode()).hexdigest()[:16] == identity["data.train"]:
            state.blend = blend.segments
            state.sources = {
                name: now[names.get(name, name)].model_copy(update={"first_name": name})
                for name in sources
            }
            return
    advice = f"To retire {gone[0]} from this run, give it weight: 0" if gone else "Restore it"
    raise RunError(
        f"{checkpoint.path} cannot be continued, because this would change its past: data.train no "
        f"longer has the data of {', '.join(sources)} as it was. {advice}"
    )


def generation_of_released(checkpoint: Checkpoint) -> Generation | None:
    """Works out from its recipe how to prompt the model of a checkpoint that does not record it.

    The training data is not read, as it may be gone or take hours. A made-up exchange stands in.
    """
    if is_own_module(checkpoint.path):
        return None
    folder = checkpoint.path / MODEL_FOLDER
    recipe, tokenizer = read_recipe(checkpoint.path / "recipe.yaml"), saved_tokenizer(folder)
    config = text_part(read_config(str(folder)))
    before = of_pretrained(recipe["model"].get("from_pretrained"), config)
    given = [source.get("chat_template") for source in (recipe["data"]["train"] or {}).values()]
    if not (template := next(filter(None, given), tokenizer.chat_template)):
        return after_training(before, tokenizer, []).model_copy(update={"adds_bos": True})
    with TemporaryDirectory() as temporary:
        path = Path(temporary, "exchange.jsonl")
        messages = [{"role": role, "content": "Hello"} for role in ("user", "assistant")]
        path.write_text(json.dumps({"messages": messages}))
        source = Source(path=(str(path),), chat_template=template)
        try:
            corpus = open_corpus(source, tokenizer, label="data.train", cache_dir=path.parent)
        except DataError as error:
            log.warning("The export will lack the chat template that was trained: %s", error)
            return before
        return after_training(before, tokenizer, [corpus]).model_copy(update={"adds_bos": None})
