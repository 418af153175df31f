"""Speech from text, times of words and streamed transcripts, with OpenAI's client."""

import base64
import io
import json

import av
import numpy as np
import openai
import pytest
import requests
from huggingface_hub import InferenceClient

from tests.support import hub, voices, whisper
from tests.support.server import Server

# Each piece has 182 characters, and each character two ids.
LONG = ("az " * 60 + "z,") * 3
LONG_SECONDS = 3 * (2 * 182 + 3) * voices.SAMPLES_PER_ID / voices.RATE
WORD = whisper.syllables(whisper.LOW, seconds=1)
PAUSE = np.zeros(whisper.RATE)
THREE_WORDS = whisper.encoded(np.concatenate([WORD, PAUSE] * 3))


@pytest.fixture(scope="module", params=["fast", "stock"])
def served(tmp_path_factory, request):
    root = tmp_path_factory.mktemp("voices")
    voices.save(root / "voice")
    if request.param == "fast":
        whisper.save(root / "whisper", alignment_heads=[[0, 1], [0, 3]])
        whisper.save(root / "stale", alignment_heads=[[5, 1]])
        whisper.save(root / "headless")
        voices.save(root / "chinese", phoneme_type="pinyin")
        hub.save(
            root / "kokoro",
            hub.classifier(),
            config={"model_type": "style_text_to_speech_2"},
        )
    with Server(root, openvino_server=request.param) as server:
        yield server.wait()


once = pytest.mark.parametrize("served", ["fast"], indirect=True)


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="-", max_retries=0) as made:
        yield made


def speak(client, text, **options):
    return client.audio.speech.create(
        **{"model": "voice", "voice": "alloy"} | options, input=text
    )


@once
@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("mp3", "mp3"),
        ("opus", "opus"),
        ("aac", "aac"),
        ("flac", "flac"),
        ("wav", "pcm_s16le"),
    ],
)
def test_each_format_holds_all_of_the_speech(client, name, codec):
    reply = speak(client, LONG, response_format=name)
    with av.open(io.BytesIO(reply.content)) as file:
        assert file.streams.audio[0].codec.canonical_name == codec
        seconds = sum(
            frame.samples / frame.sample_rate for frame in file.decode(audio=0)
        )
    assert seconds == pytest.approx(LONG_SECONDS, abs=0.15)
    assert reply.response.headers["content-type"].startswith("audio/")


def test_pcm_has_24_khz_whether_it_comes_as_bytes_or_as_events(client):
    pcm = speak(client, LONG, response_format="pcm", speed=2).content
    assert len(pcm) / 2 / 24000 == pytest.approx(LONG_SECONDS / 2)
    lines = speak(
        client, LONG, response_format="pcm", speed=2, stream_format="sse"
    ).text
    *deltas, done = (json.loads(line[6:]) for line in lines.splitlines() if line)
    assert len(deltas) == 3 and done["type"] == "speech.audio.done"
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == pcm


def test_a_file_whose_later_sentence_fails_is_broken_off(served):
    body = {"input": LONG + voices.BROKEN * 250, "response_format": "wav"}
    with pytest.raises(requests.RequestException):
        served.post("/v1/audio/speech", json=body | {"model": "voice"})
    events = served.post(
        "/v1/audio/speech", json=body | {"stream_format": "sse", "model": "voice"}
    )
    assert "speech.audio.delta" in events.text and "NaN" in events.text[-200:]


@once
def test_v2_and_the_inference_client_get_speech_too(served):
    reply = served.post("/v2/models/voice/generate", json={"text_input": "z"}).json()
    assert voices.symbols_in(np.array(reply["audio"]), "z") == "^_z_$"
    assert reply["sample_rate"] == voices.RATE
    stream = served.post("/v2/models/voice/generate_stream", json={"text_input": LONG})
    assert stream.text.count("data: ") == 3
    assert (
        InferenceClient(f"{served.url}/models/voice").text_to_speech("a")[:4] == b"fLaC"
    )


@once
@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (" ", {}, "is empty"),
        ("?!", {}, "nothing that this voice can speak"),
        ("a" * 4097, {}, "over the limit of 4096"),
        ("a", {"speed": 5}, "'speed'"),
        ("a", {"instructions": "Whisper."}, "cannot follow"),
        ("a", {"model": "chinese"}, "lacks the phoneme_type 'pinyin'"),
        ("a", {"model": "kokoro"}, "other than Piper's"),
        ("a", {"model": "whisper"}, "not text_to_speech"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_speech_is_refused_with_the_cause(client, text, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        speak(client, text, **options)


def with_words(client, model, **options):
    return client.audio.transcriptions.create(
        model=model,
        file=THREE_WORDS,
        response_format="verbose_json",
        timestamp_granularities=["word", "segment"],
        **options,
    )


@once
def test_a_word_ends_where_the_attention_leaves_its_last_token(client, served):
    heard = with_words(client, "whisper")
    assert [word.word for word in heard.words] == heard.text.split()
    starts = [segment.seek / 100 for segment in heard.segments]
    assert [word.start for word in heard.words] == starts and starts[-1] > 3
    # The word's last token is at position 7, so it is heard from frame 52 on.
    assert heard.words[0].end == pytest.approx(52 * 0.02, abs=0.03)
    chunks = (
        InferenceClient(f"{served.url}/models/whisper")
        .automatic_speech_recognition(
            THREE_WORDS, extra_body={"return_timestamps": "word"}
        )
        .chunks
    )
    assert [chunk.timestamp for chunk in chunks] == [
        [w.start, w.end] for w in heard.words
    ]


@once
def test_a_model_without_its_heads_still_transcribes_but_times_no_words(client):
    for model, words in (
        ("headless", "has no `alignment_heads`"),
        ("stale", "lacks the heads"),
    ):
        assert client.audio.transcriptions.create(model=model, file=THREE_WORDS).text
        with pytest.raises(openai.BadRequestError, match=words):
            with_words(client, model)


@once
def test_a_streamed_transcript_adds_up_to_the_whole_one(client):
    asking = {"model": "whisper", "file": THREE_WORDS}
    *deltas, done = client.audio.transcriptions.create(stream=True, **asking)
    assert len(deltas) >= 3 and "".join(event.delta for event in deltas) == done.text
    assert {event.type for event in deltas} == {"transcript.text.delta"}
    assert done.type == "transcript.text.done" and done.text.startswith("aé aé aé")
    assert client.audio.transcriptions.create(**asking).text == done.text
