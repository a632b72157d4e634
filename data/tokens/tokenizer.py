"""Loads a tokenizer exactly as its `tokenizer.json` defines it, with the model's BOS and EOS."""

import copy
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from ..errors import DataError
from ..reading.hub import fetch
from .byte_vocabulary import byte_definition
from .images.processor import ImageProcessor
from .tokenizer_edits import Edit, starting_with, with_special_tokens

# In an export's tokenizer_config.json: the edit that was made to its tokenizer.json. Undoing it
# gives the run's own fingerprint again, so the export's scores can be paired with the run's.
_EXPORT_EDIT = "heldout_edit"
_TOKEN_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class Tokenizer:
    """A `tokenizer.json`, with the model's BOS and EOS, chat template and image processor."""

    def __init__(
        self, definition: bytes, origin: str | None, bos_id: int | None, eos_id: int | None
    ) -> None:
        """`definition` is the content of a tokenizer.json.

        `origin` is the folder or hub id that holds its other files, such as tokenizer_config.json.
        """
        self._origin, self._as_saved = origin, definition
        self.image_settings: Mapping[str, Any] = {}
        match self._config.get(_EXPORT_EDIT):
            case [str(old), str(new)]:
                definition = Edit(old, new).undo(definition)
        self.definition = definition
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(definition)
        except ValueError as error:
            raise DataError(f'"{origin}" does not hold a valid tokenizer.json: {error}') from None
        # A tokenizer.json may ask for truncation and padding, which would apply silently.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        self.vocab_size: int = max(self._backend.get_vocab().values(), default=-1) + 1

        if eos_id is None:
            eos_id = self._own_id("eos")
            bos_id = self._own_id("bos") if bos_id is None else bos_id
        if eos_id is None:
            raise DataError(f'the tokenizer "{origin}" names no EOS token; set model.eos_token_id')
        self.eos_id: int = eos_id
        self.bos_id: int = eos_id if bos_id is None else bos_id
        for role, token in (("eos", self.eos_id), ("bos", self.bos_id)):
            if not 0 <= token < self.vocab_size:
                raise DataError(
                    f"model.{role}_token_id is {token}, but the tokenizer's ids end at "
                    f"{self.vocab_size - 1}; use the model's own tokenizer, or correct the id"
                )
        ids = f"{self.bos_id},{self.eos_id}".encode()
        self.fingerprint = hashlib.sha256(definition + ids).hexdigest()

    def encode(
        self, texts: Sequence[str], special_tokens: bool = False
    ) -> tuple[NDArray[np.uint32], list[int]]:
        """Returns the ids of all the texts concatenated, and the number of ids in each text.

        No special token is added. Text that spells one becomes it only with `special_tokens`.
        """
        backend = self._matching_special_tokens if special_tokens else self._backend
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        lengths = [len(encoding) for encoding in encodings]
        ids = chain.from_iterable(encoding.ids for encoding in encodings)
        return np.fromiter(ids, np.uint32, sum(lengths)), lengths

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._backend.decode([int(i) for i in ids], skip_special_tokens=False))

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def id_of(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def with_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """Returns a tokenizer that has `tokens` too. One that it has already keeps its id."""
        known = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        unused = count(self.vocab_size)
        ids = {
            token: next(unused) if (i := self.id_of(token)) is None else i
            for token in dict.fromkeys(tokens)
            if token not in known
        }
        if not ids:
            return self
        definition = with_special_tokens(self.definition, ids)
        grown = Tokenizer(definition, self._origin, self.bos_id, self.eos_id)
        if any(grown.id_of(token) != i for token, i in ids.items()):
            raise DataError(f'model.add_tokens: the ids of "{self._origin}" have gaps; fill them')
        grown.image_settings = self.image_settings
        grown.chat_template, grown.image_template = self.chat_template, self.image_template
        return grown

    def with_image_settings(self, settings: Mapping[str, Any]) -> "Tokenizer":
        if not self.image_processor:
            raise DataError(f'data.image_processor: "{self._origin}" has no image processor')
        result = copy.copy(self)
        result.image_settings = settings
        del result.image_processor
        return result

    def with_template(self, chat_template: str | None) -> "Tokenizer":
        result = copy.copy(self)
        if not self.image_processor or chat_template != self.chat_template:
            result.image_template = chat_template
        result.chat_template = chat_template
        return result

    @property
    def tokens_around_text(self) -> list[int]:
        """The special tokens that tokenizer.json itself adds to a text, which heldout ignores."""
        return list(self._backend.encode("").ids)

    @cached_property
    def adds_bos(self) -> bool:
        """Whether transformers, given the same files, puts BOS before a text."""
        as_saved = tokenizers.Tokenizer.from_buffer(self._as_saved)
        as_saved.no_padding()
        encoded = as_saved.encode(self._backend.id_to_token(self.bos_id))  # a text that it can read
        return bool(encoded.special_tokens_mask[:1] == [1] and encoded.ids[0] == self.bos_id)

    @cached_property
    def special_ids(self) -> dict[str, int]:
        """The id of every special token, by its spelling."""
        added = sorted(self._backend.get_added_tokens_decoder().items())
        return {token.content: i for i, token in added if token.special}

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The text of each special token, under the name that templates use, as in `bos_token`."""
        from_ids = {
            "bos_token": self._backend.id_to_token(self.bos_id),
            "eos_token": self._backend.id_to_token(self.eos_id),
        }
        return {name: token for name, token in from_ids.items() if token} | self._named_tokens

    @cached_property
    def image_processor(self) -> ImageProcessor | None:
        """The processor of the vision-language model that this tokenizer came from, if any."""
        is_folder = self._origin and Path(self._origin).is_dir()  # where looking costs no request
        if is_folder or any("vision" in key for key in self._read("config.json")):
            return ImageProcessor.find(self._read, self.definition, self.image_settings)
        return None

    @cached_property
    def chat_template(self) -> str | None:
        return self.own_template or self.image_template

    @cached_property
    def image_template(self) -> str | None:
        """The processor's chat template, which may be another than the tokenizer's."""
        if not self.image_processor:
            return None
        template = self._read("chat_template.json").get("chat_template") or self.own_template
        bos = self.decode([self.bos_id])
        if template and "bos_token" not in template and bos not in template and self.adds_bos:
            return f"{{{{ bos_token }}}}{template}"  # A processor lets its tokenizer add BOS.
        return template

    @cached_property
    def own_template(self) -> str | None:
        """The chat template in the tokenizer's files."""
        if self._origin and (path := fetch(self._origin, "chat_template.jinja")):
            return path.read_text(encoding="utf-8-sig")
        template = self._config.get("chat_template")
        if isinstance(template, list):
            return next((t["template"] for t in template if t["name"] == "default"), None)
        return template

    def save(self, folder: Path, adds_bos: bool | None = None) -> None:
        """Writes the files that `load_tokenizer` and transformers' auto classes read.

        `adds_bos` makes transformers put BOS before a text, or nothing. None leaves that as it is.
        """
        # Any other class may rebuild the tokenizer in its own way instead of following the file.
        config: dict[str, object] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **self.special_tokens,
        }
        if length := self._config.get("model_max_length"):
            config["model_max_length"] = length
        definition = self.definition
        bos = {str(self._backend.id_to_token(self.bos_id)): self.bos_id} if adds_bos else {}
        if adds_bos is not None and self.tokens_around_text != list(bos.values()):
            config[_EXPORT_EDIT] = edit = starting_with(definition, bos)
            definition = edit.apply(definition)
        if self.chat_template:
            config["chat_template"] = self.chat_template
        folder.mkdir(parents=True, exist_ok=True)
        if self.image_processor:
            config = self.image_processor.tokenizer_settings | config
            self.image_processor.save(folder)
            # A processor reads its template from these two files only, and prefers the second.
            if self.chat_template:
                (folder / "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")
            if self.image_template != self.chat_template:
                other = json.dumps({"chat_template": self.image_template})
                (folder / "chat_template.json").write_text(other)
        (folder / "tokenizer.json").write_bytes(definition)
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")

    @cached_property
    def _matching_special_tokens(self) -> tokenizers.Tokenizer:
        # A copy, because other threads may be encoding with the original.
        backend = tokenizers.Tokenizer.from_buffer(self.definition)
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def _config(self) -> dict[str, Any]:
        return self._read("special_tokens_map.json") | self._read("tokenizer_config.json")

    @cached_property
    def _named_tokens(self) -> dict[str, str]:
        named = {f"{role}_token": self._config.get(f"{role}_token") for role in _TOKEN_ROLES}
        return {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in named.items()
            if token
        }

    def _own_id(self, role: str) -> int | None:
        found: int | list[int] | None
        if token := self._named_tokens.get(f"{role}_token"):
            found = self._backend.token_to_id(token)
        else:
            found = self._read("config.json").get(f"{role}_token_id")
        return next(iter(found), None) if isinstance(found, list) else found

    def _read(self, filename: str) -> dict[str, Any]:
        path = fetch(self._origin, filename) if self._origin else None
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise DataError(f"{path} is not a JSON object: {error}") from None


