"""Text models as people hand them over must convert to the very same bytes as the clean file."""

import re

import pytest

import mconv
from helpers.ir_models import save, small_net
from helpers.ncnn_models import SMALL_NET, with_weights
from helpers.text_forms import FORMS, SAVED, numbered
from mconv.workflows.batches.options_file import options_by_model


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


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("start", ["clean.txt", "clean.json"])
def test_saved_pipeline(form, start, tmp_path):
    (tmp_path / "clean.txt").write_text("7 0.5 a.bin\nseg.vdnn data out\n512 2\nday_a.xml in out\nday_b.onnx in out\n")
    mconv.export_pipeline(tmp_path / "clean.txt", tmp_path / "clean.json")
    # Numbers on the lines right above a descriptor are its own.
    saved = FORMS[form]((tmp_path / start).read_text()).replace(b"\n1\n2\n3\n", b"\n")
    (source := tmp_path / f"我的 {start}".upper()).write_bytes(saved)
    mconv.export_pipeline(source, tmp_path / "again.JSON")
    assert (tmp_path / "again.JSON").read_bytes() == (tmp_path / "clean.json").read_bytes()


@pytest.mark.parametrize("form", SAVED)
def test_saved_batch_options(form, tmp_path):
    path = tmp_path / "我的 OPTIONS.TOML"
    path.write_bytes(FORMS[form]('version = 1\n[models."*.xml"]\nprecision = "fp16"\n'))
    assert options_by_model(path, ["a.xml", "b.onnx"])[0] == {"a.xml": {"precision": "fp16"}, "b.onnx": {}}


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_names_survive_every_unicode_encoding(encoding, bom, tmp_path):
    (path := tmp_path / "net.param").write_bytes(f"{bom}7767517\r\n1 1\r\nInput a 0 1 größe图 0=4\r\n".encode(encoding))
    assert mconv.inspect(path).inputs[0].name == "größe图"


def test_xml_in_a_code_page_is_refused_where_that_changes_the_model(tmp_path):
    path = save(tmp_path / "model.xml", small_net, [(1, 3, 9, 12)])
    content, inputs = path.read_text(), mconv.inspect(path).inputs
    path.write_text(content.replace("<layers>", "<layers><!-- größe -->"), encoding="cp1252")
    assert mconv.inspect(path).inputs == inputs
    path.write_text(content.replace('<net name="', '<net name="größe'), encoding="cp1252")
    with pytest.raises(mconv.ModelError, match="line 2: the text is not UTF-8\nhint: save the file as UTF-8"):
        mconv.inspect(path)
