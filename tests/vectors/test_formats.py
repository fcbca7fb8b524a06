import errno
import json
import os
import pickle
import struct
import zipfile
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from steerlens.errors import FileError, InputError
from steerlens.vectors import VectorSet, load_vectors

both_formats = pytest.mark.parametrize("name", ["v.safetensors", "v.gguf"])


def write_gguf(path, tensors, architecture="controlvector", raw_dtype=None):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_array("notes", [1, 2])
    for name, data in tensors.items():
        writer.add_tensor(name, data, raw_dtype=raw_dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", ["v.safetensors", "new/folder/v.GGUF", "no_ending"])
def test_every_field_survives_a_round_trip(vectors, tmp_path, name):
    vectors.save(tmp_path / name)
    loaded = load_vectors(tmp_path / name)
    assert (loaded, loaded.n_layers) == (vectors, 12)
    assert dict(load_vectors(str(tmp_path / name), layer=-2)) == {10: vectors[10]}


def test_one_vector_keeps_a_negative_layer(make, tmp_path):
    make(-1).save(tmp_path / "v.safetensors")
    assert dict(load_vectors(tmp_path / "v.safetensors")) == {-1: make(-1)}
    with pytest.raises(InputError, match="n_layers"):
        make(-1).save(tmp_path / "v.gguf")


def test_plain_safetensors_reads_our_file(vectors, tmp_path):
    vectors.save(tmp_path / "v.safetensors")
    assert load_file(tmp_path / "v.safetensors")["layer_9"].equal(vectors[9].values)


@both_formats
def test_a_newer_version_is_refused(vec, tmp_path, name):
    path = tmp_path / name
    vec.save(path)
    before = path.read_bytes()
    path.write_bytes(before.replace(b': 3, \\"n_l', b': 4, \\"n_l').replace(b'n": 3,', b'n": 4,'))
    with pytest.raises(FileError, match=r"version 4.*Upgrade"):
        load_vectors(path)


def test_a_header_that_omits_a_tensor_is_refused(vectors, tmp_path):
    vectors.save(tmp_path / "v.safetensors")
    with safe_open(tmp_path / "v.safetensors", "pt") as file:
        header = json.loads(file.metadata()["steerlens"])
    del header["vectors"][0]
    tensors = load_file(tmp_path / "v.safetensors")
    save_file(tensors, tmp_path / "w.safetensors", {"steerlens": json.dumps(header)})
    with pytest.raises(FileError, match="does not list the tensor 'layer_2'"):
        load_vectors(tmp_path / "w.safetensors")


@both_formats
def test_a_failed_save_keeps_the_old_file(vec, tmp_path, monkeypatch, name):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    vec.save(tmp_path / name)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(FileError, match="No space"):
        (-vec).save(tmp_path / name)
    assert load_vectors(tmp_path / name)[9] == vec
    assert [file.name for file in tmp_path.iterdir()] == [name]


def test_misleading_destinations_are_refused(vec, tmp_path):
    with pytest.raises(FileError, match="lose the block"):
        vec.save(tmp_path / "v.pt")
    with pytest.raises(FileError, match="is a folder"):
        vec.save(tmp_path)
    with pytest.raises(InputError, match=r"only for \.gguf"):
        vec.save(tmp_path / "v.safetensors", drop_block_0=True)


def test_the_studys_layout(tmp_path):
    tensors = {}
    for layer in range(12):
        tensors[f"layer_{layer}"] = torch.arange(768.0) + layer
        tensors[f"layer_{layer}_std"] = torch.full((768,), layer + 0.5)
        tensors[f"resid_norm_{layer}"] = torch.tensor([layer + 20.0])
    metadata = {
        "model": "openai-gpt (GPT-1, 2018)",
        "method": "mean difference, last token",
        "positive_minus_negative": "true",
    }
    save_file(tensors, tmp_path / "v.safetensors", metadata)
    vectors = load_vectors(tmp_path / "v.safetensors")
    last = vectors[-1]
    assert list(vectors) == list(range(12))
    assert last.values.equal(tensors["layer_11"]) and last.std.equal(tensors["layer_11_std"])
    assert (last.resid_norm, last.model, last.architecture) == (31, "gpt1", "openai-gpt")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"wte.weight": torch.ones(2, 2)}, "'wte.weight'"),
        ({}, "no vectors"),
        ({"layer_1": torch.tensor([torch.nan])}, "NaN"),
        ({"layer_1": torch.ones(2), "layer_2": torch.ones(3)}, "widths"),
    ],
)
def test_other_safetensors_files_are_refused(tmp_path, tensors, message):
    save_file(tensors, tmp_path / "v.safetensors")
    with pytest.raises(FileError, match=message):
        load_vectors(tmp_path / "v.safetensors")


