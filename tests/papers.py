"""The optimizers that torch lacks, in float64, as their papers state them."""

# ruff: noqa: RUF012

import math
from functools import partial

import torch


class Paper(torch.optim.Optimizer):
    """Weights stay in their own dtype between steps. Complex numbers are pairs of real ones."""

    slots = ()
    counts = True

    def __init__(self, params, maximize=False, foreach=None, **arguments):
        assert arguments.keys() <= self.arguments.keys()
        super().__init__(params, self.arguments | arguments | {"maximize": maximize})

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is None  # wrappers pass it on

        def real(x):
            return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x

        for group in self.param_groups:
            for param in (p for p in group["params"] if p.grad is not None):
                state = self.state[param]
                wide = torch.promote_types(param.dtype, torch.float64)
                for name in self.slots:
                    state[name] = state.get(name, torch.zeros_like(param)).to(wide)
                if self.counts:
                    state["step"] = state.get("step", torch.tensor(0.0, device="cpu")) + 1
                w, g = real(param).double(), real(param.grad).double()
                slots = [real(state[name]) for name in self.slots]
                t = int(state.get("step", 0))
                real(param).copy_(
                    self.update_for(param)(w, -g if group.get("maximize") else g, t, group, *slots)
                )

    def update_for(self, param):
        return self.update


def decay(w, group):
    return group["weight_decay"] * w if group["weight_decay"] else 0


def average(slot, value, beta):
    return slot.copy_(beta * slot + (1 - beta) * value)


class Lion(Paper):
    """arXiv 2302.06675, algorithm 2."""

    arguments = {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0}
    slots, counts = ("exp_avg",), False

    def update(self, w, g, t, group, m):
        beta1, beta2 = group["betas"]
        c = beta1 * m + (1 - beta1) * g
        average(m, g, beta2)
        return w - group["lr"] * (c.sign().where(~c.isnan(), c) + decay(w, group))


class AdEMAMix(Paper):
    """arXiv 2409.03137, equations 1 to 3."""

    arguments = {"lr": 1e-3, "betas": (0.9, 0.999, 0.9999), "alpha": 5.0, "eps": 1e-8}
    arguments |= {"t_alpha": None, "t_beta3": None, "weight_decay": 0.01}
    slots = ("exp_avg", "exp_avg_slow", "exp_avg_sq")

    def update(self, w, g, t, group, m1, m2, v):
        (beta1, beta2, beta3), alpha = group["betas"], group["alpha"]
        if group["t_alpha"]:
            alpha = min(t * alpha / group["t_alpha"], alpha)
        if group["t_beta3"] and (share := t / group["t_beta3"]) < 1:
            start, end = math.log(beta1), math.log(beta3)
            beta3 = min(math.exp(start * end / ((1 - share) * end + share * start)), beta3)
        m_hat = average(m1, g, beta1) / (1 - beta1**t)
        v_hat = average(v, g * g, beta2) / (1 - beta2**t)
        mixed = (m_hat + alpha * average(m2, g, beta3)) / (v_hat.sqrt() + group["eps"])
        return w - group["lr"] * (mixed + decay(w, group))


class LAMB(Paper):
    """arXiv 1904.00962, algorithm 2, with the identity as scaling function."""

    arguments = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.01}
    slots = ("exp_avg", "exp_avg_sq")

    def update(self, w, g, t, group, m, v):
        beta1, beta2 = group["betas"]
        m_hat = average(m, g, beta1) / (1 - beta1**t)
        v_hat = average(v, g * g, beta2) / (1 - beta2**t)
        r = m_hat / (v_hat.sqrt() + group["eps"]) + decay(w, group)
        return w - group["lr"] * (w.norm() / r.norm() if w.any() and r.any() else 1) * r


class LARS(Paper):
    """arXiv 1708.03888, equation 6 and algorithm 1."""

    arguments = {"lr": None, "momentum": 0.9, "weight_decay": 0}
    arguments |= {"trust_coefficient": 1e-3, "nesterov": False}
    slots, counts = ("momentum_buffer",), False

    def update(self, w, g, t, group, v):
        local = group["trust_coefficient"] * w.norm() / (g.norm() + decay(w.norm(), group))
        scaled = group["lr"] * (local if w.any() and g.any() else 1) * (g + decay(w, group))
        v.copy_(group["momentum"] * v + scaled)
        return w - (scaled + group["momentum"] * v if group["nesterov"] else v)


class FactoredAdamW(Paper):
    """AdamW with the second moment of arXiv 1804.04235, section 3, and a limit on each gradient.

    That product has the row and column means of the true second moment, so it can stand in for
    it from step to step. The state is then AdamW's, as `dense_state_dict` gives it.
    """

    arguments = torch.optim.AdamW([torch.empty(0)]).defaults
    slots = ("exp_avg", "exp_avg_sq")

    def update_for(self, param):
        has_long_rows = param.dim() == 2 or (param.dim() > 2 and param.shape[-1] >= 128)
        return partial(self.update, is_factored=has_long_rows and not param.is_complex())

    def update(self, w, g, t, group, m, v, is_factored):
        (beta1, beta2), eps = group["betas"], group["eps"]
        if is_factored:
            before, bias = factored_divisor(v, eps, 1 - beta2 ** (t - 1)), 1 - beta2**t
            rows, columns = means(average(v, g * g, beta2))
            v.copy_((rows / rows.mean(-2, keepdim=True)).nan_to_num(0) * columns)
            divisor = factored_divisor(v, eps, bias)
            sizes = (
                (a / b).nan_to_num(0) for a, b in zip(means(g * g), (rows, columns), strict=True)
            )
            limit = min(max(t**0.5 / 2, 1), 4) * torch.maximum(*sizes).clamp(min=1 / bias).sqrt()
            limit = limit.clamp(max=(1 - beta2) ** -0.5) * divisor
            m.mul_((divisor / before).nan_to_num(1).clamp(max=beta1))
            m.add_((1 - beta1) * g.clamp(-limit, limit))
        else:
            divisor = average(v, g * g, beta2).sqrt() + eps * (1 - beta2**t) ** 0.5
            average(m, g, beta1)
        gain = (1 - beta2**t) ** 0.5 / (1 - beta1**t)
        return w - group["lr"] * (gain * m / divisor + decay(w, group))


def means(x):
    return x.mean(-1, keepdim=True), x.mean(-2, keepdim=True)


def factored_divisor(v, eps, bias):
    """It has a floor, since an outlier shrinks all other products."""
    rows, columns = means(v)
    share = (0.9 - 20 * columns / rows.mean(-2, keepdim=True)).nan_to_num(0).clamp(min=0.5)
    return v.maximum(share**2 * rows.minimum(columns)).sqrt() + eps * bias**0.5
