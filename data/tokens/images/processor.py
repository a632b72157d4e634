"""Holds the files of a model's image processor, and runs that processor when there are images."""

import hashlib
import inspect
import io
import json
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock, local
from typing import Any, NamedTuple

from ...errors import DataError, RecordError, how_to_install

_SETTINGS = ("processor_config.json", "preprocessor_config.json")
_FILES = (*_SETTINGS, "video_preprocessor_config.json")
_BLANK = b"P5 64 64 255 " + bytes(64 * 64)  # a black square, as a PGM file
_NAMING_KEYS = ("extra_special_tokens", "model_specific_special_tokens", "processor_class")
# Neither importing transformers nor calling its tokenizers is safe on two threads at once.
_LOADING, _TOKENISING = Lock(), Lock()


class Processed(NamedTuple):
    text: str  # with each placeholder expanded
    ids: Any  # a tensor of that text's tokens
    per_token: dict[str, Any]  # tensors shaped like `ids`, which mark the images' tokens
    pixels: dict[str, Any]  # the other tensors, such as pixel_values and image_grid_thw


class ImageProcessor:
    """Finding and saving a processor do not import transformers."""

    def __init__(
        self, read: Callable[[str], dict[str, Any]], definition: bytes, overrides: Mapping[str, Any]
    ) -> None:
        """`read` returns one of the model's JSON files, and `definition` is its tokenizer.json."""
        self._files = {name: deepcopy(content) for name in _FILES if (content := read(name))}
        self._definition, self._new_keys = definition, set(overrides)
        nested = self._files.get(_SETTINGS[0], {}).get("image_processor")
        for settings in filter(None, (nested, self._files.get(_SETTINGS[1]))):
            self._new_keys -= settings.keys()
            for key, value in overrides.items():  # `size` may be given in part
                both = isinstance(value, dict) and isinstance(settings.get(key), dict)
                settings[key] = settings[key] | value if both else value
        model = read("config.json")
        self._model_type = model.get("model_type")
        self.image_id: int | None = model.get("image_token_id", model.get("image_token_index"))
        # A processor asks its tokenizer for tokens by such names as `image_token`.
        self.tokenizer_settings = {
            key: value["content"] if isinstance(value, dict) and "content" in value else value
            for key, value in (
                read("special_tokens_map.json") | read("tokenizer_config.json")
            ).items()
            if value
            and (key in _NAMING_KEYS or (key.endswith("_token") and isinstance(value, str | dict)))
        }

    @classmethod
    def find(
        cls, read: Callable[[str], dict[str, Any]], definition: bytes, overrides: Mapping[str, Any]
    ) -> "ImageProcessor | None":
        nested, alone = map(read, _SETTINGS)
        is_there = "image_processor" in nested or {"image_processor_type", "image_mean"} & {*alone}
        return cls(read, definition, overrides) if is_there else None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_loaded"}

    @cached_property
    def fingerprint(self) -> str:
        settings = [self._files.get(name) for name in _SETTINGS]
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()

    def cache_key(self) -> list[object]:
        """Returns all that an image's tokens depend on. It loads the processor, to fail early."""
        for module, package in (("transformers", "transformers"), ("PIL", "pillow")):
            if not find_spec(module):
                raise DataError(f"images need {package}; {how_to_install('transformers')}")
        return [self.fingerprint, self.named_tokens, self.placeholder, version("transformers")]

    @property
    def named_tokens(self) -> dict[str, str]:
        """The special tokens by the names that a chat template may use."""
        groups = [self.tokenizer_settings, *self.tokenizer_settings.values()]
        named = (item for group in groups if isinstance(group, dict) for item in group.items())
        return {key: token for key, token in named if key.endswith("_token")}

    def save(self, folder: Path) -> None:
        for name, content in self._files.items():
            (folder / name).write_text(json.dumps(content, indent=2) + "\n")

    @cached_property
    def placeholder(self) -> str:
        """What a chat template writes for an image.

        Some processors expand the token that begins an image, and refuse their `image_token`.
        """
        processor = self._processor()[0]
        try:
            self.process(str(processor.image_token), [_BLANK])
        except RecordError:
            return str(getattr(processor, "boi_token", processor.image_token))
        return str(processor.image_token)

    def process(self, text: str, images: Sequence[bytes]) -> Processed:
        """Runs the processor on a text with placeholders, and on the images' files."""
        processor, seen = self._processor()
        pictures = [_decoded(content, number) for number, content in enumerate(images, 1)]
        try:
            output = dict(
                processor(
                    text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt"
                )
            )
        except Exception as error:  # Each family has limits of its own, such as on proportions.
            raise RecordError(f"the model's processor refuses this conversation: {error}") from None
        ids = output.pop("input_ids")
        output.pop("attention_mask", None)
        per_token = {
            name: value[0]
            for name, value in output.items()
            if not name.startswith(("pixel", "image")) and value.shape[:2] == ids.shape
        }
        pixels = {name: value for name, value in output.items() if name not in per_token}
        return Processed(seen.text, ids[0], per_token, pixels)

    def _processor(self) -> tuple[Any, local]:
        with _LOADING:
            return self._loaded

    @cached_property
    def _loaded(self) -> tuple[Any, local]:
        """The processor, and where each thread finds the text that it last tokenised."""
        seen = local()
        with TemporaryDirectory() as temporary:
            folder = Path(temporary)
            self.save(folder)
            (folder / "tokenizer.json").write_bytes(self._definition)
            (folder / "tokenizer_config.json").write_text(json.dumps(self.tokenizer_settings))
            try:
                processor = _build(folder, self._class(), self._files.get(_SETTINGS[0], {}), seen)
            except (AttributeError, ImportError, KeyError, OSError, TypeError, ValueError) as error:
                raise DataError(f"cannot load the model's image processor: {error}") from None
        if not getattr(processor, "image_token", None):
            raise DataError(f"{type(processor).__name__} has no token that stands for an image")
        known = processor.image_processor.valid_kwargs.__annotations__
        if unknown := self._new_keys - known.keys():  # transformers would ignore it
            raise DataError(
                f"data.image_processor.{min(unknown)}: the processor has no such setting"
            )
        return processor, seen

    def _class(self) -> Any:
        import transformers

        for settings in (*self._files.values(), self.tokenizer_settings):
            if name := settings.get("processor_class"):
                return getattr(transformers, name)
        return transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[str(self._model_type)]]