def test_our_gguf_is_what_llama_cpp_expects(vectors, tmp_path):
    vectors.save(tmp_path / "v.gguf")
    reader = gguf.GGUFReader(tmp_path / "v.gguf")
    assert reader.fields["general.architecture"].contents() == "controlvector"
    assert reader.fields["controlvector.model_hint"].contents() == "openai-gpt"
    assert reader.fields["controlvector.layer_count"].contents() == 3
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32"}
    assert {tensor.name: tensor.data.tolist() for tensor in reader.tensors} == {
        f"direction.{layer}": vectors[layer].values.tolist() for layer in (2, 9, 10)
    }


def test_block_0_leaves_a_gguf_only_on_purpose(make, tmp_path):
    vectors, path = VectorSet([make(0), make(1)]), tmp_path / "v.gguf"
    with pytest.raises(InputError, match="drop_block_0=True"):
        vectors.save(path)
    with pytest.raises(InputError, match="no other block"):
        vectors[0].save(path, drop_block_0=True)
    assert not path.exists()
    vectors.save(path, drop_block_0=True)
    assert dict(load_vectors(path)) == {1: make(1)}


def test_repeng_and_steerlens_read_each_others_gguf(vectors, make, tmp_path, monkeypatch):
    # repeng 0.4 names np.float_, which NumPy 2 removed, in its type annotations.
    monkeypatch.setattr(np, "float_", np.float64, raising=False)
    repeng = pytest.importorskip("repeng")
    vectors.save(tmp_path / "ours.gguf")
    theirs = repeng.ControlVector.import_gguf(tmp_path / "ours.gguf")
    expected = {layer: vector.values.tolist() for layer, vector in vectors.items()}
    assert theirs.model_type == "openai-gpt"
    assert {layer: data.tolist() for layer, data in theirs.directions.items()} == expected
    theirs.export_gguf(tmp_path / "theirs.gguf")
    back = load_vectors(tmp_path / "theirs.gguf")
    assert {layer: vector.values.tolist() for layer, vector in back.items()} == expected
    make(architecture=None).save(tmp_path / "bare.gguf")
    assert list(repeng.ControlVector.import_gguf(tmp_path / "bare.gguf").directions) == [9]


def test_a_real_gguf_from_another_tool(shared):
    path = shared / "files" / "happy_diffmean.gguf"
    vectors = load_vectors(path)
    assert list(vectors) == list(range(28))
    assert (vectors[0].architecture, vectors[0].model) == ("qwen2.5", None)
    # The file ends with its tensors' bytes, in block order.
    stored = np.frombuffer(path.read_bytes()[-28 * 1536 * 4 :], "<f4").reshape(28, 1536)
    np.testing.assert_array_equal([vector.values for vector in vectors.values()], stored)


def test_gguf_files_that_are_not_control_vectors(tmp_path):
    path, ones = tmp_path / "v.gguf", np.ones(4, "f4")
    with pytest.raises(FileError, match="not a model"):
        load_vectors(write_gguf(path, {"direction.1": ones}, "llama"))
    with pytest.raises(FileError, match=r"'mean\.1'"):
        load_vectors(write_gguf(path, {"direction.1": ones, "mean.1": ones}))
    bfloat16 = gguf.GGMLQuantizationType.BF16
    with pytest.raises(FileError, match="BF16"):
        load_vectors(write_gguf(path, {"direction.1": np.ones(8, "u1")}, raw_dtype=bfloat16))


def test_a_damaged_gguf_array_length_ends_in_an_error(tmp_path):
    path = write_gguf(tmp_path / "v.gguf", {"direction.1": np.ones(4, "f2")})
    assert load_vectors(path)[1].values.tolist() == [1] * 4
    intact, damaged = (struct.pack("<Qii", length, 1, 2) for length in (2, 2**60))
    path.write_bytes(path.read_bytes().replace(intact, damaged))
    with pytest.raises(FileError, match="truncated or damaged"):
        load_vectors(path)


