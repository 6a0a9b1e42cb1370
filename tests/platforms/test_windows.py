"""What is particular to Windows. `make test-windows` runs it, and `make test` leaves it out."""

import os
import threading

import pytest

import relive
from support.helpers import filled, run_python


def test_sharing_is_refused_with_what_to_use_instead():
    with pytest.raises(ValueError, match=r"shared=True needs Linux.*threads or .*RemoteBuffer"):
        relive.Buffer(9, shared=True)


def test_a_save_waits_for_a_reader_of_the_old_file(tmp_path):
    filled(1).save(path := tmp_path / "a")
    with path.open("rb") as reader:
        threading.Timer(0.5, reader.close).start()
        filled(2).save(path)
        assert reader.closed
    assert len(relive.Buffer.load(path)) == 2


def test_a_file_that_stays_open_is_named_and_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("relive._util.system.windows.SECONDS_FOR_READERS", 0.1)
    filled(1).save(path := tmp_path / "a")
    with path.open("rb"), pytest.raises(PermissionError, match="another program has it open"):
        filled(2).save(path)
    assert (len(relive.Buffer.load(path)), os.listdir(tmp_path)) == (1, ["a"])


def test_a_folder_is_saved_while_its_old_files_are_open(tmp_path):
    buffer, folder = filled(5), tmp_path / "a"
    buffer.save(folder, incremental=True)
    old = next(folder.glob("*steps"))
    with old.open("rb"):
        filled(7).save(folder, incremental=True)
    loaded = relive.Buffer.load(folder)
    assert len(loaded) == 7
    loaded.save(folder, incremental=True)
    assert not old.exists()


def test_a_loaded_file_can_be_deleted_or_saved_over(tmp_path):
    filled(5).save(path := tmp_path / "a")
    buffer = relive.Buffer.load(path, scratch_dir=tmp_path)
    buffer.save(path)
    path.unlink()
    assert buffer.get(buffer.ids()).reward.tolist() == [0, 1, 2, 3, 4]
    buffer.close()
    assert not os.listdir(tmp_path)


def test_a_spawned_process_gets_a_copy():
    code = """
        import concurrent.futures, relive
        buffer = relive.Buffer(9)
        buffer.add(0, 0, 1, 1, False, False)
        print(concurrent.futures.ProcessPoolExecutor(1).submit(len, buffer).result())
    """
    assert run_python(code) == "1\n"
