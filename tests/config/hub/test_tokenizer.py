"""A tokenizer's files together mean what they do in transformers."""

import contextlib
import io
import json

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from mlserver_onnx_openvino.config.hub.model_config import read_config
from mlserver_onnx_openvino.config.hub.tokenizer import read_tokenizer
from mlserver_onnx_openvino.core.errors import LoadError
from tests.support import generators, hub
from tests.support.generators import END, START
from tests.support.strategies import json_values

NEW = END + 1
NAMED = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}


def read(folder, tokenizer=None, **files):
    (tokenizer or generators.tokenizer()).save(str(folder / "tokenizer.json"))
    return read_tokenizer([hub.write(folder, **files)], read_config([folder]))


@pytest.mark.parametrize(
    ("files", "is_special"),
    [
        ({"tokenizer_config": {"added_tokens_decoder": {NEW: {"content": "<x>"}}}}, 0),
        ({"tokenizer_config": {"image_token": "<x>"}}, 1),
        ({"tokenizer_config": {"additional_special_tokens": ["<x>"]}}, 1),
        ({"tokenizer_config": {"extra_special_tokens": {"tool_token": "<x>"}}}, 1),
        ({"special_tokens_map": {"sep_token": {"content": "<x>"}}}, 1),
        ({"added_tokens": {"<x>": NEW}}, 0),
    ],
)
def test_a_token_may_be_declared_in_any_of_the_files(tmp_path, files, is_special):
    vocabulary = read(tmp_path, **files).vocabulary
    assert vocabulary.encode(["a<x>"]) == [[ord("a"), NEW]]
    assert vocabulary.decode([NEW]) == ("" if is_special else "<x>")


def test_the_declared_flags_beat_those_of_tokenizer_json(tmp_path):
    own = {END: {"content": "</s>", "special": True, "lstrip": True}}
    setup = read(tmp_path, tokenizer_config={"added_tokens_decoder": own})
    assert setup.vocabulary.encode(["a </s>"]) == [[ord("a"), END]]


def test_files_that_disagree_on_an_id_are_refused(tmp_path):
    with pytest.raises(LoadError, match=f"declared as id 300, .* makes it {NEW}"):
        read(tmp_path, added_tokens={"<x>": 300})


@pytest.mark.parametrize(
    ("options", "has_start", "frame"),
    [
        ({"add_bos_token": True}, False, ([START], [])),
        ({"add_eos_token": True}, True, ([START], [END])),
        ({"tokenizer_class": "LlamaTokenizer"}, False, ([START], [])),
        ({"tokenizer_class": "GemmaTokenizer", "add_bos_token": False}, True, ([], [])),
        ({"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}, False, ([], [])),
    ],
)
def test_the_tokens_around_a_text(tmp_path, options, has_start, frame):
    tokenizer = generators.tokenizer()
    if has_start:
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", START)]
        )
    assert read(tmp_path, tokenizer, tokenizer_config=NAMED | options).frame == frame


def test_spaces_are_cleaned_up_unless_the_tokenizer_is_bpe(tmp_path):
    files = {"tokenizer_config": {"clean_up_tokenization_spaces": True}}
    assert read(tmp_path, hub.tokenizer(), **files).cleans_up_spaces
    assert not read(tmp_path, **files).cleans_up_spaces


LONGROPE = {"max_position_embeddings": 9000, "rope_scaling": {"type": "longrope"}}


@pytest.mark.parametrize(
    ("files", "length"),
    [
        ({"config": {"model_type": "bloom"}}, None),
        ({"config": {"seq_length": 70}}, 70),
        ({"config": {"max_seq_len": 70}}, 70),
        ({"config": {"n_positions": 70, "n_ctx": 9}}, 70),
        ({"config": {"text_config": {"max_position_embeddings": 70}}}, 70),
        ({"tokenizer_config": {"max_len": 70}}, 70),
        ({"config": LONGROPE | {"original_max_position_embeddings": 70}}, 70),
        (
            {
                "config": {
                    "max_position_embeddings": 9000,
                    "rope_parameters": {
                        "rope_type": "longrope",
                        "original_max_position_embeddings": 70,
                    },
                }
            },
            70,
        ),
    ],
)
def test_the_length_has_many_names(tmp_path, files, length):
    assert read(tmp_path, **files).max_length == length


def test_a_panic_of_the_library_is_a_load_error(tmp_path):
    broken = {"normalizer": {"type": "Precompiled", "precompiled_charsmap": None}}
    hub.write(tmp_path, tokenizer=json.loads(hub.tokenizer().to_str()) | broken)
    with pytest.raises(LoadError, match=r"tokenizer\.json is not a valid tokenizer"):
        read_tokenizer([tmp_path], read_config([]))


def test_marian_s_pieces_have_the_ids_of_its_vocabulary(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["ab c"]),
        model_writer=(model := io.BytesIO()),
        model_type="char",
        minloglevel=2,
    )
    (tmp_path / "source.spm").write_bytes(model.getvalue())
    pieces = ["</s>", "<unk>", ">>de<<", "\u2581", "b", "a", "\u2581Ja", "<pad>"]
    hub.write(tmp_path, vocab={piece: number for number, piece in enumerate(pieces)})
    setup = read_tokenizer([tmp_path], read_config([]))
    assert setup.vocabulary.encode([">>de<< ab  c</s>"]) == [[2, 3, 5, 4, 3, 1, 0]]
    assert setup.vocabulary.decode([7, 6, 5, 6, 0]) == "Jaa Ja"
    assert setup.frame == ([], [0])


KEYS = "added_tokens_decoder eos_token extra_special_tokens add_bos_token max_len 258"


@given(
    st.sampled_from(["tokenizer_config", "special_tokens_map", "added_tokens"]),
    st.dictionaries(st.sampled_from(KEYS.split()), json_values, max_size=2),
)
def test_any_file_is_read_or_refused(tmp_path_factory, name, values):
    with contextlib.suppress(LoadError):
        setup = read(tmp_path_factory.mktemp("any"), **{name: values})
        assert setup.vocabulary.encode(["<s>"]) == [[START]]
