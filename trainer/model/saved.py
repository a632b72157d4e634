"""What a checkpoint says of its model, besides the tensors, the config and the tokenizer."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from ..errors import RunError

MODEL_FOLDER = "model"  # the folder in a checkpoint that holds config.json and the tokenizer
_FILE = "model.json"


class WeightSource(BaseModel, frozen=True):
    """Where a model's weights come from: a pretrained model, a checkpoint, or else the seed."""

    pretrained: str | None = None  # a folder, or a hub id with its commit
    checkpoint: Path | None = None
    seed: int = 0
    vocab_size: int  # the rows of the embedding there
    new_rows: tuple[int, int] = (0, 0)  # the start and stop of the rows that added tokens need
    digest: str | None = None  # of the content, for the base of an adapter

    @property
    def grown_vocab_size(self) -> int:
        return max(self.vocab_size, self.new_rows[1])


class Adapter(BaseModel):
    """A LoRA adapter's settings, under the names in PEFT's adapter_config.json."""

    r: int
    lora_alpha: float
    lora_dropout: float
    target_modules: list[str]
    fan_in_fan_out: bool

    def identity(self) -> dict[str, Any]:
        """Returns the settings that give the adapter's weights their meaning."""
        return {"rank": self.r, "alpha": self.lora_alpha, "targets": self.target_modules}


class Generation(BaseModel):
    """How the model was trained to be prompted, and where it stops."""

    config: dict[str, Any] = {}  # a generation_config.json
    chat_template: str | None = None  # None if no training has used one
    adds_bos: bool | None = None  # whether a tokenizer must put BOS before a text; None if unknown
    # Whether a task's prompts start with BOS. Training never changes it, so that they stay paired.
    prompts_add_bos: bool | None = None


class SavedModel(BaseModel):
    adapter: Adapter | None = None
    base: WeightSource | None = None  # the weights that an adapter's checkpoint leaves out
    added_tokens: tuple[str, ...] = ()  # by this run and by earlier stages, in order
    token_ids: tuple[int, ...] = ()  # of this run's added tokens, whose rows it trains
    overridden: list[str] = []  # the keys of config.json that the recipe changed
    generation: Generation | None = None

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        path = checkpoint / _FILE
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()
        except ValidationError:
            raise RunError(f"{path} is not one that this heldout can read; upgrade it") from None

    def write(self, checkpoint: Path) -> None:
        (checkpoint / _FILE).write_text(self.model_dump_json(indent=2), encoding="utf-8")


def is_own_module(checkpoint: Path) -> bool:
    """Returns whether a checkpoint is of a user's own module, which has no config to build from."""
    return not (checkpoint / MODEL_FOLDER / "config.json").exists()
