import pytest

from hybridcheck_engine.store import FileStore

BLOCK, OTHER, CONTENT = b"a" * 16, b"b" * 16, bytes(range(200))


@pytest.fixture
def store(tmp_path):
    store = FileStore(tmp_path)
    store.dump(BLOCK, memoryview(CONTENT))
    return store


def load(store, block=BLOCK):
    target = bytearray(len(CONTENT))
    store.load(block, memoryview(target))
    return target


def test_another_instance_reads_what_was_dumped(store):
    assert load(FileStore(store.folder)) == CONTENT
    assert (store.lookup(BLOCK), store.lookup(OTHER)) == (True, False)


@pytest.mark.parametrize("change", [lambda x: x[:-1], lambda x: x[:50], lambda x: b"", lambda x: x + b"\0"])
def test_a_file_of_the_wrong_size_is_refused_and_stops_being_a_hit(store, change):
    [path] = store.folder.iterdir()
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(OSError, match="checksum"):
        load(store)
    assert not store.lookup(BLOCK)


def test_a_file_under_another_blocks_name_is_refused(store):
    [path] = store.folder.iterdir()
    path.rename(path.with_stem(OTHER.hex()))
    with pytest.raises(OSError, match="checksum"):
        load(store, OTHER)
