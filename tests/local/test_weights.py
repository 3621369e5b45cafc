"""Finding a model's files and its threads. The hub is a stand-in that serves real GGUF files."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import huggingface_hub
import psutil
import pytest

from multimodal_kit.adapters import LocalModel
from multimodal_kit.adapters.local.server import find_weights
from multimodal_kit.adapters.local.weights import built_once, default_threads
from multimodal_kit.errors import ConfigurationError, ProviderConnectionError, StorageError
from tests.local.models import SMALL_VISION


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MULTIMODAL_KIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(tmp_path, monkeypatch, cache):
    folder = tmp_path / "hub"
    folder.mkdir()
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: os.listdir(folder))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: folder / name)
    return folder


@pytest.fixture(scope="module")
def real():
    return find_weights(SMALL_VISION, None)


def put(folder, *names):
    for name in names:
        (folder / name).write_bytes(b"GGUF")


def unreachable(*_):
    raise OSError("The network is down.")


def test_constructing_touches_nothing(cache):
    assert LocalModel("no/such-model").id == "local:no/such-model"
    assert not cache.exists()


@pytest.mark.model
async def test_a_gguf_repository_runs_with_its_projector(real, hub):
    (hub / "eye-Q8_0.gguf").symlink_to(real.model)
    (hub / "mmproj-eye-f16.gguf").symlink_to(real.projector)
    async with LocalModel("someone/eye-GGUF", threads=1) as model:
        assert model.capabilities.vision


@pytest.mark.model
async def test_a_cut_off_file_is_an_error_and_can_be_mended(real, tmp_path, capfd):
    path = tmp_path / "model.gguf"
    with real.model.open("rb") as whole:
        path.write_bytes(whole.read(5_000_000))
    model = LocalModel(path, threads=1)
    with pytest.raises(ConfigurationError, match=r"(?s)could not load.*corrupted or incomplete"):
        await model.start()
    assert capfd.readouterr() == ("", "")
    path.unlink()
    path.symlink_to(real.model)
    async with model:
        assert not model.capabilities.vision


def test_a_repositorys_variant_is_chosen_once(hub, monkeypatch):
    shards = "m-F16-00001-of-00002.gguf", "m-F16-00002-of-00002.gguf"
    put(hub, "m-Q2_K.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf", *shards)
    assert find_weights("someone/m", None).model.name == "m-Q4_K_M.gguf"
    assert find_weights("someone/m:q8_0", None).model.name == "m-Q8_0.gguf"
    assert find_weights("someone/m:F16", None).model.name == shards[0]
    with pytest.raises(ConfigurationError, match=r"It has: .*m-Q2_K\.gguf"):
        find_weights("someone/m:Q5", None)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    assert find_weights("someone/m", None).model.name == "m-Q4_K_M.gguf"
    with pytest.raises(ProviderConnectionError, match="needs the network"):
        find_weights("someone/other", None)


def test_a_repository_of_another_family_asks_for_gguf(hub):
    put(hub, "tokenizer.json", "model.safetensors")
    (hub / "config.json").write_text(json.dumps({"model_type": "qwen2"}))
    with pytest.raises(ConfigurationError, match="Name a GGUF build"):
        find_weights("someone/other", None)


@pytest.mark.parametrize(
    ("beside", "projector"),
    [
        (["mmproj-F16.gguf", "eye-Q8_0.gguf"], "mmproj-F16.gguf"),
        (["mmproj-eye-f16.gguf", "mmproj-ear-f16.gguf", "ear.gguf"], "mmproj-eye-f16.gguf"),
        (["mmproj-F16.gguf", "ear.gguf"], None),
        (["mmproj-ear-f16.gguf"], None),
    ],
)
def test_a_file_takes_only_its_own_projector(tmp_path, beside, projector):
    put(tmp_path, "eye-Q4_K_M.gguf", *beside)
    found = find_weights(str(tmp_path / "eye-Q4_K_M.gguf"), None).projector
    assert (found and found.name) == projector


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("models/missing.gguf", "no model at"),
        ("llama3", "OWNER/NAME"),
        (__file__, "not a GGUF file"),
        (os.path.dirname(__file__), "holds no GGUF model"),
    ],
)
async def test_a_wrong_name_says_what_to_give(name, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        await LocalModel(name).start()


def test_rivals_build_a_cache_entry_once_and_a_failure_leaves_none(cache):
    with pytest.raises(StorageError, match="MULTIMODAL_KIT_CACHE"):
        built_once("a/b", lambda folder: unreachable(put(folder, "half")))
    builds, together = [], Barrier(4)

    def rival(_):
        together.wait()
        return os.listdir(built_once("a/b", lambda folder: builds.append(put(folder, "whole"))))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(rival, range(4))) == [["whole"]] * 4
    assert len(builds) == 1


def test_engines_that_download_nothing_need_no_package_for_downloading():
    script = """
import sys
sys.modules.update(huggingface_hub=None, filelock=None, platformdirs=None)
from multimodal_kit.adapters import LocalModel, LocalOcr, SileroDetector
print(LocalOcr().id, "PIL" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stderr, done.stdout.split()) == ("", ["local:rapidocr", "False"])


@pytest.mark.parametrize(
    ("cores", "allowed", "files", "threads"),
    [
        (2, 2, {}, 2),
        (4, 8, {}, 4),
        (64, 3, {}, 3),
        (None, 64, {"cpu.max": "max 100000\n"}, 8),
        (64, 64, {"cpu.max": "250000 100000\n"}, 2),
        (64, 64, {"cpu.max": "50000 100000\n"}, 1),
        (6, 6, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 6),
        (6, 6, {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
    ],
)
def test_threads_stay_within_cores_affinity_and_quota(
    tmp_path, monkeypatch, cores, allowed, files, threads
):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert default_threads(tmp_path) == threads
