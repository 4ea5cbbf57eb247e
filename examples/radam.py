"""A new optimizer, outside the package: RAdam (Liu et al., arXiv 1908.03265)."""

import torch

from lowbit.extend import Optimizer, Rule, Slot, lerp, where


class RAdamRule(Rule):
    slots = (Slot("exp_avg", over="exp_avg_sq"), Slot("exp_avg_sq", signed=False, squared=True))

    def update(self, weight, grad, state):
        h = state.hyper
        m = state["exp_avg"] = lerp(state["exp_avg"], grad, 1 - h.beta1)
        v = state["exp_avg_sq"] = lerp(state["exp_avg_sq"], grad * grad, 1 - h.beta2)
        # These lines have only hyperparameters, so they run on the host, in float64.
        size, bias = h.lr / (1 - h.beta1**h.step), 1 - h.beta2**h.step
        limit = 2 / (1 - h.beta2) - 1
        rho = limit - 2 * h.step * h.beta2**h.step / bias  # v counts once it has enough gradients
        trust = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        plain = where(rho > 5, 0.0, size)
        adaptive = where(rho > 5, size * (trust * bias).sqrt(), 0.0)
        return weight - plain * m - adaptive * (m / (v.sqrt() + state.eps))


class RAdam(Optimizer):
    slots = RAdamRule.slots

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, **options):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps}, options)

    def rule(self, group):
        return RAdamRule()


if __name__ == "__main__":
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(128, 128), torch.randn(256, 128)
    optimizer = RAdam(model.parameters(), lr=0.05)
    for step in range(201):
        optimizer.zero_grad()
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    print("state:", *optimizer.state[model.weight])
