"""The `model` section. Sizes go by Hugging Face's names, and take its defaults."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from ...data.schema import NonNegativeInt, PositiveFloat, PositiveInt, Proportion, Section
from .limits import MAX_LAYERS, MAX_WIDTH

ALL_LINEAR = "all-linear"
Width = Annotated[PositiveInt, Field(le=MAX_WIDTH)]
Texts = Annotated[
    tuple[Annotated[str, Field(pattern=r"\S")], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]

_LOADING = {"from_pretrained", "revision", "implementation", "trust_remote_code"}
_CHANGES = {"config", "add_tokens", "freeze", "lora"}
_NO_EFFECT_ON_WEIGHTS = {
    "bos_token_id",
    "eos_token_id",
    "max_position_embeddings",
    "rope_scaling",
    "rope_theta",
}


class LoraConfig(Section):
    rank: Annotated[PositiveInt, Field(le=4096)] = 16
    """The inner width of each adapter."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by `alpha / rank`. By default twice the rank."""
    targets: Annotated[Texts, Field(min_length=1)] = (ALL_LINEAR,)
    """Linear layers, by the end of their name or by a pattern. `all-linear` is all but the head."""
    dropout: Proportion = 0.0
    """Dropout on each adapter's input."""


class ModelConfig(Section):
    from_pretrained: str | None = None
    """A Hugging Face hub id or folder. Leave it out to build a model from sizes."""
    revision: str | None = None
    """A branch, tag or commit of a hub model. A resume reads the commit that the run began with."""
    implementation: Literal["auto", "transformers"] = "auto"
    """`auto` uses the native decoder for the families it knows, and transformers for the rest."""
    trust_remote_code: bool = False
    """Let transformers run the code that comes with the model."""
    config: dict[str, JsonValue] | None = None
    """Values that override those in the model's `config.json`, for any model."""
    add_tokens: Texts | None = None
    """Special tokens to add and to train. The embedding grows if it has to."""
    freeze: Texts | None = None
    """Patterns over Hugging Face's parameter names. The weights that match are not trained."""
    lora: LoraConfig | None = None
    """Train low-rank adapters, and leave the model's own weights as they are."""
    model_type: Literal["llama", "mistral", "qwen2", "qwen3"] | None = None
    """The family of a model built from sizes. By default `llama`."""
    vocab_size: Width | None = None
    """By default the tokenizer's."""
    hidden_size: Width | None = None
    """Required for a model built from sizes."""
    intermediate_size: Width | None = None
    """The MLP's width. Required for a model built from sizes."""
    num_hidden_layers: Annotated[PositiveInt, Field(le=MAX_LAYERS)] | None = None
    """Required for a model built from sizes."""
    num_attention_heads: Width | None = None
    """Required for a model built from sizes."""
    num_key_value_heads: Width | None = None
    """By default one for each attention head."""
    head_dim: Width | None = None
    """By default `hidden_size / num_attention_heads`, or 128 for `qwen3`."""
    max_position_embeddings: PositiveInt | None = None
    """The model's context. By default `data.seq_len`. May override a pretrained model's."""
    rms_norm_eps: PositiveFloat | None = None
    """By default 1e-6."""
    rope_theta: PositiveFloat | None = None
    """By default 10,000. May override a pretrained model's."""
    rope_scaling: dict[str, Any] | None = None
    """`rope_type` (`linear` or `llama3`) and its factors. May override a pretrained model's."""
    sliding_window: PositiveInt | None = None
    """For `mistral`: how many tokens attention sees. By default 4,096."""
    tie_word_embeddings: bool | None = None
    """By default false."""
    attention_bias: bool | None = None
    """For `llama` and `qwen3`. By default false."""
    mlp_bias: bool | None = None
    """For `llama`. By default false."""
    initializer_range: PositiveFloat | None = None
    """The standard deviation of the initial weights. By default 0.02."""
    bos_token_id: NonNegativeInt | None = None
    """By default the pretrained model's, or else the tokenizer's."""
    eos_token_id: NonNegativeInt | None = None
    """By default the pretrained model's, or else the tokenizer's."""

    def settings(self) -> dict[str, Any]:
        """Returns the settings that were given and that belong in a `config.json`."""
        return self.model_dump(exclude_none=True, exclude=_LOADING | _CHANGES)

    @classmethod
    def setting_names(cls) -> list[str]:
        return [name for name in cls.model_fields if name not in _LOADING | _CHANGES]

    def changes(self) -> list[str]:
        """Returns the keys that were given and that change a model after it is described."""
        return sorted(key for key in _CHANGES if getattr(self, key))

    @field_validator("lora", mode="before")
    @classmethod
    def _on_or_off(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        given = self.settings().keys()
        if twice := sorted(given & (self.config or {}).keys()):
            raise ValueError(f"{twice[0]} is set both here and in config; keep one")
        if self.from_pretrained:
            if sizes := sorted(given - _NO_EFFECT_ON_WEIGHTS):
                raise ValueError(f"from_pretrained fixes {', '.join(sizes)}; keep one or the other")
            return self
        if self.revision:
            raise ValueError("revision needs from_pretrained")
        if self.implementation != "auto" or self.trust_remote_code:
            raise ValueError("implementation and trust_remote_code need from_pretrained")
        family = self.model_type or "llama"
        for key, families in (
            ("sliding_window", ["mistral"]),
            ("attention_bias", ["llama", "qwen3"]),
            ("mlp_bias", ["llama"]),
        ):
            if key in given and family not in families:
                raise ValueError(f"{key} is for model_type {' or '.join(families)}, not {family}")
        return self