@pytest.mark.parametrize("shape", [(3,), (1, 1, 3)])
@pytest.mark.parametrize("name", ["vec_layer_13.pt", "v.npy"])
def test_a_bare_tensor_needs_its_layer(tmp_path, name, shape):
    path, data = tmp_path / name, torch.tensor([1, -2, 0.5], dtype=torch.half).reshape(shape)
    torch.save(data, path) if name.endswith(".pt") else np.save(path, data.numpy())
    assert load_vectors(path, layer=13)[13].values.tolist() == [1, -2, 0.5]
    with pytest.raises(FileError, match="layer=N"):
        load_vectors(path)


def test_a_tensor_saved_from_cuda_loads_on_the_cpu(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        torch.save(torch.ones(2), tmp_path / "v.pt")
    assert b"cuda:7" in (tmp_path / "v.pt").read_bytes()
    assert load_vectors(tmp_path / "v.pt", layer=0)[0].values.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("data", "message"),
    [({"a": torch.ones(2), "b": 1}, "'a', 'b'.*key="), (torch.ones(3, 2), r"\[3, 2\].*row=")],
)
def test_a_pt_file_must_hold_one_vector(tmp_path, data, message):
    torch.save(data, tmp_path / "v.pt")
    with pytest.raises(FileError, match=message):
        load_vectors(tmp_path / "v.pt", layer=1)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_pickled_objects_are_refused_and_never_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(MakesAFolder(), tmp_path / "torch.pt")
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(MakesAFolder()))
    np.save(tmp_path / "array.npy", np.array([MakesAFolder()]))
    np.savez(tmp_path / "arrays.npz", np.array([MakesAFolder()]))
    torch.save(np.array([MakesAFolder()]), tmp_path / "inside.pt")
    for name in ("torch.pt", "plain.pt", "array.npy", "arrays.npz", "inside.pt"):
        with pytest.raises(FileError, match="pickled Python objects"):
            load_vectors(tmp_path / name, layer=0)
    assert not (tmp_path / "ran").exists()


def test_oversized_files_are_refused(tmp_path, monkeypatch):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(FileError, match="limit of 256 MiB"):
        load_vectors(tmp_path / "model.safetensors")
    monkeypatch.setattr("steerlens.vectors.tensor_files.MAX_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "v.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", bytes(2000))
    with pytest.raises(FileError, match="unpacked"):
        load_vectors(tmp_path / "v.pt", layer=0)


@pytest.mark.parametrize("suffix", [".safetensors", ".gguf", ".pt", ".npy"])
def test_broken_files_each_get_their_own_message(vec, tmp_path, suffix):
    path = tmp_path / f"v{suffix}"
    savers = {".pt": lambda p: torch.save(vec.values, p), ".npy": lambda p: np.save(p, vec.values)}
    savers.get(suffix, vec.save)(path)
    whole = path.read_bytes()
    cases = [(whole[:end], "truncated or damaged") for end in range(len(whole) - 1, 0, -37)]
    cases += [
        (b"", "is empty"),
        (b"<!DOCTYPE html><html>Not found</html>", "truncated or damaged"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "LFS pointer"),
    ]
    for content, message in cases:
        path.write_bytes(content)
        with pytest.raises(FileError, match=message):
            load_vectors(path, layer=9)


ROWS = torch.arange(1.0, 10).view(3, 3)
BY_BLOCK = {1: ROWS[0], 2: ROWS[1]}


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("a.pt", BY_BLOCK, {}),
        ("a.pt", {"1": ROWS[0].numpy(), "2": ROWS[1].double().numpy()}, {}),
        ("a.svec", {"model_type": "llama", "directions": {"1": [[1, 2, 3]]}}, {}),
        ("a.pt", {"vectors": BY_BLOCK, "model": "x"}, {"key": "vectors"}),
        ("a.pt", ROWS.flip(0), {"row": 2, "layer": 1}),
        ("a.pt", list(ROWS), {"row": 0, "layer": 1}),
        ("a.pt", torch.stack([-ROWS, ROWS]), {"row": (1, 0), "layer": 1}),
        ("a.bin", BY_BLOCK, {}),
        ("a.json", {"1": [1, 2, 3], "2": [4, 5, 6]}, {}),
        ("a.json", [1, 2, 3], {"layer": 1}),
        ("a.json", ROWS.tolist(), {"first_layer": 1}),
        ("a.pt", {"layer_1": ROWS[0], "layer_2": ROWS[1]}, {}),
        ("a.pt", ROWS.roll(1, 0)[:, None], {"first_layer": 0}),
        ("a.pt", torch.stack([-ROWS, ROWS]), {"row": 1, "first_layer": 1}),
        ("a.npz", {"1": ROWS[0], "2": ROWS[1]}, {}),
        ("a.npz", {"mean": ROWS, "std": ROWS}, {"key": "mean", "row": 0, "layer": 1}),
    ],
)
def test_dicts_and_stacks(tmp_path, name, data, options):
    path = tmp_path / name
    np.savez(path, **data) if name.endswith(".npz") else torch.save(data, path)
    if name.endswith((".svec", ".json")):
        path.write_text(json.dumps(data))
    assert load_vectors(path, **options)[1].values.tolist() == [1, 2, 3]
    assert load_vectors(path, site="resid_pre", **options)[1].hook == "blocks.1.hook_resid_pre"


