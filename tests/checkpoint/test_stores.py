"""S3, served by moto on loopback, and mounted buckets."""

import errno
import itertools
import os

import fsspec
import pytest
import safetensors.torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn

from lightning_mixedprec import export
from lightning_mixedprec.checkpoint.storage import atomic
from lightning_mixedprec.checkpoint.storage.path import StoragePath
from tests.checkpoint.runs import At, Net, differences, fit, refusal, restored, state_of, weights
from tests.training import make_trainer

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


def test_what_a_killed_save_left_goes_with_a_save_a_day_later(s3, monkeypatch):
    def kill(*args):
        patch.setattr(atomic, "delete", lambda _: None)
        raise KeyboardInterrupt

    trainer = fit(**SHORT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(atomic, "commit_folder", kill)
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


class Requests:
    """Notes each request to the store, and refuses the one with the number `failing`, as an expired token would."""

    def __init__(self, s3, monkeypatch):
        self.made, self.failing, stock = [], None, type(s3)._call_s3

        async def call(store, method, *args, **kwargs):
            self.made.append(method)
            if len(self.made) == self.failing:
                raise PermissionError("refused")
            return await stock(store, method, *args, **kwargs)

        monkeypatch.setattr(type(s3), "_call_s3", call)

    def each_failing(self, s3, work):
        """Runs `work` once for each of its requests, and yields the error, if any."""
        for number in itertools.count(1):
            s3.invalidate_cache()
            self.made, self.failing, error = [], number, None
            try:
                work()
            except Exception as raised:
                error = raised
            self.failing = None
            if len(self.made) < number:
                if error:
                    raise error
                return
            s3.invalidate_cache()
            yield error


def test_a_failed_request_is_never_taken_for_no_checkpoint(s3, monkeypatch):
    def savers():
        return [ModelCheckpoint("s3://bucket/run", save_last=True, save_top_k=0)]

    fit(callbacks=savers(), **SHORT)
    trainer, found = make_trainer(callbacks=savers(), enable_checkpointing=True), []

    def search():
        found.append(trainer._checkpoint_connector._parse_ckpt_path(TrainerFn.FITTING, "last", True, True))

    errors = list(Requests(s3, monkeypatch).each_failing(s3, search))
    assert errors and set(found) == {"s3://bucket/run/last.ckpt"}


def test_a_single_file_is_uploaded_once_and_a_failure_is_reported_truly(s3, monkeypatch):
    trainer, requests = fit(strategy={"checkpoint_format": "full"}, **SHORT), Requests(s3, monkeypatch)
    s3.pipe_file("bucket/a.ckpt", b"old")
    for error in requests.each_failing(s3, lambda: trainer.save_checkpoint("s3://bucket/a.ckpt")):
        assert (s3.cat_file("bucket/a.ckpt") == b"old") == (error is not None)
        s3.pipe_file("bucket/a.ckpt", b"old")
    assert keys(s3) == ["a.ckpt"] and not [method for method in requests.made if "copy" in method]


def test_a_file_of_a_terabyte_takes_fewer_parts_than_s3_allows(s3):
    with atomic.new_file(StoragePath.of("s3://bucket/a.ckpt"), 10**12) as stream:
        stream.write(b"new")
        assert 10**12 / stream.blocksize < 10_000


def test_no_failed_request_removes_an_export(s3, monkeypatch, tmp_path):
    fit(**SHORT).save_checkpoint(tmp_path / "a")

    def again():
        export(tmp_path / "a", "s3://bucket/out", overwrite=True, progress=False)

    again()
    for _ in Requests(s3, monkeypatch).each_failing(s3, again):
        assert safetensors.torch.load(s3.cat_file("bucket/out/model.safetensors"))