class _ByteTokenizer(Tokenizer):
    def __init__(self, bos_id: int | None, eos_id: int | None) -> None:
        if eos_id is None:
            bos_id, eos_id = 256 if bos_id is None else bos_id, 257
        super().__init__(byte_definition(), None, bos_id, eos_id)

    def encode(
        self, texts: Sequence[str], special_tokens: bool = False
    ) -> tuple[NDArray[np.uint32], list[int]]:
        if special_tokens:
            return super().encode(texts, special_tokens)
        encoded = [text.encode() for text in texts]
        ids = np.frombuffer(b"".join(encoded), np.uint8)
        return ids.astype(np.uint32), [len(text) for text in encoded]


def load_tokenizer(spec: str, *, bos_id: int | None = None, eos_id: int | None = None) -> Tokenizer:
    """Loads the tokenizer that `spec` names: `bytes`, a hub id, a folder or a tokenizer.json.

    `bos_id` and `eos_id` are the model's ids, which take precedence over the tokenizer's own.
    """
    if spec == "bytes":
        return _ByteTokenizer(bos_id, eos_id)
    path = Path(spec).expanduser()
    if path.is_file():
        return Tokenizer(path.read_bytes(), str(path.absolute().parent), bos_id, eos_id)
    if path.suffix == ".json":
        raise DataError(f'no tokenizer file "{spec}" (looked in {Path.cwd()})')
    found = fetch(spec, "tokenizer.json")
    if found is None:
        raise DataError(
            f'found no tokenizer.json in "{spec}"; set data.tokenizer to a hub id or a folder '
            "that has one, or to `bytes`"
        )
    origin = str(path.absolute()) if path.is_dir() else spec
    return Tokenizer(found.read_bytes(), origin, bos_id, eos_id)
