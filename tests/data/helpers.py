import json
from contextlib import nullcontext
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from heldout.data.config import Source
from heldout.data.rows.packing import ValidationRows
from heldout.data.rows.row import NO_TARGET
from heldout.data.tokens.sources import open_corpus
from heldout.data.tokens.tokenizer import load_tokenizer

BYTES = load_tokenizer("bytes")
BOS, EOS = 256, 257
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_jsonl(path: Path, records) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    records = [r if isinstance(r, dict) else {"text": r} for r in records]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(path, tokenizer=BYTES, *, vocab_size=None, progress=None, cache_dir=None, **options):
    source = Source.model_validate({"path": path, **options})
    return open_corpus(
        source,
        tokenizer,
        label="set",
        vocab_size=vocab_size,
        progress=progress,
        cache_dir=cache_dir,
    )


def corpus_of(folder: Path, records, tokenizer=BYTES, **options):
    return read(write_jsonl(folder / "set.jsonl", records), tokenizer, **options)


def no_lock(cache, work, wait=True):
    """In place of `Cache.claim`, as on nodes whose locks do not meet."""
    return nullcontext(True)


def tokens_of(corpus) -> list[list[int]]:
    return [corpus.document(i).tolist() for i in range(len(corpus))]


def texts_of(corpus) -> list[str]:
    """For the byte vocabulary, decoded without the tokenizer's help."""
    return [bytes(tokens[1:-1]).decode() for tokens in tokens_of(corpus)]


def replies(corpus) -> list[str]:
    """Each run of targets in the only row, as text."""
    (row,) = ValidationRows(corpus, int(corpus.pairs.sum()))
    runs = groupby(row.targets.tolist(), lambda target: target != NO_TARGET)
    return [corpus.tokenizer.decode(run) for scored, run in runs if scored]


def rendered(corpus, i=0) -> str:
    return corpus.tokenizer.decode(corpus.document(i))


def real_templates() -> dict[str, str]:
    """The chat templates of published models, which trl collects. Importing trl would be slow."""
    folder = Path(find_spec("trl").origin).parent / "chat_templates"
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.jinja"))}


def say(role: str, content, **fields) -> dict:
    return {"role": role, "content": content, **fields}


def call(name: str, arguments) -> dict:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def chat(*turns: str) -> dict:
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[k % 2], "content": t} for k, t in enumerate(turns)]}
