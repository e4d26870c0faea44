"""Data from a store's URL, and from folders that `datasets` saved, against the plain files."""

import functools
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from muond._tokenize import TokenizeError
from muond._tokenize.records import list_files, read_records
from support.chats import chat_job, made_up_chats, save_tokenizer, write_jsonl
from support.daemon import TINY_JOB, changed, made_up_text

CHATS = [{"messages": chat} for chat in made_up_chats(12)]


def test_a_url_trains_as_its_files_do_and_a_run_keeps_its_version(own_muond, s3):
    own_muond.env |= s3.env
    url, folder = s3.new_url(), own_muond.folder / "texts"
    (folder / "sub").mkdir(parents=True)
    for seed, name in enumerate(["a.txt", "b c.txt", "sub/d.txt", "README.md"]):
        (folder / name).write_text(made_up_text(4000, seed))
    s3.files.put(str(folder), f"{url}/texts", recursive=True)

    def on(place):
        return changed(TINY_JOB, {"data.train": place, "training.steps": 4})

    for name in ("texts/*.txt", "texts/b c.txt", "texts/"):
        local = own_muond.train(on(name))["fingerprint"]
        assert own_muond.train(on(f"{url}/{name}"))["fingerprint"] == local
    kept, lost = (own_muond.train(on(f"{url}/texts"), "--until=2") for _ in range(2))
    assert kept["job"]["data"]["downloads"][0]["url"] == f"{url}/texts"
    shutil.rmtree(own_muond.home / "tokens")
    own_muond.ctl("explain", lost["id"], "--step=1")
    assert own_muond.resume(lost)["fingerprint"] == local

    s3.files.pipe_file(f"{url}/texts/a.txt", made_up_text(4000, 9).encode())
    assert own_muond.train(on(f"{url}/texts"))["fingerprint"] != local
    assert own_muond.resume(kept, {}, "--until=3")["step"] == 3
    shutil.rmtree(own_muond.home / "tokens")
    assert f"{url}/texts has other contents" in own_muond.ctl("resume", kept["id"], status=2).stderr
    assert "data.train: there is no file at" in own_muond.refusal(on(f"{url}/none"))


def test_a_file_on_a_web_server(own_muond):
    own_muond.env |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    shutil.copy(own_muond.folder / "text.txt", own_muond.folder / "my text.txt")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=own_muond.folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}/my%20text.txt"
        try:
            run = own_muond.train(changed(TINY_JOB, {"data.train": url}))
            listing = changed(TINY_JOB, {"data.train": url.replace("my%20text.txt", "home/")})
            assert "gives a web page" in own_muond.refusal(listing)
        finally:
            server.shutdown()
    assert run["fingerprint"] == own_muond.train(TINY_JOB)["fingerprint"]
    for secret in (url + "?signature=secret", url.replace("//", "//me:secret@")):
        said = own_muond.refusal(changed(TINY_JOB, {"data.train": secret}))
        assert "password or a query" in said and "secret" not in said


def test_a_saved_data_set_gives_its_rows_and_one_split(tmp_path):
    import datasets

    splits = {"train": CHATS[:9], "test": CHATS[9:]}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    saved.save_to_disk(tmp_path, num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(tmp_path)["train"].filter(lambda row: True)
    assert any(tmp_path.glob("train/cache-*.arrow"))

    def rows(pattern, split):
        files = list_files([f"{tmp_path}/{pattern}"], split)
        return [record.body[0] for file in files for record in read_records(file)]

    assert rows("", "train") == splits["train"]
    assert rows("test", "validation") == splits["test"]
    for pattern, message in (("", "splits train, test"), ("*", "splits"), ("train/*", "no glob")):
        with pytest.raises(TokenizeError, match=message):
            rows(pattern, "validation")
    next(tmp_path.glob("train/data-00001*")).unlink()
    with pytest.raises(TokenizeError, match="lacks its file"):
        rows("train", "train")


@pytest.mark.slow
def test_a_saved_data_set_in_a_store_trains_as_its_json_lines_do(own_muond, s3):
    import datasets

    own_muond.env |= s3.env
    folder, url = own_muond.folder, s3.new_url()
    save_tokenizer(folder / "tokenizer")
    _, job = chat_job(
        folder, write_jsonl(folder / "a.jsonl", CHATS), {"data.tokenizer": "tokenizer"}
    )
    rows = datasets.Dataset.from_list(CHATS)
    datasets.DatasetDict(train=rows, validation=rows).save_to_disk(folder / "saved")
    s3.files.put(str(folder / "saved"), url, recursive=True)
    stored = own_muond.train(changed(job, {"data.train": url, "data.validation": url}))
    assert own_muond.trajectory(stored) == own_muond.trajectory(own_muond.train(job))
    own_muond.ctl("eval", stored["id"], f"--set=data.validation={url}/train")
