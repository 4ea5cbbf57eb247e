"""Settings that run, but that the user should hear about."""

import pytest
import torch
from table import error, params_of, train, twins, weights

import lowbit

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bits", [8, 32])
def test_schedule_free_names_master_bits_for_half_precision_weights(dtype, bits):
    [param] = weights((32, 128))
    optimizer = lowbit.AdamWScheduleFree([param], bits=bits)
    param.data = param.data.to(dtype)  # a model is often cast after its optimizer is built
    optimizer.train()
    with pytest.warns(UserWarning, match=f"{dtype} ones are too coarse.*master_bits=24"):
        train(optimizer, steps=1)


def test_master_bits_give_schedule_free_the_loss_of_fp32_weights_with_no_warning():
    def excess_loss(dtype, **options):
        torch.manual_seed(0)
        best = 0.5 + 0.01 * torch.randn(32, 128)
        param = torch.nn.Parameter(torch.full((32, 128), 0.5, dtype=dtype))
        optimizer = lowbit.AdamWScheduleFree([param], **options)
        optimizer.train()
        for _ in range(400):
            param.grad = (param.detach() - best + 0.05 * torch.randn(32, 128)).to(dtype)
            optimizer.step()
        optimizer.eval()
        return (optimizer.master_weight(param) - best).square().mean().item()

    truth = excess_loss(torch.float32)
    assert excess_loss(torch.bfloat16, master_bits=24) == pytest.approx(truth, rel=0.05)
    with pytest.warns(UserWarning, match="master_bits=24"):
        assert excess_loss(torch.bfloat16) > 2 * truth


def test_ademamix_with_2_bits_warns_and_trains():
    start = weights((32, 128))
    with pytest.warns(UserWarning, match="unproven with AdEMAMix.*bits=4"):
        ours = lowbit.AdEMAMix(twins(start), bits=2)
    truth = lowbit.AdEMAMix(twins(start), bits=32)
    train(ours, truth, steps=100)
    assert error(*params_of(ours), *params_of(truth), *start) < 0.3
