"""A transformer decoder, in as much detail as is known."""

from rankplan.spec.precision import Precision
from rankplan.spec.value import Value


class Experts(Value, frozen=True, kw_only=True):
    """The routed MLPs that stand in for a layer's single one."""

    count: int
    per_token: int
    ffn_size: int  # of one routed expert
    shared_ffn_size: int = 0  # of all the shared experts together, which every token passes
    dense_layers: int = 0  # the first layers, which have a plain MLP instead
    vector_parameters: int = 0  # one routed expert's biases


class Latent(Value, frozen=True, kw_only=True):
    """Multi-head latent attention (arXiv:2405.04434). Shape.head_size is that of Q and K."""

    query_rank: int  # 0 where queries are not compressed
    kv_rank: int
    rope_size: int  # the part of a key that all heads share
    value_size: int

    @property
    def cached_size(self) -> int:
        """What a layer caches for a token. TP does not split it."""
        return self.kv_rank + self.rope_size


class Shape(Value, frozen=True, kw_only=True):
    """Every size that memory and time follow from."""

    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    ffn_size: int  # of a plain MLP
    vocab_size: int
    gated_mlp: bool
    tied_embeddings: bool
    layer_vector_parameters: int  # one layer's norms and biases
    outer_parameters: int  # the final norm, learned positions and the like
    sliding_window: int | None = None
    sliding_layers: int = 0  # how many layers attend to the window alone
    experts: Experts | None = None
    latent: Latent | None = None

    @property
    def query_size(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_size(self) -> int:
        """The width of K, and of V."""
        return self.kv_heads * self.head_size

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.gated_mlp else 2

    @property
    def output_size(self) -> int:
        """The width of attention's result."""
        return self.heads * self.latent.value_size if self.latent else self.query_size

    @property
    def keys_and_values_size(self) -> int:
        return self.kv_size + (self.output_size if self.latent else self.kv_size)

    @property
    def latent_parameters(self) -> int:
        """A layer's projections down to the latents, which every TP rank holds whole."""
        latent = self.latent
        return self.hidden_size * (latent.query_rank + latent.cached_size) if latent else 0

    @property
    def attention_parameters(self) -> int:
        if not (latent := self.latent):
            return 2 * self.hidden_size * (self.query_size + self.kv_size)
        queries = (latent.query_rank or self.hidden_size) * self.query_size
        keys = latent.kv_rank * self.heads * (self.head_size - latent.rope_size)
        values = (latent.kv_rank + self.hidden_size) * self.output_size  # up, and out again
        return self.latent_parameters + queries + keys + values

    def mlp_parameters(self, ffn_size: int) -> int:
        return self.mlp_matrices * self.hidden_size * ffn_size

    @property
    def expert_layers(self) -> int:
        return self.layers - self.experts.dense_layers if self.experts else 0

    @property
    def expert_parameters(self) -> int:
        """Of one routed expert."""
        each = self.experts
        return self.mlp_parameters(each.ffn_size) + each.vector_parameters if each else 0

    @property
    def router_parameters(self) -> int:
        return self.hidden_size * self.experts.count if self.experts else 0

    @property
    def plain_ffn_size(self) -> float:
        """The MLP width that every token passes, as a mean over the layers."""
        if not self.experts:
            return self.ffn_size
        dense = self.experts.dense_layers * self.ffn_size
        return (dense + self.expert_layers * self.experts.shared_ffn_size) / self.layers

    @property
    def layer_matrix_parameters(self) -> float:
        """The mean layer's, without its router and routed experts."""
        mlp = self.mlp_matrices * self.hidden_size * self.plain_ffn_size
        return self.attention_parameters + mlp

    @property
    def active_layer_parameters(self) -> float:
        """The mean layer's that a token is multiplied by."""
        chosen = self.experts.per_token * self.expert_parameters if self.experts else 0
        routed = (self.router_parameters + chosen) * self.expert_layers / self.layers
        return self.layer_matrix_parameters + routed

    @property
    def embedding_parameters(self) -> int:
        """The input embedding; an untied output head is as large again."""
        return self.vocab_size * self.hidden_size

    def _parameters_with(self, experts: int) -> int:
        layers = round(self.layers * (self.layer_matrix_parameters + self.layer_vector_parameters))
        routed = self.expert_layers * (self.router_parameters + experts * self.expert_parameters)
        tables = 1 if self.tied_embeddings else 2
        return layers + routed + tables * self.embedding_parameters + self.outer_parameters

    @property
    def parameters(self) -> int:
        return self._parameters_with(self.experts.count if self.experts else 0)

    @property
    def active_parameters(self) -> int:
        """All but the routed experts that a token does not pass."""
        return self._parameters_with(self.experts.per_token if self.experts else 0)


class Quantization(Value, frozen=True, kw_only=True):
    """How a checkpoint stores its layers' matrices. Embeddings and norms stay at 16 bits."""

    precision: Precision
    method: str  # the checkpoint's own word, such as "awq"
    group_size: int | None = None  # weights along the input that share one scale
    block_size: int | None = None  # the edge of a square block that shares one scale
    unquantized_share: float = 0.0  # of the layers' matrix parameters, left at 16 bits
    experts_only: bool = False  # all but the routed experts is left at 16 bits


class Model(Value, frozen=True, kw_only=True):
    """`shape` is None when only some sizes are known; those that are stand beside it."""

    name: str
    parameters: int
    revision: str | None = None
    layers: int | None = None
    hidden_size: int | None = None
    heads: int | None = None
    shape: Shape | None = None
    family: str | None = None  # the config's model_type
    max_context: int | None = None
    dtype: Precision | None = None  # of the checkpoint's unquantised tensors
    quantization: Quantization | None = None
    hub_id: str | None = None
    notes: tuple[str, ...] = ()  # what the count leaves out, and the like

    @property
    def experts(self) -> Experts | None:
        return self.shape.experts if self.shape else None
