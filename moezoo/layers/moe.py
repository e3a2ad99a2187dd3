"""A mixture of experts: a router, the experts that it chooses, and perhaps shared ones that always run."""

import torch
from torch import Tensor, nn

from moezoo import ops
from moezoo.formats.editing import take_matrices
from moezoo.formats.weights import Weight
from moezoo.layers.base import Layer, parameter
from moezoo.layers.linear import Linear, Matrix
from moezoo.layers.mlp import Experts
from moezoo.ops.route import Rule


class Router(Matrix):
    """Scores the experts, chooses the `top_k` best, and weights them by their scores.

    It is always float32: the scores of rival experts are often closer than bfloat16 can tell.
    """

    selection_bias: Tensor | None
    expert_scales: Tensor | None

    def __init__(
        self,
        width: int,
        experts: int,
        top_k: int,
        *,
        sigmoid: bool = False,
        sqrt_softplus: bool = False,  # with neither, the scores are a softmax of the logits
        bias: bool = False,
        selection_bias: bool = False,  # added to the scores for the choice, but not for the weights
        groups: int = 1,  # of consecutive experts; each is worth the sum of its two best
        top_groups: int = 1,  # the choice is made within so many best groups
        normalize: bool = True,  # the chosen scores are divided by their sum
        scale: float = 1.0,  # and then multiplied by this
        expert_scales: bool = False,  # and by a learnt scale for each expert
    ) -> None:
        super().__init__(experts, width, bias=bias, quantizable=False)
        if sigmoid and sqrt_softplus:
            raise ValueError("a router's scores are sigmoid or sqrt_softplus, not both")
        if experts % groups or top_groups > groups or (top_groups < groups and experts < 2 * groups):
            raise ValueError(f"a router cannot keep {top_groups} of {groups} groups of {experts} experts")
        if not 1 <= top_k <= experts // groups * top_groups:
            raise ValueError(f"a router cannot choose {top_k} of {experts // groups * top_groups} experts")
        self.register_buffer("selection_bias", torch.zeros(experts, dtype=torch.float32) if selection_bias else None)
        self.register_parameter("expert_scales", parameter(experts, fill=1.0) if expert_scales else None)
        self.top_k = top_k
        self.sigmoid = sigmoid
        self.sqrt_softplus = sqrt_softplus
        self.normalize = normalize
        self.scale = scale
        self.groups = groups
        self.top_groups = top_groups

    def rule(self) -> Rule:
        groups = self.groups, self.top_groups
        return Rule(self.top_k, self.sigmoid, self.normalize, self.scale, *groups, self.sqrt_softplus)

    def logits(self, x: Tensor) -> Tensor:
        """x [token, width] -> [token, expert]"""
        return ops.linear(x, self)

    @ops.replayable
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x [token, width] -> ids and weights [token, top_k]"""
        return ops.route(self.logits(x), self.selection_bias, self.rule(), self.expert_scales)

    def extra_repr(self) -> str:
        scores = "sqrt-softplus" if self.sqrt_softplus else "sigmoid" if self.sigmoid else "softmax"
        return f"top {self.top_k} of {self.shape[0]}, {scores}"


class HashRouter(Router):
    """A fixed table gives each token's experts by its id. Their scores only weight them."""

    expert_ids: Tensor

    def __init__(
        self,
        width: int,
        experts: int,
        top_k: int,
        vocabulary: int,
        *,
        sigmoid: bool = False,
        sqrt_softplus: bool = False,
        scale: float = 1.0,
    ) -> None:
        super().__init__(width, experts, top_k, sigmoid=sigmoid, sqrt_softplus=sqrt_softplus, scale=scale)
        self.register_buffer("expert_ids", torch.arange(vocabulary * top_k).view(-1, top_k) % experts)

    @property
    def id_limit(self) -> int:
        """For the loader, which checks the table."""
        return self.shape[0]

    @ops.replayable
    def forward(self, x: Tensor, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """x [token, width], token_ids of any shape -> ids and weights [token, top_k]"""
        if token_ids is None:
            raise ValueError("this model chooses some experts by each token's id; pass input_ids, not inputs_embeds")
        return ops.route_by_table(self.logits(x), self.expert_ids, token_ids.reshape(-1), self.rule())


class MoE(Layer):
    splits_among_ranks = True  # if its experts and shared experts do

    def __init__(
        self,
        router: nn.Module,
        experts: nn.Module,
        shared_experts: nn.Module | None = None,
        shared_expert_gate: Linear | None = None,  # to one logit, whose sigmoid weights the shared experts
    ) -> None:
        super().__init__()
        self.router = router
        self.experts = experts
        self.shared_experts = shared_experts
        self.shared_expert_gate = shared_expert_gate

    def router_logits(self, x: Tensor) -> Tensor:
        """x [..., width] -> [token, expert]"""
        logits = getattr(self.router, "logits", None)
        if not callable(logits):
            raise ValueError(
                f"output_router_logits needs {type(self.router).__name__} to have a method `logits`, "
                "from x [token, width] to [token, expert]"
            )
        return logits(x.reshape(-1, x.shape[-1]))

    @ops.replayable
    def forward(self, x: Tensor) -> Tensor:
        """x [..., width] -> the same"""
        return self.routed_by(x)

    def routed_by(self, x: Tensor, *for_router: Tensor | None) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        ids, weights = self.router(tokens, *for_router)
        out = self.experts(tokens, ids, weights).reshape(x.shape)
        return out if self.shared_experts is None else out + self.shared(x)

    def shared(self, x: Tensor) -> Tensor:
        assert self.shared_experts is not None
        out = self.shared_experts(x)
        return out if self.shared_expert_gate is None else out * ops.sigmoid(self.shared_expert_gate(x))

    def describe(self) -> str:
        router = self.router
        return f"{router.top_k} of {router.shape[0]} experts" if isinstance(router, Router) else type(self).__name__

    def idle_parameters(self) -> int:
        if not (isinstance(self.router, Router) and isinstance(self.experts, Experts)):
            return 0
        each = sum(parameter.numel() for parameter in self.experts.parameters()) // self.experts.count
        return each * (self.experts.count - self.router.top_k)

    def keep_experts(self, ids: list[int]) -> None:
        """Expert i becomes the old expert ids[i]."""
        if not (isinstance(self.router, Router) and isinstance(self.experts, Experts)):
            raise ValueError("only a layer with moezoo's own router and experts can change its number of experts")

        def taken(tensor: Tensor) -> Tensor:
            rows = tensor.detach()[ids]
            return nn.Parameter(rows, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else rows

        for matrix in (self.router, *self.experts.projections().values()):
            is_float = matrix.raw.is_floating_point()
            matrix.store(Weight.of(taken(matrix.raw)) if is_float else take_matrices(matrix.stored, ids))
            for name in ("bias", "selection_bias", "expert_scales"):
                if getattr(matrix, name, None) is not None:
                    setattr(matrix, name, taken(getattr(matrix, name)))
        self.experts.count = len(ids)


class HashMoE(MoE):
    """For a `HashRouter`."""

    splits_among_ranks = True

    @ops.replayable
    def forward(self, x: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """x [..., width], token_ids [...] -> like x"""
        return self.routed_by(x, token_ids)

    def describe(self) -> str:
        return f"{super().describe()} by token id"

    def keep_experts(self, ids: list[int]) -> None:
        raise ValueError("a layer that chooses its experts by token id needs all of them")
