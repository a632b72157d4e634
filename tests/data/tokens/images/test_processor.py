import json
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

from heldout.data.errors import DataError
from heldout.data.rows.batch import Batch
from heldout.data.rows.blend import TrainingRows
from heldout.data.rows.heaviest_batch import RowShapes, heaviest_images
from heldout.data.rows.packing import ValidationRows
from heldout.data.tokens.tokenizer import load_tokenizer
from heldout.trainer.commands.check_samples import show_samples
from heldout.trainer.tracking.console import Console
from tests.data.helpers import chat, corpus_of, read, rendered, replies, say, tokens_of
from tests.images import (
    FAMILIES,
    reference_inputs,
    reference_processor,
    write_conversations,
    write_image,
)

pytestmark = pytest.mark.slow

IMAGE = {"type": "image", "path": "a.png"}


def text(words):
    return {"type": "text", "text": words}


def asking(*parts, reply="Yes."):
    return {"messages": [say("user", list(parts)), say("assistant", reply)]}


def assert_as_the_processor(batch, corpus, conversations, processor, folder):
    """Each document's tokens, marks and pixels are those that it would have alone."""
    further, pixels = batch.further(), {}
    for row, documents in enumerate(batch.document_ids):
        for i in filter(lambda i: i >= 0, documents.unique_consecutive().tolist()):
            expected = reference_inputs(processor, conversations[i], folder)
            assert corpus.document(i).tolist() == expected.pop("input_ids")[0].tolist()
            del expected["attention_mask"]
            for name, value in expected.items():
                if name.endswith("type_ids"):
                    assert further[name][row, documents == i].equal(value[0, :-1])
                else:
                    pixels.setdefault(name, []).append(value)
    assert pixels.keys() == {name for name in further if not name.endswith("type_ids")}
    assert all(torch.cat(values).equal(further[name]) for name, values in pixels.items())


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_rows_hold_what_the_processor_gives_for_each_conversation(tmp_path, models, family):
    conversations = write_conversations(tmp_path / "set.jsonl", 7)
    corpus = read(tmp_path / "set.jsonl", load_tokenizer(str(models[family])))
    assert corpus.image_counts(corpus.index["start"]).tolist() == [1, 2, 0, 1, 2, 0, 1]
    training = TrainingRows({"a": corpus}, {}, seq_len=160, seed=0, mask_documents=True)
    validation = ValidationRows(corpus, 160)
    processor = reference_processor(models[family])
    for rows in (list(validation), [training[i] for i in (2, 0, 9)]):
        batch = Batch.stack(rows, 160)
        for form in (batch, batch.unpacked()[0]):
            assert_as_the_processor(form, corpus, conversations, processor, tmp_path)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen3_5", ["One.<|im_end|>", "Two.<|im_end|>"]),
        ("gemma3", ["One.<end_of_turn>", "Two.<end_of_turn>"]),
        ("llava", ["One.</s>", "Two.</s>"]),
    ],
)
@pytest.mark.parametrize(
    "parts", [[IMAGE], [text("a \n"), IMAGE], [text("a "), text(" b"), IMAGE, IMAGE, text("\nc")]]
)
def test_only_replies_are_targets_wherever_the_images_are(
    tmp_path, models, family, expected, parts
):
    write_image(tmp_path / "a.png", 0)
    messages = [say("system", "Look.")]
    messages += [m for reply in ("One.", "Two.") for m in asking(*parts, reply=reply)["messages"]]
    corpus = corpus_of(tmp_path, [{"messages": messages}], load_tokenizer(str(models[family])))
    assert [reply.strip() for reply in replies(corpus)] == expected
    reference = reference_inputs(reference_processor(models[family]), messages, tmp_path)
    assert tokens_of(corpus) == reference["input_ids"].tolist()


def test_an_image_is_turned_upright_and_made_rgb(tmp_path, models, qwen):
    exif = Image.Exif()
    exif[0x0112] = 6  # on its side
    Image.open(write_image(tmp_path / "a.png", 0, (16, 48))).convert("LA").save(
        tmp_path / "a.png", exif=exif
    )
    record = asking(IMAGE)
    corpus = corpus_of(tmp_path, [record], qwen)
    batch = Batch.stack(list(ValidationRows(corpus, 99)), 99)
    assert batch.further()["image_grid_thw"].tolist() == [[1, 12, 4]]
    processor = reference_processor(models["qwen3_5"])
    assert_as_the_processor(batch, corpus, [record["messages"]], processor, tmp_path)


@pytest.mark.parametrize(
    ("family", "spelled"),
    [
        ("qwen3_5", "<|image_pad|>"),
        ("gemma3", "<image_soft_token>"),
        ("gemma3", "<start_of_image>"),
    ],
)
def test_a_spelled_image_token_stays_text_or_is_refused(tmp_path, models, family, spelled):
    write_image(tmp_path / "a.png", 0, (16, 16))
    tokenizer, records = load_tokenizer(str(models[family])), [asking(IMAGE, text(spelled))]
    corpus = corpus_of(tmp_path, records, tokenizer, special_tokens=False)
    assert tokens_of(corpus)[0].count(262) == 4 and spelled.encode() in bytes(
        token for token in tokens_of(corpus)[0] if token < 256
    )
    for refused in (records, [tokenizer.decode([262])], [chat(tokenizer.decode([262]), "b")]):
        with pytest.raises(DataError, match=r"set.jsonl:1: the text spells an image's token"):
            corpus_of(tmp_path, refused, tokenizer, special_tokens=True)


