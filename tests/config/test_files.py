"""Which of a folder's files are served, and which may not be read."""

import pytest

from mlserver_onnx_openvino.config.files import ModelFiles, choose_files
from mlserver_onnx_openvino.config.triton.reader import read_pbtxt
from mlserver_onnx_openvino.config.versions import is_version, version_key
from mlserver_onnx_openvino.core.errors import LoadError
from tests.support import graphs

PAIR = ["encoder_model", "decoder_model_merged"]


def variants(*suffixes):
    return [name + suffix for suffix in suffixes for name in PAIR]


def chosen(folder, names):
    for name in names:
        (folder / f"{name}.onnx").touch()
    return [file.stem for file in choose_files(folder)]


@pytest.mark.parametrize(
    ("names", "served"),
    [
        (variants("_quantized"), variants("_quantized")),
        (variants("", "_q4", "_fp16"), PAIR),
        (["encoder_model", "decoder_model_merged_q4"],) * 2,
        (["net", "net_int8", "net_O2"], ["net"]),
        (["decoder_model_merged", "decoder_model_merged_q4"], ["decoder_model_merged"]),
    ],
)
def test_of_several_variants_the_plain_one_is_served(tmp_path, names, served):
    assert chosen(tmp_path, names) == served


@pytest.mark.parametrize(
    "names", [variants("_q4", "_fp16"), ["model_q4", "model_fp16"], ["net", "net_head"]]
)
def test_without_a_plain_variant_they_are_listed(tmp_path, names):
    with pytest.raises(LoadError) as raised:
        chosen(tmp_path, names)
    assert all(f"{name}.onnx" in str(raised.value) for name in names)


@pytest.mark.parametrize(
    "name", ["1_backup", "2-old", "v1.2.orig", "3_copy_2", "1bak", "1_Pooling"]
)
def test_a_copy_is_no_version(name):
    assert not is_version(name)


def test_a_word_makes_a_version_older_than_its_numbers_alone():
    names = ["1-golden", "1", "1.post1", "1.1", "2-oldest"]
    assert all(map(is_version, names))
    assert sorted(set(names), key=version_key) == names


@pytest.mark.parametrize(
    "field",
    [
        f'output {{ name: "y" label_filename: "{name}" }}'
        for name in ("/etc/hostname", "../secret", "link")
    ]
    + ['default_model_filename: "../secret"'],
)
def test_a_config_names_no_file_outside_its_folder(tmp_path, field):
    (tmp_path / "secret").write_text("a")
    (home := tmp_path / "m").mkdir()
    (home / "link").symlink_to("../secret")
    (home / "config.pbtxt").write_text(field)
    with pytest.raises(LoadError, match="outside the model's folder"):
        read_pbtxt(home / "config.pbtxt")


@pytest.mark.parametrize("name", ["labels.txt", "chat_template.jinja"])
def test_text_that_reaches_callers_is_not_read_through_a_link(tmp_path, name):
    graphs.save(tmp_path / "m/1", graphs.adder(1))
    (link := tmp_path / "m/1" / name).symlink_to("../shared.txt")
    assert ModelFiles.locate(tmp_path / "m", "1").model.name == "model.onnx"
    link.unlink()
    link.symlink_to("../../secret")
    with pytest.raises(LoadError, match="outside the model's folder"):
        ModelFiles.locate(tmp_path / "m", "1")
