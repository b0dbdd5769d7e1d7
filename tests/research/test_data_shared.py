"""Ranks that divide the tokenising get the batches and positions of one reader."""

import json
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from equishard.backends.torch.comm.world import World, find_process_groups
from equishard.mesh import Mesh
from equishard.research.data import Dataset
from equishard.research.data.records import BrokenRecord
from equishard.research.data.shared_encoding import Sharing
from equishard.research.data.tokens import Encoder
from tests.integrations.support import texts, tokenizer
from tests.sampling import slow


class Counting(Encoder):
    tokens = 0

    def __call__(self, record):
        tokens = super().__call__(record)
        self.tokens += len(tokens.ids)
        return tokens


def write(path, broken_at=None):
    generator = random.Random(0)
    records = [
        {"text": text} if generator.random() < 0.7 else {"prompt": text, "completion": "w5 w6"}
        for text in texts(3000, 0, 2, 30)
    ]
    if broken_at:
        records[broken_at] = {"input_ids": [5000]}
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def sharing():
    everyone = World(find_process_groups(torch.device("cpu"), 60), Mesh()).all
    return Sharing(everyone.rank, everyone.size, everyone.exchange)


def assert_same_batches(ours, theirs, count):
    for _ in range(count):
        (batch, position), (expected, place) = next(ours), next(theirs)
        assert np.array_equal(batch.rows, expected.rows) and position == place
    return position


def tokens_encoded(path):
    rows, encoder = 2 * dist.get_world_size(), Counting(tokenizer())
    shared, alone = Dataset(path, encoder, 64, seed=1), Dataset(path, Encoder(tokenizer()), 64, seed=1)
    position = assert_same_batches(shared.batches(rows, sharing=sharing()), alone.batches(rows), 20)
    encoded = encoder.tokens
    assert_same_batches(
        shared.batches(97, position, sharing=sharing()), alone.batches(97, position), 12
    )  # past an epoch
    return encoded


@pytest.mark.parametrize("size", [2, slow(8)])
def test_a_rank_tokenises_its_own_share(ranks, tmp_path, size):
    assert max(ranks.run(size, tokens_encoded, write(tmp_path / "data.jsonl"))) < 1.1 * 20 * 2 * 64


def rows_before_a_broken_record(path):
    counts = []
    for together in (None, sharing()):
        counts.append(0)
        with pytest.raises(BrokenRecord, match="line 31"):
            for _ in Dataset(path, Encoder(tokenizer()), 64).batches(1, sharing=together):
                counts[-1] += 1
    assert counts[0] == counts[1] > 5


def test_a_broken_record_is_raised_in_its_place_on_every_rank(ranks, tmp_path):
    ranks.run(2, rows_before_a_broken_record, write(tmp_path / "data.jsonl", broken_at=30))
