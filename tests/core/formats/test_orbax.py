import json
import shutil
import types

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import psutil
import pytest
import tensorstore

from tomlm import TomlmError
from tomlm.authoring.outline import read_outline
from tomlm.core.formats.opening import open_store
from tomlm.core.formats.orbax import OrbaxStore
from tomlm.core.formats.stores import TreeStore

TREE = {
    "block": {"kernel": {"value": np.arange(12, dtype=np.float32).reshape(3, 4)}, "absent": None},
    "list": [jnp.arange(3, dtype=jnp.bfloat16)],
    "empty": {},
    "step": np.array(7),
}


def save(folder, tree, **formats):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**formats)).save(folder, tree)
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(tmp_path_factory.mktemp("orbax") / "weights", {"w": np.ones((4, 4), np.float32)}, use_ocdbt=False)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "weights")


def claim(folder, shape, chunks):
    header = folder / "w" / ".zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"shape": shape, "chunks": chunks}))


@pytest.mark.parametrize("use_zarr3", [False, True])
@pytest.mark.parametrize("use_ocdbt", [False, True])
def test_every_format_gives_the_tree_that_was_saved(tmp_path, use_ocdbt, use_zarr3):
    store = OrbaxStore(save(tmp_path / "mes poids é", TREE, use_ocdbt=use_ocdbt, use_zarr3=use_zarr3))
    expected = TreeStore(TREE)
    assert store.headers == expected.headers
    assert store.fingerprint() == expected.fingerprint()
    for name in expected.headers:
        np.testing.assert_array_equal(store.read(name), expected.read(name))


def test_a_huge_claim_can_be_outlined_and_is_never_read(folder, tmp_path):
    claim(folder, [2**20, 2**20], [2**20, 2**20])
    (tmp_path / "config.json").write_text("{}")
    assert read_outline(str(folder), str(tmp_path / "config.json")).headers["w"].shape == (2**20, 2**20)
    with pytest.raises(TomlmError, match="claims 4,398,046,511,104 bytes"):
        OrbaxStore(folder).fingerprint()


def test_a_tensor_must_fit_in_memory(folder, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=63))
    with pytest.raises(TomlmError, match="has 64 bytes, and 63 are free"):
        OrbaxStore(folder).read("w")


@pytest.mark.parametrize(
    ("shape", "chunks", "message"),
    [([4, 4], [2**20, 2**20], "larger than itself"), ([2**10, 2**10], [1, 1], "over 65,536 chunks")],
)
def test_chunks_are_bounded(folder, shape, chunks, message):
    claim(folder, shape, chunks)
    with pytest.raises(TomlmError, match=message):
        OrbaxStore(folder)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_metadata_cannot_reach_outside_its_folder(folder, way):
    outside = shutil.move(folder / "w", folder.parent / "outside")
    if way == "link":
        (folder / "w").symlink_to(outside)
    else:
        name = json.dumps("../outside" if way == "relative" else str(outside))
        (folder / "_METADATA").write_text((folder / "_METADATA").read_text().replace('"w"', name))
    with pytest.raises(TomlmError, match="leads outside"):
        OrbaxStore(folder)


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return (crc ^ 0xFFFFFFFF).to_bytes(4, "little")


@pytest.mark.parametrize(("moved_to", "is_inside"), [("in/x/", True), ("../x/", False)])
def test_a_database_cannot_name_files_outside_its_folder(saved, tmp_path, moved_to, is_inside):
    folder = tmp_path / "weights"
    config = {"compression": None, "max_inline_value_bytes": 1024}
    spec = {"driver": "ocdbt", "base": f"file://{folder}/", "config": config, "btree_node_data_prefix": "data/"}
    database = tensorstore.KvStore.open(spec).result()
    with tensorstore.Transaction(atomic=True) as transaction:
        for file in (saved / "w").iterdir():
            database.with_transaction(transaction)[f"w/{file.name}"] = file.read_bytes()
    shutil.copy(saved / "_METADATA", folder)
    shutil.move(folder / "data", (folder / moved_to).resolve())
    manifest = (folder / "manifest.ocdbt").read_bytes()[:-4].replace(b"data/", moved_to.encode())
    (folder / "manifest.ocdbt").write_bytes(manifest + crc32c(manifest))
    if is_inside:
        assert OrbaxStore(folder).read("w").sum() == 16
    else:
        with pytest.raises(TomlmError, match="Invalid key"):
            OrbaxStore(folder)


@pytest.mark.parametrize(
    ("file", "content"),
    [("w/0.0", None), ("w/0.0", "junk"), ("w/.zarray", None), ("w/.zarray", "{"), ("_METADATA", "{}")],
)
def test_a_damaged_folder_is_named(folder, file, content):
    (folder / file).unlink()
    if content:
        (folder / file).write_text(content)
    with pytest.raises(TomlmError, match=r"Cannot read the Orbax checkpoint in .*Save it again"):
        OrbaxStore(folder).read("w")


def test_a_managers_folder_gives_its_latest_step_and_a_step_its_weights(saved, tmp_path):
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step in (900, 1000):
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(2, step, np.float32)}))
    assert [open_store(tmp_path / name).read("w")[0] for name in ("run", "run/900")] == [1000, 900]
    shutil.copytree(saved, tmp_path / "run/900/optimizer")
    assert open_store(tmp_path / "run/900").read("w")[0] == 900
    shutil.copytree(saved, tmp_path / "run/900/params")
    with pytest.raises(TomlmError, match="several trees: default, optimizer, params"):
        open_store(tmp_path / "run/900")


def test_random_streams_are_not_weights(tmp_path):
    stream = {"key": {"value": jax.random.key(0)}, "count": {"value": np.zeros((), np.uint32)}}
    tree = {"dropout": {"rngs": stream}, "attention": {"key": np.ones(2, np.float32)}}
    assert (
        list(open_store(tree).headers) == list(open_store(save(tmp_path / "state", tree)).headers) == ["attention.key"]
    )
