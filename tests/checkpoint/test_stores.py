"""S3, served by moto on loopback, and mounted buckets."""

import errno
import os

import fsspec
import pytest
import safetensors.torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_mixedprec import export
from lightning_mixedprec.checkpoint.storage import atomic
from tests.checkpoint.runs import At, Net, differences, fit, refusal, restored, state_of, weights

pytestmark = pytest.mark.cpu_only
SHORT = {"limit_train_batches": 2}


@pytest.fixture(scope="module")
def endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(endpoint, monkeypatch):
    """With made-up credentials and every other source of them off, so that only the local server is ever asked."""
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    settings = {
        "key": "test",
        "secret": "test",
        "endpoint_url": endpoint,
        "client_kwargs": {"region_name": "eu-west-1"},
    }
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    store = fsspec.filesystem("s3")
    store.mkdir("bucket")
    yield store
    for key in keys(store):
        store.rm_file(f"bucket/{key}")
    store.rmdir("bucket")


def keys(store):
    store.invalidate_cache()
    return sorted(key.removeprefix("bucket/") for key in store.find("bucket"))


def test_top_k_last_and_export_work_below_a_name_that_looks_like_a_pattern(s3):
    def savers():
        return [ModelCheckpoint("s3://bucket/run[1]", "{step}", save_last=True, every_n_train_steps=1)]

    s3.pipe_file("bucket/run1/step=1.ckpt", b"another run's")
    saved = state_of(fit(callbacks=savers(), **SHORT))
    folders = {os.path.dirname(key) for key in keys(s3)}
    assert folders == {"run1", "run[1]/last.ckpt", "run[1]/step=2.ckpt"} and len(keys(s3)) == 5
    s3.pipe_file("bucket/run[1]/last-v1.ckpt/__0_5f0c1e9ab3d2.distcp", b"an unfinished save")
    assert differences(restored("last", callbacks=savers(), max_steps=3, **SHORT), saved) == []

    path = "s3://bucket/run[1]/step=3.ckpt"
    loaded = Net.load_from_checkpoint(path, seed=1).state_dict()
    for _ in range(2):
        export(path, "s3://bucket/out[a]/model", overwrite=True, progress=False)
    assert [key for key in keys(s3) if key.startswith("out")] == ["out[a]/model/model.safetensors"]
    assert differences(safetensors.torch.load(s3.cat_file("bucket/out[a]/model/model.safetensors")), loaded) == []


def test_either_format_replaces_either(s3):
    trainers = {
        kind: fit(seed=len(kind), strategy={"checkpoint_format": kind}, **SHORT) for kind in ("sharded", "full")
    }
    for kind in ("sharded", "full", "full", "sharded"):
        trainers[kind].save_checkpoint("s3://bucket/lr[3e-4]/a.ckpt")
        assert len(keys(s3)) == (2 if kind == "sharded" else 1)
        loaded = Net.load_from_checkpoint("s3://bucket/lr[3e-4]/a.ckpt").state_dict()
        assert differences(loaded, weights(state_of(trainers[kind]))) == []


@pytest.mark.parametrize(("kind", "commit"), [("sharded", "commit_folder"), ("full", "swap_in")])
def test_what_a_killed_save_left_goes_with_a_save_a_day_later(s3, monkeypatch, kind, commit):
    def kill(*args):
        patch.setattr(atomic, "delete", lambda _: None)
        raise KeyboardInterrupt

    trainer = fit(strategy={"checkpoint_format": kind}, **SHORT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(atomic, commit, kill)
        trainer.save_checkpoint("s3://bucket/run/a.ckpt")
    left = keys(s3)
    trainer.save_checkpoint("s3://bucket/run/b.ckpt")
    assert left and set(left) < set(keys(s3))
    monkeypatch.setattr(atomic, "_ABANDONED_SECONDS", -60)
    trainer.save_checkpoint("s3://bucket/run/b.ckpt")
    assert keys(s3) and all(key.startswith("run/b.ckpt") for key in keys(s3))


def test_a_folder_that_cannot_rename_is_refused_before_training(tmp_path, monkeypatch):
    def no_rename(*args):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "replace", no_rename)
    monkeypatch.setattr(os.path, "ismount", lambda path: path == tmp_path)
    started = At("on_train_start", lambda *_: None)
    error = refusal(fit, callbacks=[ModelCheckpoint(tmp_path / "runs/a"), started])
    assert "s3://<bucket>/runs/a" in error and started.calls == 0 and os.listdir(tmp_path) == []
