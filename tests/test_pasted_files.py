"""Text models as people hand them over must convert to the very same bytes as the clean file."""

import re

import pytest

import mconv
from support.ir_models import save, small_net
from support.ncnn_models import SMALL_NET, with_weights


def numbered(text, separator, end="\n"):
    return "".join(f"{number}{separator}{line}{end}" for number, line in enumerate(text.splitlines(), 1))


FORMS = {
    "title above": lambda text: f"models/net at main\n82 lines (82 loc) · 18.4 KB\n1\n2\n3\n{text}".encode(),
    "footer": lambda text: f"{text}\n© 2026 Example, Inc.\nTerms Privacy\n".encode(),
    "code fence": lambda text: f"```\n{text}```\n".encode(),
    "one line": lambda text: " ".join(text.split()).encode(),
    "line numbers": lambda text: numbered(text, "  ").encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: text.replace("\n", "\n\n").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-le"),
    "hard spaces": lambda text: text.replace(" ", "\xa0").encode(),
}


@pytest.fixture(params=["ncnn", "ir"])
def clean(request, tmp_path):
    return (
        with_weights(tmp_path, SMALL_NET)
        if request.param == "ncnn"
        else save(tmp_path / "model.xml", small_net, [(1, 3, 9, 12)])
    )


def pasted(clean, data):
    path = clean.with_name(f"{clean.name}.txt")
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("form", FORMS)
def test_form(form, clean, tmp_path):
    wanted = mconv.convert(clean, tmp_path / "clean.onnx", check=False).files[0].read_bytes()
    conversion = mconv.convert(
        pasted(clean, FORMS[form](clean.read_text())), tmp_path / "pasted.onnx", check=form in ("one line", "UTF-16")
    )
    assert (conversion.status, conversion.files[0].read_bytes()) == ("ok", wanted)


def test_what_was_skipped_is_said_in_one_line(clean, tmp_path):
    (note,) = mconv.convert(
        pasted(clean, FORMS["title above"](clean.read_text())), tmp_path / "out.onnx", check=False
    ).notes
    assert re.fullmatch(r"model\.\w+\.txt: skipped \d lines above the (magic number|model)", note)


def test_xml_with_glued_line_numbers_that_is_cut_off(tmp_path):
    clean = save(tmp_path / "model.xml", small_net, [(1, 3, 9, 12)])
    text = numbered(clean.read_text(), "", end="")
    whole = pasted(clean, f"owner/model\n43.4k\n{text}".encode())
    assert mconv.convert(whole, tmp_path / "out.onnx").status == "ok"
    cut = pasted(clean, text[: text.index("</dim>", text.index('<layer id="4"'))].encode())
    with pytest.raises(mconv.ModelError, match=r"ends inside layer 4 .* and has no edges"):
        mconv.convert(cut, tmp_path / "out.onnx")
    assert [layer.number for layer in mconv.inspect(cut).layers] == ["0", "1", "2", "3", "4"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"<!DOCTYPE html><html><body>model</body></html>", "web page"),
        (bytes(range(256)), "is not an OpenVINO IR, ncnn or ONNX model"),
        (b"\x08\x08\x12\x04test\x3a\xff\x7f\x0a", "cut off or damaged"),
        (b"7767517\n3 3\nInput a 0 1 a\nReLU b 1 1 a b\nReLU c 1", 'line 5: layer 3 of 3 cannot be read at "ReLU"'),
        (b"7767517\n2 2\nInput a 0 1 a\nReLU b 1 1 a b 0=0,5.1.2\n", 'line 4, layer "ReLU b": "5.1.2"'),
        (b'<net name="old" version="7"><layers><layer id="0" type="Input"/></layers></net>', "is IR v7"),
    ],
)
def test_what_is_no_model(content, words, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(mconv.ModelError) as caught:
        mconv.convert(tmp_path / "file", tmp_path / "out.onnx")
    assert words in str(caught.value)
