"""L-BFGS for many independent problems at once (Nocedal and Wright, Numerical Optimization, algorithm 7.5).

Each head has its own history, step length and stopping time, so no head's result depends on its neighbours.
"""

from collections import deque
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor
from torch.linalg import vecdot

HISTORY, BACKTRACKS = 10, 20
SUFFICIENT_DECREASE = 1e-4

Points = Float[Tensor, "head parameter"]
Objective = Callable[[Points], tuple[Float[Tensor, " head"], Points]]  # the losses and their gradients


def minimise(objective: Objective, point: Points, iterations: int, tolerance: float) -> tuple[Points, Tensor]:
    """The points reached, and which heads have less than `tolerance` of their loss left to gain."""
    loss, gradient = objective(point)
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=HISTORY)
    scale = torch.ones_like(loss)
    finished = torch.zeros_like(loss, dtype=torch.bool)
    for _ in range(iterations):
        direction = -_inverse_hessian_times(gradient, history, scale)
        slope = vecdot(gradient, direction)
        finished |= -slope <= tolerance * loss
        if finished.all():
            break

        length = (~finished).to(point.dtype)
        for _ in range(BACKTRACKS):
            trial = point + length[:, None] * direction
            trial_loss, trial_gradient = objective(trial)
            accepted = trial_loss <= loss + SUFFICIENT_DECREASE * length * slope
            finished |= ~accepted & (-length * slope <= tolerance * loss)
            if (accepted | finished).all():
                break
            # Go back to the lowest point of the parabola that fits what is known.
            lowest = -0.5 * length * slope / (trial_loss - loss - length * slope)
            length = length.where(accepted, length * lowest.nan_to_num(0).clamp(0.1, 0.5))
        finished |= ~accepted

        step = (trial - point).where(accepted[:, None], 0)
        change = (trial_gradient - gradient).where(accepted[:, None], 0)
        curvature = vecdot(step, change)
        usable = curvature > tolerance * loss * 1e-3
        history.append((step, change, curvature.reciprocal().where(usable, 0)))
        scale = (curvature / vecdot(change, change)).where(usable, scale)
        point, gradient, loss = point + step, gradient + change, trial_loss.where(accepted, loss)
    return point, finished


def _inverse_hessian_times(vector: Points, history: deque, scale: Float[Tensor, " head"]) -> Points:
    """The two-loop recursion."""
    alphas = []
    for step, change, rho in reversed(history):
        alphas.append(rho * vecdot(step, vector))
        vector = vector.addcmul(alphas[-1][:, None], change, value=-1)
    vector = scale[:, None] * vector
    for step, change, rho in history:
        beta = rho * vecdot(change, vector)
        vector = vector.addcmul((alphas.pop() - beta)[:, None], step)
    return vector
