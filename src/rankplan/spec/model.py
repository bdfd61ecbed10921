"""A transformer decoder, in as much detail as is known."""

from rankplan.spec.precision import Precision
from rankplan.spec.value import Value


class Shape(Value, frozen=True, kw_only=True):
    """Every size that memory and time follow from."""

    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    ffn_size: int
    vocab_size: int
    gated_mlp: bool
    tied_embeddings: bool
    layer_vector_parameters: int  # one layer's norms and biases
    outer_parameters: int  # the final norm, learned positions and the like
    sliding_window: int | None = None
    sliding_layers: int = 0  # how many layers attend to the window alone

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
    def layer_matrix_parameters(self) -> int:
        attention = 2 * self.hidden_size * (self.query_size + self.kv_size)
        return attention + self.mlp_matrices * self.hidden_size * self.ffn_size

    @property
    def embedding_parameters(self) -> int:
        """The input embedding; an untied output head is as large again."""
        return self.vocab_size * self.hidden_size

    @property
    def parameters(self) -> int:
        layer = self.layer_matrix_parameters + self.layer_vector_parameters
        tables = 1 if self.tied_embeddings else 2
        return self.layers * layer + tables * self.embedding_parameters + self.outer_parameters


class Quantization(Value, frozen=True, kw_only=True):
    """How a checkpoint stores its layers' matrices. Embeddings and norms stay at 16 bits."""

    precision: Precision
    method: str  # the checkpoint's own word, such as "awq"
    group_size: int | None = None  # weights along the input that share one scale
    block_size: int | None = None  # the edge of a square block that shares one scale
    unquantized_share: float = 0.0  # of the layers' matrix parameters, left at 16 bits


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
