"""What a Whisper folder says of its audio, its special tokens and its languages."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from .folder import HubFile, find, parse
from .generation_config import FILE as GENERATION_FILE
from .processors import FILE as PROCESSOR_FILE

_NAMES = """
af afrikaans,am amharic,ar arabic,as assamese,az azerbaijani,ba bashkir,be belarusian
bg bulgarian,bn bengali,bo tibetan,br breton,bs bosnian,ca catalan,cs czech,cy welsh
da danish,de german,el greek,en english,es spanish,et estonian,eu basque,fa persian
fi finnish,fo faroese,fr french,gl galician,gu gujarati,ha hausa,haw hawaiian,he hebrew
hi hindi,hr croatian,ht haitian creole,hu hungarian,hy armenian,id indonesian
is icelandic,it italian,ja japanese,jw javanese,ka georgian,kk kazakh,km khmer
kn kannada,ko korean,la latin,lb luxembourgish,ln lingala,lo lao,lt lithuanian
lv latvian,mg malagasy,mi maori,mk macedonian,ml malayalam,mn mongolian,mr marathi
ms malay,mt maltese,my myanmar,ne nepali,nl dutch,nn nynorsk,no norwegian,oc occitan
pa punjabi,pl polish,ps pashto,pt portuguese,ro romanian,ru russian,sa sanskrit
sd sindhi,si sinhala,sk slovak,sl slovenian,sn shona,so somali,sq albanian,sr serbian
su sundanese,sv swedish,sw swahili,ta tamil,te telugu,tg tajik,th thai,tk turkmen
tl tagalog,tr turkish,tt tatar,uk ukrainian,ur urdu,uz uzbek,vi vietnamese,yi yiddish
yo yoruba,yue cantonese,zh chinese
"""
# The key is the language's code. transformers and OpenAI use the names too.
LANGUAGES = {
    code: name
    for entry in _NAMES.strip().replace("\n", ",").split(",")
    for code, _, name in [entry.partition(" ")]
}
# Whisper's code for each way to write a language.
_CODES = {
    **{code: code for code in LANGUAGES},
    **{name: code for code, name in LANGUAGES.items()},
    # Other codes of ISO 639, present and former.
    **{"nb": "no", "jv": "jw", "fil": "tl", "cmn": "zh", "zh-yue": "yue"},
    **{"iw": "he", "in": "id", "ji": "yi", "mo": "ro"},
    # The other names that OpenAI's decoder takes.
    **{"burmese": "my", "castilian": "es", "flemish": "nl", "haitian": "ht"},
    **{"letzeburgesch": "lb", "mandarin": "zh", "moldavian": "ro", "moldovan": "ro"},
    **{"panjabi": "pa", "pushto": "ps", "sinhalese": "si", "valencian": "ca"},
}


class Extractor(HubFile):
    """The feature extractor's settings. The defaults are those of every Whisper."""

    sampling_rate: PositiveInt = 16000
    n_fft: PositiveInt = 400
    hop_length: PositiveInt = 160


class Speech(HubFile):
    is_multilingual: bool | None = None
    max_initial_timestamp_index: NonNegativeInt | None = None
    # A model that was tuned for one language or task names it in one of these ways.
    language: str | None = None
    task: str | None = None
    forced_decoder_ids: tuple[tuple[int, int | None], ...] = ()
    # Each is a layer of the decoder, and one of its heads that follows the audio.
    alignment_heads: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = ()


def read_whisper(folders: Sequence[Path]) -> tuple[Extractor, Speech]:
    path = find(folders, GENERATION_FILE) or find(folders, "config.json")
    return parse(Extractor, find(folders, PROCESSOR_FILE)), parse(Speech, path)


def language_code(language: str) -> str:
    """Takes a code, a tag such as `en-US`, a name or a token, in any case.

    An unknown one stays as it is.
    """
    word = language.strip().strip("<|>").lower().replace("_", "-")
    primary_subtag = word.partition("-")[0]
    return _CODES.get(word) or _CODES.get(primary_subtag, word)
