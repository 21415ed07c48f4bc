"""On the CPU, the values of ops that only CUDA has.

None leaves a result as it was allocated, and a number fills it. As on a GPU,
a backward op gets what it needs from its arguments alone.
"""

from contextlib import contextmanager

import torch

from support.cuda import graphs

aten = torch.ops.aten
CELLS = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)  # By cuDNN's numbers.
GATES = (1, 1, 4, 3)


@contextmanager
def seeded(seed):
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


def gradients(function, inputs, output_gradients):
    """By autograd, for each of the inputs that is a tensor."""
    with graphs.differentiable(), torch.enable_grad():
        leaves = [None if x is None else x.detach().clone().requires_grad_() for x in inputs]
        pairs = zip(function(*leaves), output_gradients, strict=False)
        sum((output * given).sum() for output, given in pairs if given is not None).backward()
    return [None if leaf is None else leaf.grad for leaf in leaves]


def convolution(x, weight, padding, stride, dilation, groups, *options):
    return aten.convolution(x, weight, None, stride, padding, dilation, False, [0], groups)


def transposed_convolution(x, weight, padding, output_padding, stride, dilation, groups, *options):
    return aten.convolution(
        x, weight, None, stride, padding, dilation, True, output_padding, groups
    )


def depthwise_convolution(x, weight, size, bias, stride, padding, dilation):
    return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0], x.shape[1])


def batch_norm_backward(x, grad, weight, running_mean, running_var, mean, inverse, eps, reserve):
    return aten.native_batch_norm_backward(
        grad, x, weight, running_mean, running_var, mean, inverse, True, eps, [True] * 3
    )


def softmax(op):
    return lambda x, dim, to_float, **out: op(x.float() if to_float else x, dim, False, **out)


def _as_matrices(columns, rows, projection, layers, bidirectional):
    """Each direction of a layer has two matrices, then any biases, and last any projection."""
    count = len(columns) // (layers * (1 + bidirectional))
    shapes = [(rows, -1)] * 2 + [(-1,)] * (count - 2 - bool(projection)) + [(projection, -1)]
    return [column.reshape(shapes[i % count]) for i, column in enumerate(columns)]


def _recur(x, hx, cx, weights, settings, seed):
    mode, hidden, projection, layers, batch_first, dropout, train, bidirectional, batch_sizes = (
        settings
    )
    state = hx if cx is None else (hx, cx)
    if len(weights[0]) > GATES[mode] * hidden:  # Autocast passes each as a column.
        weights = _as_matrices(weights, GATES[mode] * hidden, projection, layers, bidirectional)
    options = (any(each.ndim == 1 for each in weights), layers, dropout, train, bidirectional)
    with seeded(seed), torch.backends.mkldnn.flags(False, allow_tf32=None, fp32_precision=None):
        if batch_sizes:
            return CELLS[mode](x, torch.tensor(batch_sizes), state, weights, *options)
        return CELLS[mode](x, state, weights, *options, batch_first)


def rnn(x, weights, stride, buffer, hx, cx, *rest):
    """As cuDNN does, it advances its dropout state, and leaves most of `reserve` unwritten."""
    *settings, dropout_state = rest
    seed = 0 if dropout_state is None else int(dropout_state[:8].view(torch.int64).add_(1))
    output, hy, *cy = _recur(x, hx, cx, weights, settings, seed)
    reserve = torch.empty(1024, dtype=torch.uint8)
    reserve[:8].view(torch.int64).fill_(seed)
    return output, hy, *(cy or [None]), reserve, 0 if buffer is None else None


def rnn_backward(x, weights, stride, buffer, hx, cx, output, d_output, d_hy, d_cy, *rest):
    *settings, _, reserve, _ = rest
    seed = int(reserve[:8].view(torch.int64))

    def forward(x, hx, cx, *weights):
        return _recur(x, hx, cx, weights, settings, seed)

    return gradients(forward, [x, hx, cx, *weights], [d_output, d_hy, d_cy])


def dropout_state(dropout, train, seed, **options):
    return torch.full((128,), seed % 2**62).view(torch.uint8)


def _lstm_step(gates, cell):
    i, f, g, o = gates.chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def lstm_cell(from_input, from_hidden, cell, b_ih=None, b_hh=None):
    gates = from_input + from_hidden + (0 if b_ih is None else b_ih + b_hh)
    return *_lstm_step(gates, cell), gates


def lstm_cell_backward(d_hidden, d_cell, before, after, gates, has_bias):
    d_gates, d_before = gradients(_lstm_step, [gates, before], [d_hidden, d_cell])
    return d_gates, d_before, d_gates.sum(0)


def _gru_step(workspace):
    r, z, new_from_input, new_from_hidden, hidden = workspace.chunk(5, 1)
    new = (new_from_input + r.sigmoid() * new_from_hidden).tanh()
    return [new + z.sigmoid() * (hidden - new)]


def gru_cell(from_input, from_hidden, hidden, b_ih=None, b_hh=None):
    if b_ih is not None:
        from_input, from_hidden = from_input + b_ih, from_hidden + b_hh
    (ir, iz, new), (hr, hz, hn) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    workspace = torch.cat([ir + hr, iz + hz, new, hn, hidden], 1)
    return *_gru_step(workspace), workspace


def gru_cell_backward(grad, workspace, has_bias):
    r, z, new, hn, hidden = gradients(_gru_step, [workspace], [grad])[0].chunk(5, 1)
    d_input, d_hidden = torch.cat([r, z, new], 1), torch.cat([r, z, hn], 1)
    return d_input, d_hidden, hidden, d_input.sum(0), d_hidden.sum(0)


def _attend(query, key, value, bias, dropout, causal, scale, seed):
    with seeded(seed):
        return aten._scaled_dot_product_attention_math(
            query, key, value, bias, dropout, causal, scale=scale
        )[:1]


def attention(query, key, value, bias, with_sums, dropout=0.0, causal=False, *, scale=None):
    seed = torch.randint(2**62, ()) if dropout else torch.tensor(0)
    return *_attend(query, key, value, bias, dropout, causal, scale, int(seed)), 0, seed, 0


def attention_backward(
    grad, query, key, value, bias, out, sums, seed, offset, dropout, mask, causal=False, scale=None
):
    def forward(*inputs):
        return _attend(*inputs, dropout, causal, scale, int(seed) if dropout else 0)

    return gradients(forward, [query, key, value, bias], [grad])


OPS = {
    "cudnn_convolution": convolution,
    "cudnn_convolution_transpose": transposed_convolution,
    "_conv_depthwise2d": depthwise_convolution,
    "cudnn_batch_norm": aten.native_batch_norm.default,
    "cudnn_batch_norm_backward": batch_norm_backward,
    "_softmax": softmax(aten._softmax),
    "_log_softmax": softmax(aten._log_softmax),
    "_cudnn_rnn": rnn,
    "_cudnn_rnn_backward": rnn_backward,
    "_cudnn_init_dropout_state": dropout_state,
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
    "_thnn_fused_gru_cell": gru_cell,
    "_thnn_fused_gru_cell_backward": gru_cell_backward,
    "_scaled_dot_product_efficient_attention": attention,
    "_scaled_dot_product_efficient_attention_backward": attention_backward,
}
