"""Processes save to one path, whole and in shards, while this one reads it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from nnkit import checkpoint


def save_often(folder, seed):
    rng = np.random.default_rng(seed)
    for _ in range(150):  # often the contents that are there already
        arrays = dict.fromkeys("abc", np.full(100, rng.integers(2)))
        checkpoint.write(folder, arrays, max_shard_size=[None, 800, 1600][rng.integers(3)])


def test_writers_and_a_reader_of_one_path(tmp_path):
    checkpoint.write(tmp_path, dict.fromkeys("abc", np.full(100, 0)))
    seen = set()
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        writers = [pool.submit(save_often, tmp_path, seed) for seed in range(2)]
        while not all(writer.done() for writer in writers):
            arrays = checkpoint.read(tmp_path)
            seen.add(tuple(int(arrays[name][0]) for name in "abc"))
    assert [writer.exception() for writer in writers] == [None, None]
    assert seen == {(0, 0, 0), (1, 1, 1)}
    with checkpoint.open(tmp_path) as file:
        assert sorted(part.path for part in file.files) == sorted(map(str, tmp_path.iterdir()))
