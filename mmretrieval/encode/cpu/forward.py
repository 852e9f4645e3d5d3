"""A tower's forward pass, written into a graph. How its linear layers compute is left to a `Dense`."""

import numpy as np
from onnx import TensorProto

from mmretrieval.encode.cpu.dense import Dense
from mmretrieval.encode.cpu.graph import Graph, Value
from mmretrieval.encode.cpu.weights import Activation, Block, Linear, Patches, Tower
from mmretrieval.models.spec import Preprocess


def image_forward(dense: Dense, *, patches: Patches, tower: Tower, preprocess: Preprocess) -> Value:
    """uint8 [batch, height, width, 3] to unit vectors."""
    graph = dense.graph
    size, rows, columns = patches.size, preprocess.height // patches.size, preprocess.width // patches.size
    x = graph.input(np.uint8, ["batch", preprocess.height, preprocess.width, 3])
    if (rows * size, columns * size) != (preprocess.height, preprocess.width):
        x = graph("Slice", x, [0, 0], [rows * size, columns * size], [1, 2])
    x = graph("Transpose", graph("Reshape", x, [0, rows, size, columns, size * 3]), perm=[0, 1, 3, 2, 4])
    x = graph("Reshape", x, [0, rows * columns, size * size * 3])

    # This stays in floating point: rounding its weights costs more fidelity than all the other layers together.
    mean, std = (
        255 * np.tile(np.array(values, np.float32), size * size) for values in (preprocess.mean, preprocess.std)
    )
    x = graph("Sub", graph("Cast", x, to=TensorProto.FLOAT), mean)
    x = graph.linear(x, Linear(patches.projection.weight / std[:, None], patches.projection.bias))

    positions = tower.positions
    if patches.class_token is not None:
        x = graph("Pad", x, [0, 1, 0, 0, 0, 0])
        positions = np.vstack([positions[0] + patches.class_token, positions[1:]])
    return _trunk(dense, tower, graph("Add", x, positions))


def text_forward(dense: Dense, *, tower: Tower) -> Value:
    """Token embeddings [batch, tokens, width] to unit vectors."""
    graph = dense.graph
    x = graph.input(np.float32, ["batch", "tokens", tower.width])
    positions = graph("Slice", tower.positions, [0], graph("Shape", x, start=1, end=2))
    return _trunk(dense, tower, graph("Add", x, positions))


def _trunk(dense: Dense, tower: Tower, x: Value) -> Value:
    graph = dense.graph
    x = graph.norm(x, tower.first_norm)
    for block in tower.blocks:
        x = _block(dense, tower, block, x, pools=block is tower.blocks[-1] and tower.pool != "mean")

    norm = tower.final_norm
    if tower.pool == "mean":
        if tower.norm_before_mean:
            x, norm = graph.norm(x, norm), None
        x = graph("ReduceMean", graph("Slice", x, [1], [len(tower.positions)], [1]), [1])
    x = graph.linear(graph("Flatten", graph.norm(x, norm)), tower.head)
    return graph("LpNormalization", x)


def _block(dense: Dense, tower: Tower, block: Block, x: Value, *, pools: bool) -> Value:
    """A block that `pools` computes its output for the pooled token alone: nothing reads the others."""
    graph, norm = dense.graph, block.attention_norm
    if pools:
        key, value = dense.from_norm(x, norm, block.key, block.value)
        x = graph("Gather", x, [-1 if tower.pool == "last" else 0], axis=1)
        [query] = dense.from_norm(x, norm, block.query)
    else:
        query, key, value = dense.from_norm(x, norm, block.query, block.key, block.value)
    heads = {"q_num_heads": tower.heads, "kv_num_heads": tower.heads}
    attended = graph("Attention", query, key, value, is_causal=int(tower.causal and not pools), **heads)
    out = dense.from_any(attended, block.out)
    x = out if pools and tower.pool == "probe" else graph("Add", x, out)

    [hidden] = dense.from_norm(x, block.mlp_norm, block.up)
    return graph("Add", x, dense.from_any(_activate(graph, hidden, tower.activation), block.down))


def _activate(graph: Graph, x: Value, activation: Activation) -> Value:
    if activation == "quick_gelu":
        return graph("QuickGelu", x, alpha=1.702)
    return graph("Gelu", x, approximate="tanh" if activation == "gelu_tanh" else "none")
