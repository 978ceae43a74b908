"""Someone else's run is data: it holds no pickle, and nothing that it names is run when it is read or exported."""

import hashlib
import io
import json
import os
import pickle
import re
import shutil
import tarfile

import numpy as np
import pytest
import torch
from safetensors import safe_open

import burnish
from burnish import BurnishError
from burnish.store.checkpoints import Checkpoints
from burnish.store.tensors import read_index
from tests.stored import ARCHIVE
from tests.stored.write import ROOT
from tests.support.runs import command, files, saved_state, small_run

CHECKPOINT = "checkpoints/step-000002"


class Marks:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def project(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.glob("runs/*/config.toml"):
        path.write_text(path.read_text().replace(str(ROOT), str(tmp_path)))
    return tmp_path


def sign(checkpoint):
    """Whoever changes a checkpoint can write its checksums too."""
    names = files(checkpoint).keys() - {"manifest.json"}
    checksums = {name: hashlib.sha256((checkpoint / name).read_bytes()).hexdigest() for name in names}
    (checkpoint / "manifest.json").write_text(json.dumps({"step": 2, "sha256": checksums}))


def test_a_run_is_written_as_text_and_plain_arrays_only(model, tmp_path):
    run = burnish.train(**small_run(model, steps=1, method="ppo", lora={"rank": 2}), out=tmp_path)
    saved = files(run.folder / "checkpoints")
    assert len(saved) == 4
    for name, content in saved.items():
        assert (
            json.loads(content) if name.endswith(".json") else safe_open(tmp_path / "checkpoints" / name, "pt").keys()
        )
    for name, content in files(run.folder).items():
        if name.endswith(".npz"):
            with np.load(tmp_path / name, allow_pickle=False) as arrays:
                assert dict(arrays)
        elif not name.endswith(".safetensors"):
            content.decode()  # A pickle, alone or in torch's archive, is not text.


@pytest.mark.parametrize("name", ["rl", "ranks"])
def test_an_old_checkpoint_is_read_as_torch_reads_it(project, name):
    import torch.distributed.checkpoint as dcp

    reader = dcp.FileSystemReader(project / "runs" / name / CHECKPOINT / "tensors")
    about = reader.read_metadata().state_dict_metadata
    theirs = {key: torch.empty(each.size, dtype=each.properties.dtype) for key, each in about.items()}
    with pytest.warns(UserWarning, match="torch.distributed is disabled"):
        dcp.load(theirs, storage_reader=reader, no_dist=True)
    ours = saved_state(project / "runs" / name, 2)
    assert theirs and all(ours[key] == tensor.numpy().tobytes() for key, tensor in theirs.items())


@pytest.mark.parametrize("where", ["index", "tensors"])
def test_a_pickle_in_an_old_checkpoint_is_refused_and_not_run(project, capsys, where):
    run, mark = project / "runs/rl", project / "ran"
    tensors = run / CHECKPOINT / "tensors"
    if where == "index":
        (tensors / ".metadata").write_bytes(pickle.dumps(Marks(mark)))
    else:
        torch.save(Marks(mark), payload := io.BytesIO(), _use_new_zipfile_serialization=False)
        with (tensors / "__0_0.distcp").open("r+b") as file:
            for chunk in (chunk for entry in read_index(tensors).values() for chunk in entry.chunks):
                file.seek(chunk.span[0])
                file.write(payload.getvalue()[: chunk.span[1]])
    sign(run / CHECKPOINT)
    shutil.rmtree(run / "model")
    assert command("export", run, project / "dest") == command("resume", run, "--steps", 3) == 2
    assert capsys.readouterr().err.count("Restore the checkpoint from a copy") == 2
    assert not mark.exists()


@pytest.mark.parametrize("change", [{"file": "../../../secret"}, {"file": "/secret"}, {"sizes": [1]}])
def test_an_index_names_no_file_outside_its_folder_and_leaves_no_gap(tmp_path, change):
    Checkpoints(tmp_path).save(2, {"seam": {"x": torch.ones(3)}})
    index = json.loads((path := tmp_path / "step-000002/tensors/index.json").read_text())
    index["seam/x"]["chunks"][0] |= change
    path.write_text(json.dumps(index))
    with pytest.raises(BurnishError, match="is not the index of a checkpoint"):
        Checkpoints(tmp_path).read_tensors(2, {"seam": {"x": torch.empty(3)}})


@pytest.mark.parametrize("name", ["ppo-lora", "sft", "control", "diffusion"])
def test_no_function_that_a_run_names_is_run_when_it_is_opened_viewed_or_exported(project, capsys, name):
    run, mark = project / "runs" / name, project / "ran"
    (project / "parts.py").write_text(f"open({str(mark)!r}, 'w')\nvaried = redness = print\n")
    function, config = f'"{project}/parts.py:varied"', (run / "config.toml").read_text()
    settings = {"ppo-lora": "reward|tasks", "control": "env"}.get(name, "tasks")
    config, count = re.subn(rf"(?m)^({settings}) = (\".*\"|\[[^\]]*\])$", rf"\1 = {function}", config)
    assert count
    (run / "config.toml").write_text(config)
    assert burnish.Run(run).config and burnish.Run(run).episodes(1)
    assert command("view", run, "--html", project / "report.html") == 0
    assert command("export", run, project / "copied") == 0
    command("export", run, project / "best.jsonl")
    shutil.rmtree(run / "model")
    assert command("export", run, project / "rebuilt") == 0
    if name == "diffusion":
        (run / "config.toml").write_text(re.sub(r"(?m)^model = .*$", f"model = {function}", config))
        assert command("export", run, project / "refused") == 2
        assert "runs no code that a run names" in capsys.readouterr().err
    assert not mark.exists()
