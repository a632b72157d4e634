"""Expands a source's paths, globs and folders into a list of files, each with its format."""

import difflib
import glob
import json
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..config import Format, Source
from ..errors import DataError
from .compression import COMPRESSIONS
from .hub_datasets import HubPath, download_all, is_hub_path, open_hub_path

logger = logging.getLogger(__name__)

AnyPath = TypeVar("AnyPath", Path, HubPath)

_FORMATS: dict[str, Format] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".idx": "megatron",
    ".bin": "tokens",
    ".npy": "tokens",
}
_TOKEN_FORMATS = ("megatron", "tokens")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|_success"
    r"|_(common_)?metadata|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val)(id|idation)?(?![a-z])")


class DataFile(NamedTuple):
    path: Path
    format: Format
    compression: str | None

    @property
    def holds_tokens(self) -> bool:
        return self.format in _TOKEN_FORMATS


def find_files(source: Source, label: str) -> list[DataFile]:
    """Lists a source's files in the order written, sorted within each glob or folder.

    A file that is named twice is listed once. Files on the Hub are downloaded.
    """
    found: dict[str, DataFile] = {}
    for pattern in source.path:
        for file in (_on_hub if is_hub_path(pattern) else _on_disk)(pattern, source, label):
            found.setdefault(os.path.normpath(file.path.absolute()), file)
    if len({file.holds_tokens for file in found.values()}) > 1:
        raise DataError("mixes token files and text; make them separate sources")
    return list(found.values())


def holds_tokens(source: Source, label: str) -> bool:
    """Returns whether the source's files are already tokenised."""
    return find_files(source, label)[0].holds_tokens


def _on_disk(pattern: str, source: Source, label: str) -> list[DataFile]:
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111 (`Path` raises for an unknown user)
    # `Path.glob` takes no absolute pattern, and would match hidden files.
    globbed = map(Path, glob.iglob(str(path), recursive=True))  # noqa: PTH207
    if not (paths := _matches(path, globbed, label)):
        where = "" if path.is_absolute() else f" (looked in {Path.cwd()})"
        raise DataError(f'no file matches "{pattern}"{where}{_suggestion(path)}')
    return [DataFile(file, kind, _compression(file)) for file, kind in _files(paths, source, label)]


def _on_hub(pattern: str, source: Source, label: str) -> list[DataFile]:
    """Chooses files by their names alone, so that a refused source downloads nothing."""
    path = open_hub_path(pattern, label)
    if not (paths := _matches(path, path.expand(), label)):
        raise DataError(f'no file matches "{pattern}"{_suggestion(path)}')
    files = _files(paths, source, label)
    download_all([file.with_suffix(".idx") for file, kind in files if kind == "megatron"])
    copies = download_all([file for file, _ in files])
    return [
        DataFile(copy, kind, _compression(copy))
        for copy, (_, kind) in zip(copies, files, strict=True)
    ]


def _matches(path: AnyPath, globbed: Iterable[AnyPath], label: str) -> list[AnyPath]:
    if path.exists():
        return [path]
    if (index := path.parent / f"{path.name}.idx").is_file():  # Megatron names a pair by prefix.
        return [index]
    paths = sorted(globbed)
    if "**" in str(path):
        paths = [path for path in paths if path.is_file()]
    for left in [path for path in paths if _NOT_DATA.fullmatch(path.name)]:
        logger.warning(f"{label}: not reading {left}; list it by name if it is data")
        paths.remove(left)
    return paths


def _suggestion(path: AnyPath) -> str:
    beside = [entry.name for entry in path.parent.glob("*") if entry.name != path.name]
    nearest = difflib.get_close_matches(path.name, beside, n=1, cutoff=0.8)
    return f"; did you mean {path.parent / nearest[0]}?" if nearest else ""


def _files(paths: list[AnyPath], source: Source, label: str) -> list[tuple[AnyPath, Format]]:
    """Returns the files among `paths` and inside its folders, each with its format."""
    return [
        _describe(file, source)
        for path in paths
        for file in (_in_folder(path, source, label) if path.is_dir() else [path])
    ]


def _compression(path: AnyPath) -> str | None:
    return COMPRESSIONS.get(path.suffix.lower())


