"""Piper's voices: their files, their phonemes and their samples."""

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.config.hub.piper import Voice
from mlserver_onnx_openvino.core.errors import InvalidRequest, LoadError
from mlserver_onnx_openvino.native.library import instruction_set_for
from mlserver_onnx_openvino.tasks.voice.phonemes import Phonemizer
from tests.support import graphs, hub, voices
from tests.support.hub import texts
from tests.support.server import eventually, is_alive
from tests.support.voices import SAMPLES_PER_ID, needs_espeak

SPEAKERS = {"num_speakers": 3, "speaker_id_map": {"ada": 2}}


async def spoken(model, text, **parameters):
    return (await model.result({"text_input": texts(text)}, **parameters)).outputs[
        "audio"
    ]


async def test_a_voice_needs_no_settings_and_is_no_fallback(load_here, tmp_path):
    model = await load_here(None, voices.save(tmp_path / "m"))
    assert voices.symbols_in(await spoken(model, "a ?z"), "z") == "^_a_ _z_$"
    assert len(await spoken(model, "a", speed=2, voice="any")) == 5 * SAMPLES_PER_ID / 2
    placement = model.placement
    assert placement.provider_reason and not placement.fallback_reason
    assert placement.native_operators == instruction_set_for(True)


async def test_a_speaker_is_picked_by_name_or_number(load_here, tmp_path):
    model = await load_here(None, voices.save(tmp_path / "m", **SPEAKERS))
    for voice, symbols in (
        (None, "^_a_$"),
        ("1", "$^b^ "),
        (1, "$^b^ "),
        ("ada", " $c$,"),
    ):
        samples = await spoken(model, "a", voice=voice)
        assert voices.symbols_in(samples, symbols[2]) == symbols
    with pytest.raises(InvalidRequest, match=r"below 3, or one of .*ada"):
        await spoken(model, "a", voice="alloy")


async def test_a_long_sentence_is_streamed_in_pieces_that_end_with_a_clause(
    load_here, tmp_path
):
    model = await load_here(None, voices.save(tmp_path / "m"))
    clause = "az " * 60 + "z,"
    parts = [part.outputs["audio"] async for part in model.stream(clause * 3)]
    heard = [voices.symbols_in(part, "z").replace("_", "") for part in parts]
    assert heard == [f"^{clause}$"] * 3


async def test_a_renamed_graph_takes_the_only_file_of_no_other_graph(
    load_here, tmp_path
):
    folder = voices.save(tmp_path / "m")
    (folder / "voice.onnx").rename(folder / "model.onnx")
    assert (await load_here(None, folder)).backend.info.task.name == "text_to_speech"
    voices.save(folder)
    problem = (await load_here(None, folder)).backend.info.task_problem
    assert "needs model.onnx.json beside its graph" in problem


async def test_another_kind_of_voice_is_named_even_if_its_graph_fails(
    load_here, tmp_path
):
    broken = graphs.model(
        [graphs.node("Nothing", "x", "y")], [graphs.tensor("x")], [graphs.tensor("y")]
    )
    folder = hub.save(
        tmp_path / "m", broken, config={"model_type": "style_text_to_speech_2"}
    )
    with pytest.raises(LoadError, match="is for text to speech other than Piper's"):
        await load_here(None, folder)


def phonemizer(**changes):
    values = {
        "audio": {"sample_rate": 16000},
        "espeak": {"voice": "en"},
        "phoneme_id_map": {},
    }
    return Phonemizer(Voice(**values | changes))


@pytest.fixture(scope="module")
def phonemes_of():
    english = phonemizer()
    return lambda text: ["".join(sentence) for sentence in english.sentences(text)]


# Piper 1.8.0 gives these phonemes.
@needs_espeak
@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("Dr. Smith", ["dˈɒktə.", "smˈɪθ"]),
        (
            "two: three, four. Five! Six? Seven",
            ["tˈuː: θɹˈiː, fˈɔː.", "fˈaɪv!", "sˈɪks?", "sˈɛvən"],
        ),
        ("the end. and then more.", ["ðɪʲ ˈɛnd and ðˈɛn mˈɔː."]),
        ("--help -v en", ["hˈɛlp vˈiːʲ ˈɛn"]),
        ("3.14", ["θɹˈiː pɔɪnt wˈɒn fˈɔː"]),
    ],
)
def test_the_phonemes_are_piper_s(phonemes_of, text, sentences):
    assert phonemes_of(text) == sentences


@needs_espeak
def test_a_text_is_never_markup(phonemes_of):
    # As espeak-ng's own notation, this would be "thin".
    assert "θ" not in phonemes_of("[[TIn]]")[0]
    assert "bɹˈeɪk" in phonemes_of('<break time="3s"/>')[0]
    assert phonemes_of("red\0green \x0150S") == phonemes_of("red green 50S")


@needs_espeak
@given(st.text(st.sampled_from('aB7 \n.,!?"(-—…é日🙂'), max_size=30))
def test_no_text_changes_the_phonemes_of_the_next(phonemes_of, text):
    phonemes_of(text)
    assert phonemes_of("Five! Six") == ["fˈaɪv!", "sˈɪks"]


@needs_espeak
def test_a_lost_espeak_is_started_again():
    before = set(psutil.Process().children())
    english = phonemizer()
    (worker,) = set(psutil.Process().children()) - before
    worker.kill()
    eventually(lambda: not is_alive(worker))
    assert english.sentences("two") == [list("tˈuː")]


def test_without_espeak_the_error_says_how_to_install_it(tmp_path, monkeypatch):
    hiding = "import ctypes.util\nctypes.util.find_library = lambda name: None\n"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(LoadError, match="apt-get install espeak-ng"):
        phonemizer()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"phoneme_type": "pinyin"}, "lacks the phoneme_type 'pinyin'"),
        ({"espeak": {"voice": "ar"}}, "Arabic"),
        ({"espeak": {"voice": "../a"}}, "names no `espeak.voice`"),
        pytest.param(
            {"espeak": {"voice": "zzz"}}, "no voice 'zzz'", marks=needs_espeak
        ),
    ],
)
def test_a_kind_of_voice_that_we_lack_is_refused(changes, words):
    with pytest.raises(LoadError, match=words):
        phonemizer(**changes)


def test_a_vowel_cluster_is_one_phoneme():
    letters = phonemizer(phoneme_type="text", vowel_clusters=[["a", "i"]])
    assert letters.sentences("aia") == [["ai", "a"]]
