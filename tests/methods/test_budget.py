import pytest

from prunelab import PrunelabError
from prunelab.methods.budget import Budget
from prunelab.structure.cost import Cost


@pytest.mark.parametrize(
    ("keep", "ceilings"),
    [
        ("flops=29%", {"flops": 29}),
        (" FLOPs = 50 % ", {"flops": 50}),
        ("params=5000", {"params": 5000}),
        ("params=5,000", {"params": 5000}),
        ("params=1.5k", {"params": 1500}),
        ("flops=2e6", {"flops": 2_000_000}),
        (["flops=50%", "flops=40", "params=0.5%"], {"flops": 40, "params": 50}),
        ({"params": 300}, {"params": 300}),
    ],
)
def test_spellings(keep, ceilings):
    assert Budget(Budget.parse(keep), Cost(100, 10_000)).ceilings == ceilings


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        ("0.5", 'Write keep="flops=50%"'),
        (0.25, 'Write keep="flops=25%"'),
        ("params=0.3", 'Write keep="params=30%"'),
        ("width=25", 'Write keep="width=25%"'),
        ("flops=0%", "above 0%"),
        ("flops=120%", "at most 100%"),
        ("flops=50%,40%", "Cannot read"),
        ("flops=-5%", "Cannot read"),
        ("flop=50%", "Did you mean 'flops'"),
        ([], "Say what should remain"),
    ],
)
def test_mistakes_come_with_the_right_spelling(keep, message):
    with pytest.raises(PrunelabError, match=message):
        Budget.parse(keep)
