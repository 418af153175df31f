"""Names the kinds of model for which we have no task."""

from collections.abc import Collection

from .model_config import Config

_OTHER_VOICES = "text to speech other than Piper's"
# By a part of the architecture's name.
_BY_ARCHITECTURE = {
    "ForMaskedLM": "filling in masked words",
    "ForMultipleChoice": "multiple choice",
    "ForCTC": "speech recognition by CTC",
    "ForAudio": "audio classification",
    "ForXVector": "speaker vectors",
    "ForTextToSpeech": _OTHER_VOICES,
    "VitsModel": _OTHER_VOICES,
    "Segmentation": "image segmentation",
    "ForDepthEstimation": "depth estimation",
    "ForImageSuperResolution": "upscaling images",
    "ForPoseEstimation": "pose estimation",
    "ForVideoClassification": "video classification",
    "VisionEncoderDecoderModel": "image to text",
}
_AUDIO_KINDS = frozenset({"input_values", "input_features"})
_IMAGE_KINDS = frozenset({"pixel_values", "flattened_patches"})


def other_kind(config: Config, inputs: Collection[str] = ()) -> str | None:
    """For a model that no task has claimed. `inputs` are those of all its graphs."""
    names = set(inputs)
    has_decoder = "encoder_hidden_states" in inputs
    for head, kind in _BY_ARCHITECTURE.items():
        if config.is_for(head):
            return kind
    # Kokoro has this type, and names no architecture.
    if config.model_type == "style_text_to_speech_2":
        return _OTHER_VOICES
    if names & _AUDIO_KINDS and config.model_type != "whisper":
        return (
            "speech recognition other than Whisper's"
            if has_decoder
            else "audio understanding"
        )
    if names & _IMAGE_KINDS and "input_ids" in names:
        return "image to text" if has_decoder else "images together with text"
    return (
        "generating from embeddings, such as an image's"
        if "inputs_embeds" in names
        else None
    )
