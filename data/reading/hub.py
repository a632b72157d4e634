"""Fetches the files of a model or tokenizer from a local folder or the Hugging Face Hub."""

import re
from pathlib import Path

from ..errors import DataError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def fetch(repo_or_folder: str, filename: str) -> Path | None:
    """Returns the file's local path, or None if the folder or repository does not have it."""
    folder = Path(repo_or_folder).expanduser()
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    if folder.exists():
        raise DataError(f'"{repo_or_folder}" is a file; give the folder that holds {filename}')
    if not _HUB_ID.fullmatch(repo_or_folder):
        raise DataError(f'no folder "{repo_or_folder}" (looked in {Path.cwd()})')
    return _download(repo_or_folder, filename)


def _download(repo: str, filename: str) -> Path | None:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    not_local = f'"{repo}" is not a folder (looked in {Path.cwd()})'
    log_in = "run `hf auth login` or set HF_TOKEN"
    try:
        return Path(hf_hub_download(repo, filename))
    except errors.GatedRepoError:
        raise DataError(f'"{repo}" is gated: accept its terms on the Hub, then {log_in}') from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise DataError(
            f"{not_local} or a repository on the Hub; if it is private, {log_in}"
        ) from None
    except errors.LocalEntryNotFoundError as error:
        # A mirror's 404 lacks the header by which the client tells a missing file from an outage.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status == 404:
            return None
        if status in (401, 403):
            raise DataError(
                f"{not_local}, and the Hub refuses it (HTTP {status}); check the name, or {log_in}"
            ) from None
        if try_to_load_from_cache(repo, filename) is not None:
            return None  # The client remembers that the repository lacks this file.
        if constants.HF_HUB_OFFLINE and any(
            isinstance(try_to_load_from_cache(repo, name), str)
            for name in ("config.json", "tokenizer.json")
        ):
            return None  # Offline, assume that the repository has only the downloaded files.
        raise DataError(
            f"{not_local}, its {filename} is not downloaded, and the Hub cannot be reached; "
            "connect, give a folder, or set HF_HUB_OFFLINE=1 to use only what is downloaded"
        ) from None
    except errors.EntryNotFoundError:
        return None
    except OSError as error:
        raise DataError(f'cannot download {filename} of "{repo}": {error}') from None