def _format(path: AnyPath) -> Format | None:
    plain = path.with_suffix("") if _compression(path) else path
    by_extension = _FORMATS.get(plain.suffix.lower())
    if by_extension == "tokens" and path.with_suffix(".idx").is_file():
        return "megatron"
    return by_extension


def _describe(path: AnyPath, source: Source) -> tuple[AnyPath, Format]:
    if not path.exists():
        raise DataError(f"{path} does not exist, or is a link to nothing; restore or remove it")
    if not path.is_file():
        raise DataError(f"{path} is not a regular file; save its content to one")
    file_format = source.format or _format(path) or ("tokens" if source.dtype else None)
    if file_format is None:
        raise DataError(
            f"{path}: cannot tell the format from the name; set format to json, csv, tsv, "
            "parquet, arrow, text or tokens"
        )
    if _compression(path) and file_format in _TOKEN_FORMATS:
        raise DataError(f"{path}: {file_format} files are read in place; decompress it")
    if file_format == "megatron":
        path = path.with_suffix(".bin")
        for half in (path, path.with_suffix(".idx")):
            if not half.is_file():
                raise DataError(f"{half} is missing; a Megatron corpus is a .bin and its .idx")
    if problem := source.misplaced_option(file_format):
        raise DataError(f"{path}: {problem}")
    return path, file_format


def _in_folder(folder: AnyPath, source: Source, label: str) -> list[AnyPath]:
    paths = _listing(folder)
    formats = {path: _format(path) for path in paths}
    wanted = {source.format} if source.format else set(formats.values()) - {None}
    if len(wanted) > 1:
        raise DataError(
            f"{folder} holds files of several formats ({', '.join(sorted(map(str, wanted)))}); "
            "set format, or choose the files with a glob"
        )
    if source.format and (source.format == "text" or source.format not in formats.values()):
        chosen = paths  # The format was stated because the extensions do not tell it.
    else:
        chosen = [path for path in paths if formats[path] in wanted]
    if not chosen:
        raise DataError(
            f"{folder} holds no data files"
            + (f"; to read files such as {paths[0].name}, set format" if paths else "")
        )
    if source.format != "text":
        _refuse_several_splits(folder, chosen)
    if left := sorted(set(paths) - set(chosen)):
        more = f", nor {len(left) - 1:,} more such files" if left[1:] else ""
        logger.warning(f"{label}: not reading {left[0]}, which is of another kind{more}")
    return chosen


def _listing(folder: AnyPath, inside: tuple[str, ...] = ()) -> list[AnyPath]:
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        # `save_to_disk` lists its shards; other Arrow files beside them are caches of `map`.
        try:
            shards = json.loads((folder / "state.json").read_bytes())["_data_files"]
            return [folder / shard["filename"] for shard in shards]
        except (ValueError, KeyError, TypeError):
            raise DataError(f"{folder / 'state.json'} is damaged; save the dataset again") from None
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(state.parent for state in folder.glob("*/state.json"))
        if len(splits) > 1:
            names = ", ".join(split.name for split in splits)
            raise DataError(f"{folder} holds several splits ({names}); name one, as {splits[0]}")
    if isinstance(folder, Path) and any(folder.samefile(above) for above in inside):
        raise DataError(f"{folder} links to a folder that holds it; remove the link")
    paths: list[AnyPath] = []
    for path in sorted(folder.iterdir()):
        if not path.name.startswith((".", "__MACOSX")) and not _NOT_DATA.fullmatch(path.name):
            paths += _listing(path, (*inside, str(folder))) if path.is_dir() else [path]
    return paths


def _refuse_several_splits(folder: AnyPath, paths: list[AnyPath]) -> None:
    """Raises if the paths name several splits, so that a run does not train on a test split."""
    examples: dict[str, AnyPath] = {}
    for path in paths:
        if match := _SPLIT.search("/".join(path.parts[len(folder.parts) :]).lower()):
            examples.setdefault(match[1], path)
    if len(examples) > 1:
        raise DataError(
            f"{folder} holds several splits ({', '.join(map(str, examples.values()))}); "
            "choose the files with a glob or a list"
        )
