import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mlserver_onnx_openvino.generation.text.detokenizer import Detokenizer, Stops
from tests.support import generators

BYTE_FALLBACK = generators.tokenizer()
BYTE_LEVEL = Tokenizer(
    models.BPE({c: i for i, c in enumerate(pre_tokenizers.ByteLevel.alphabet())}, [])
)
BYTE_LEVEL.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
BYTE_LEVEL.decoder = decoders.ByteLevel()
PIECES = ["▁a", "b", "▁", "▁.", "▁n", "'", "t", "▁'", "s", "ve", "<pad>"]
SENTENCE_PIECE = Tokenizer(models.WordLevel({p: i for i, p in enumerate(PIECES)}, "b"))
SENTENCE_PIECE.decoder = decoders.Metaspace()
SENTENCE_PIECE.add_special_tokens(["<pad>"])
piece_ids = st.lists(st.integers(0, len(PIECES) - 1), max_size=12)
words = st.text("ab é日🙂\n", max_size=12)


def pieces(tokenizer, tokens, is_cut=False, **options):
    stream, found = Detokenizer(tokenizer.decode, **options), []
    for token in tokens:
        found.append(stream.add(token))
        if stream.has_stopped:
            break
    return [*found, stream.finish(is_cut)]


@pytest.mark.parametrize("tokenizer", [BYTE_FALLBACK, BYTE_LEVEL])
@given(prompt=words, text=words)
def test_each_character_comes_whole_as_soon_as_it_can(tokenizer, prompt, text):
    before, tokens = (tokenizer.encode(part).ids for part in (prompt, text))
    found = pieces(tokenizer, tokens, prompt=before)
    assert list(filter(None, found)) == list(text) and found[-1] == ""


@given(prompt=piece_ids, tokens=piece_ids)
def test_the_text_continues_the_prompt(prompt, tokens):
    prompt = [0, *prompt[:5]]
    whole = SENTENCE_PIECE.decode(prompt + tokens)
    found = pieces(SENTENCE_PIECE, tokens, prompt=prompt)
    assert SENTENCE_PIECE.decode(prompt) + "".join(found) == whole


@given(piece_ids)
def test_spaces_are_cleaned_up_as_in_the_whole_text(tokens):
    whole = SENTENCE_PIECE.decode(tokens)
    for spaced in (" .", " ' ", " n't", " 's", " 've"):
        whole = whole.replace(spaced, spaced.strip())
    assert "".join(pieces(SENTENCE_PIECE, tokens, cleans_up_spaces=True)) == whole


@given(
    st.text("abé", max_size=12),
    st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
)
def test_the_text_ends_before_the_first_stop_to_be_completed(text, stops):
    ends = (
        text[: end - max(map(len, met))]
        for end in range(len(text) + 1)
        if (met := [stop for stop in stops if text[:end].endswith(stop)])
    )
    found = pieces(BYTE_FALLBACK, text.encode(), stops=Stops(stops))
    assert "".join(found) == next(ends, text)


def test_half_a_character_is_dropped_only_when_the_text_was_cut():
    half = BYTE_LEVEL.encode("a🙂").ids[:-1]
    assert "".join(pieces(BYTE_LEVEL, half, is_cut=True)) == "a"
    assert "".join(pieces(BYTE_LEVEL, half)) == "a\ufffd"


@pytest.mark.parametrize(
    ("stop", "text"), [("</s>", "a"), ("a</s>b", ""), ("</s>c", "ab"), ("<s>", "ab")]
)
def test_a_stop_may_hold_a_special_token(stop, text):
    stops = Stops.of([stop], {generators.START: "<s>", generators.END: "</s>"})
    tokens = [ord("a"), generators.END, ord("b")]
    assert "".join(pieces(generators.tokenizer(), tokens, stops=stops)) == text
