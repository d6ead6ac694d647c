"""A sharding rule can sum over a factor, as a product with a sharded inner axis needs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ferrule
from ferrule.quant.ops.operation import run_on_shards
from ferrule.signature.sharding import AxisMapping, Factor, ShardingRule
from tests.distributed.rank_groups import on_ranks

ROW_SUMS = ferrule.kernel("sharding::row_sums(x: float32[m, k]) -> (y: float32[m])")
ROW_SUMS.implement(lambda x, y: np.sum(x, 1, out=y))
X = np.arange(8 * 16, dtype=np.float32).reshape(8, 16) - 50
ROWS, COLUMNS = AxisMapping(0, 0, 8), AxisMapping(1, 1, 16)
RULE = ShardingRule((Factor(8), Factor(16)), ((ROWS, COLUMNS),), ((ROWS,),), sums=(0,))


def on_shard(x):
    return [ROW_SUMS(x)]


def row_sums(x):
    return run_on_shards("row_sums", RULE, on_shard, [x])[0]


@on_ranks("torch", 2)
def test_dtensors():
    from tests.frameworks.torch.test_sharding import Replicate, Shard, put, whole

    for placement in (Shard(0), Shard(1), Replicate()):
        assert_array_equal(whole(row_sums(put(X, placement))), X.sum(1))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@on_ranks("jax", 1)
def test_jax_arrays(kind):
    from tests.frameworks.jax.test_sharding import put, run

    for spec, expected in (("a", set()), ("ab", {"all-reduce"})):
        sums, collectives = run(row_sums, put(X, kind, *spec))
        assert_array_equal(sums, X.sum(1))
        assert collectives == expected
