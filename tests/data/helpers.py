import json
from pathlib import Path

from heldout.data.config import Source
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


def tokens_of(corpus) -> list[list[int]]:
    return [corpus.document(i).tolist() for i in range(len(corpus))]


def texts_of(corpus) -> list[str]:
    """For the byte vocabulary, decoded without the tokenizer's help."""
    return [bytes(tokens[1:-1]).decode() for tokens in tokens_of(corpus)]


def chat(*turns: str) -> dict:
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[k % 2], "content": t} for k, t in enumerate(turns)]}
