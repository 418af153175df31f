"""Writes a transcript's segments as SubRip or WebVTT subtitles."""

import html
import itertools
import re
from collections.abc import Sequence

from ...tasks.speech.transcript import Segment


def subtitles(segments: Sequence[Segment], file_format: str) -> str:
    """No text can end its cue, start another, or be taken for markup."""
    spoken = [segment for segment in segments if segment.text.strip()]
    if file_format == "vtt":
        return "WEBVTT\n\n" + "".join(map(_vtt_cue, spoken))
    return "".join(itertools.starmap(_srt_cue, enumerate(spoken, 1)))


def _vtt_cue(segment: Segment) -> str:
    text = html.escape(_one_line(segment.text), quote=False)
    return f"{_times(segment, '.')}\n{text}\n\n"


def _srt_cue(number: int, segment: Segment) -> str:
    text = re.sub("-+>", "->", _one_line(segment.text))
    return f"{number}\n{_times(segment, ',')}\n{text}\n\n"


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _times(segment: Segment, decimal_mark: str) -> str:
    start = _timestamp(segment.start, decimal_mark)
    end = _timestamp(segment.end, decimal_mark)
    return f"{start} --> {end}"


def _timestamp(time: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