def _build(folder: Path, family: Any, settings: Mapping[str, Any], seen: local) -> Any:
    """Builds a processor for images alone, as its part for video would need torchvision."""
    from transformers import PreTrainedTokenizerFast

    # From its own module, as some versions export it only if torchvision is installed.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    def tokenise(self: Any, text: Any = None, *args: Any, **options: Any) -> Any:
        seen.text = text if isinstance(text, str) else text[0]
        with _TOKENISING:
            return PreTrainedTokenizerFast.__call__(self, text, *args, **options)

    recording: Any = type("Tokenizer", (PreTrainedTokenizerFast,), {"__call__": tokenise})
    # Pillow resizes a little differently from torchvision, so it is used even if both are there.
    load: Any = AutoImageProcessor.from_pretrained
    backend = {"backend": "pil"} if _has_backends() else {"use_fast": False}
    parts = dict.fromkeys(family.get_attributes()) | {
        "image_processor": load(folder, trust_remote_code=False, **backend),
        "tokenizer": recording.from_pretrained(folder),
    }
    accepted = inspect.signature(family.__init__).parameters
    options = {key: value for key, value in settings.items() if key in accepted}
    lenient = type(family.__name__, (family,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(**options | parts)


def _has_backends() -> bool:
    """Earlier versions of transformers call the choice `use_fast`."""
    return find_spec("transformers.image_processing_backends") is not None


def _decoded(content: bytes, number: int) -> Any:
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
    except Exception as error:  # Each format's decoder fails in its own way.
        cause = "not in a known format" if isinstance(error, UnidentifiedImageError) else error
        raise RecordError(
            f"image {number} of the conversation cannot be decoded ({cause}); replace it, or "
            "remove this record"
        ) from None