def test_the_reported_files_open(shared):
    files = {name: {} for name in ("vector.svec", "by_block.pt", "by_block.json", "by_module.pt")}
    files |= {"vector.bin": {"layer": 1}, "stack.npy": {"first_layer": 0}}
    for name, options in files.items():
        assert load_vectors(shared / "faults" / name, **options)[1].values.tolist() == [1, 2, 3]


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_keys_that_name_hooks_or_modules(tmp_path, save):
    names = ["model.layers.1", "transformer.h.2", "blocks.1.hook_resid_pre"]
    save({name: row.clone() for name, row in zip(names, ROWS, strict=True)}, tmp_path / "a.bin")
    with pytest.raises(FileError, match="Choose with site="):
        load_vectors(tmp_path / "a.bin")
    assert (
        np.asarray(load_vectors(tmp_path / "a.bin", site="resid_post")).tolist()
        == ROWS[:2].tolist()
    )
    assert load_vectors(tmp_path / "a.bin", site="resid_pre")[1].values.tolist() == [7, 8, 9]


def test_a_stack_as_a_set(tmp_path):
    np.save(path := tmp_path / "a.npy", ROWS)
    assert list(load_vectors(path, first_layer=4)) == [4, 5, 6]
    after_embedding = load_vectors(path, first_layer=-1)
    assert (list(after_embedding), after_embedding[0].values.tolist()) == ([0, 1], [4, 5, 6])
    with pytest.raises(FileError, match="first_layer=0"):
        load_vectors(path)
    torch.save(BY_BLOCK, tmp_path / "a.pt")
    with pytest.raises(FileError, match="lists its blocks"):
        load_vectors(tmp_path / "a.pt", first_layer=0)


def test_a_fine_file_is_never_called_damaged(vec, tmp_path):
    for name in ("a.gguf", "a.safetensors"):
        vec.save(tmp_path / name)
        assert load_vectors((tmp_path / name).rename(tmp_path / "misnamed.pt"))[9] == vec
    (tmp_path / "a.json").write_text(json.dumps(vec.to_dict()))
    assert load_vectors(tmp_path / "a.json")[9] == vec
    for name, content, message in [
        ("a.csv", "1,2,3", "none of the formats"),
        ("a.json", '{"a": 1, "b": 2}', "Choose one with key="),
        ("a.json", "[[1, 2], [3]]", "differ in length"),
        ("a.svec", '{"directions": "none"}', "not a tensor"),
    ]:
        (tmp_path / name).write_text(content)
        with pytest.raises(FileError, match=message):
            load_vectors(tmp_path / name)
    with pytest.raises(FileError, match="load_probe"):
        load_vectors(Path(__file__).parents[1] / "stored" / "v2" / "probe.safetensors")


def test_a_site_is_stored_and_never_changed_on_loading(make, tmp_path):
    vec = make().replace(site="mlp_out", chat={"system": "Be brief."}, pool=-2)
    vec.save(tmp_path / "v.safetensors")
    assert load_vectors(tmp_path / "v.safetensors")[9] == vec
    assert vec.from_text(vec.one_bit(3).to_text()).place == vec.place
    with pytest.raises(InputError, match="is for mlp_out"):
        load_vectors(tmp_path / "v.safetensors", site="resid_pre")
    with pytest.raises(InputError, match="block's output"):
        vec.save(tmp_path / "v.gguf")