def test_a_template_that_leaves_an_image_out_is_refused(tmp_path, qwen):
    write_image(tmp_path / "a.png", 0)
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    with pytest.raises(DataError, match=r"set.jsonl:1: .* for 0 of 1 image\(s\); set chat_templ"):
        corpus_of(tmp_path, [asking(IMAGE)], qwen, chat_template=template)


def test_a_conversation_with_images_is_never_cut(tmp_path, qwen):
    write_image(tmp_path / "a.png", 0, (16, 16))
    corpus = corpus_of(tmp_path, [chat("a" * 99, "b"), asking(IMAGE)], qwen)
    needed = len(corpus.document(1)) - 1
    assert len(ValidationRows(corpus, needed)) > 2
    message = rf"set.jsonl:2\); raise data.seq_len to {needed},"
    with pytest.raises(DataError, match=message):
        ValidationRows(corpus, needed - 1)
    with pytest.raises(DataError, match=message):
        TrainingRows({"a": corpus}, {}, seq_len=needed - 1, seed=0, mask_documents=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_tokenizer_carries_the_processor_and_the_trained_template(tmp_path, models, family):
    (messages,) = write_conversations(tmp_path / "set.jsonl", 1)
    tokenizer = load_tokenizer(str(models[family])).with_tokens(["<new>"])
    tokenizer.save(tmp_path / "saved")
    shutil.copy(models[family] / "config.json", tmp_path / "saved")
    saved = load_tokenizer(str(tmp_path / "saved"))
    for records in ([{"messages": messages}], [chat("a", "b")]):
        before, after = (corpus_of(tmp_path, records, t) for t in (tokenizer, saved))
        assert before.fingerprint == after.fingerprint

    trained = saved.with_template(saved.image_template + "{{ 'trained' }}")
    trained.save(tmp_path / "export", adds_bos=False)
    shutil.copy(models[family] / "config.json", tmp_path / "export")
    corpus = corpus_of(tmp_path, [{"messages": messages}], trained)
    exported = reference_inputs(reference_processor(tmp_path / "export"), messages, tmp_path)
    assert exported["input_ids"].tolist() == tokens_of(corpus)
    assert rendered(corpus).endswith("trained")


def test_images_take_the_processors_template_and_text_keeps_the_tokenizers(tmp_path, models):
    folder = shutil.copytree(models["gemma3"], tmp_path / "model")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template + "images"}))
    write_image(tmp_path / "a.png", 0)
    load_tokenizer(str(folder)).save(tmp_path / "saved")
    for origin in (folder, tmp_path / "saved"):
        tokenizer = load_tokenizer(str(origin))
        assert rendered(corpus_of(tmp_path, [asking(IMAGE)], tokenizer)).endswith("images")
        assert rendered(corpus_of(tmp_path, [chat("a", "b")], tokenizer)).endswith("turn>\n")


def test_text_is_read_without_importing_transformers_or_pillow(tmp_path, models):
    corpus_of(tmp_path, [chat("a", "b")], load_tokenizer(str(models["llava"])))
    program = (
        "import sys; from tests.data.helpers import *; folder, model = sys.argv[1:]\n"
        "read(folder + '/set.jsonl', load_tokenizer(model), cache_dir=Path(folder, 'cold'))\n"
        "assert not {'transformers', 'PIL'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path, models["llava"]], check=True)


def test_the_row_with_the_most_image_tokens_is_found_for_rehearsing(tmp_path, qwen):
    write_conversations(tmp_path / "set.jsonl", 12)
    corpus, plain = read(tmp_path / "set.jsonl", qwen), corpus_of(tmp_path / "t", ["a"], qwen)
    training = TrainingRows({"a": corpus}, {}, seq_len=160, seed=0, mask_documents=True)
    epoch, validation = round(1 / training.epochs(1)["a"]), ValidationRows(corpus, 160)
    no_images = ValidationRows(plain, 160).shapes()
    assert heaviest_images(no_images, 2, 160) is None
    for shapes, rows in (
        (training.shapes(epoch), [training[i] for i in range(epoch)]),
        (RowShapes.joined([no_images, validation.shapes()]), list(validation)),
    ):
        most = max((row.inputs == 262).sum() for row in rows)
        assert len(heaviest_images(shapes, 2, 160).further()["pixel_values"]) == 2 * 4 * most


def test_a_sample_shows_an_images_tokens_once(tmp_path, qwen, capsys):
    write_image(tmp_path / "a.png", 0, (32, 32))
    corpus = corpus_of(tmp_path, [asking(IMAGE, text("Red?"))], qwen)
    show_samples({"set": corpus}, 99, Console())
    assert "<|vision_start|><|image_pad|>(x16)<|vision_end|>Red?" in capsys.readouterr().out
    assert "<|vision_start|><|image_pad|><|vision_end|>Red?" in corpus.excerpt(0)
