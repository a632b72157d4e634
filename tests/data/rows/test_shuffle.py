import hashlib

import numpy as np

from heldout.data.rows.shuffle import permutation, scramble


def test_scramble_gives_splitmix64s_first_output_for_seed_zero():
    assert scramble(np.array([0x9E3779B97F4A7C15], np.uint64)).tolist() == [0xE220A8397B1DCDAF]


def test_a_permutation_follows_from_python_integers_alone():
    def output(state):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ state >> shift) * factor % 2**64
        return state

    start = int(hashlib.sha256(b'[7, "web", 2]').hexdigest()[:16], 16)
    expected = sorted(range(100), key=lambda i: output((start + i * 0x9E3779B97F4A7C15) % 2**64))
    assert permutation(100, 7, "web", 2).tolist() == expected
